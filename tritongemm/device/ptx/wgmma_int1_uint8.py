"""Hopper's warpgroup MMA for the types that Gluon lacks: 1-bit, and any pair with uint8."""

import triton
import triton.language as tl


@triton.jit
def wgmma_fence() -> None:
    tl.inline_asm_elementwise("wgmma.fence.sync.aligned; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def wgmma_commit() -> None:
    tl.inline_asm_elementwise(
        "wgmma.commit_group.sync.aligned; // $0", "=r", [], tl.int32, False, 1
    )


@triton.jit
def wgmma_wait(PENDING: tl.constexpr) -> None:
    tl.inline_asm_elementwise(
        f"wgmma.wait_group.sync.aligned {PENDING}; // $0", "=r", [], tl.int32, False, 1
    )


@triton.constexpr_function
def _in_place(registers: int, other_inputs: int) -> str:
    """Constraints that tie outputs to inputs. A copied accumulator would serialise the MMAs."""
    return ",".join(["=r"] * registers + [*map(str, range(registers))] + ["r"] * other_inputs)


@triton.jit
def wgmma_result(acc: tl.tensor) -> tl.tensor:
    """Waits for every MMA. Passing `acc` through here keeps all of its uses after the wait."""
    REGISTERS: tl.constexpr = acc.numel // 128
    return tl.inline_asm_elementwise(
        "wgmma.wait_group.sync.aligned 0;",
        _in_place(REGISTERS, 0),
        [acc],
        tl.int32,
        False,
        REGISTERS,
    )


@triton.constexpr_function
def _wgmma_text(types: str, registers: int, line_bytes: int) -> str:
    depth, suffix = (256, ".and.popc") if types == "b1.b1" else (32, "")
    name = f"wgmma.mma_async.sync.aligned.m64n{2 * registers}k{depth}.s32.{types}{suffix}"
    acc = ",".join(f"${i}" for i in range(registers))
    # A descriptor counts in 16 bytes. Its high word holds the swizzle and the stride of 8 rows.
    high = {128: 1, 64: 2, 32: 3}[line_bytes] << 30 | 8 * line_bytes // 16
    lines = [".reg .b32 a_low, b_low;", ".reg .b64 a, b;"]
    for offset in range(0, line_bytes // 16, 2):
        for operand, low in (("a", 2 * registers), ("b", 3 * registers)):
            lines.append(f"add.s32 {operand}_low, ${low}, {offset};")
            lines.append(f"mov.b64 {operand}, {{{operand}_low, {high:#x}}};")
        lines.append(f"{name} {{{acc}}}, a, b, 1;")
    return "{\n" + "\n".join(lines) + "\n}"


@triton.jit
def wgmma(
    a: tl.tensor, b: tl.tensor, acc: tl.tensor, TYPES: tl.constexpr, WIDEST: tl.constexpr,
    LINE_BYTES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Starts adding the product of swizzled lines in shared memory, 32 bytes an instruction.

    For each element of `acc`, `a` and `b` give the address of its instruction's first line.
    """
    REGISTERS: tl.constexpr = min(acc.shape[1], WIDEST) // 2
    return tl.inline_asm_elementwise(
        _wgmma_text(TYPES, REGISTERS, LINE_BYTES),
        _in_place(REGISTERS, 2 * REGISTERS),
        [acc, a >> 4, b >> 4],
        tl.int32,
        False,
        REGISTERS,
    )
