"""All inline assembly: one small wrapper per instruction."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from tritongemm.core.hardware import INTERPRETED

RUNS_ASM = tl.constexpr(not INTERPRETED)


@triton.jit
def pdl_wait(PDL: tl.constexpr) -> None:
    """A kernel that may start early must call this before it touches global memory."""
    if PDL:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def pdl_launch_dependents(PDL: tl.constexpr) -> None:
    """Let the next kernel set itself up. Its own wait still covers all of this one's writes."""
    if PDL:
        tl.inline_asm_elementwise(
            "griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1
        )


@triton.jit
def pin(value: tl.tensor) -> tl.tensor:
    """The same int32. Nothing that is computed from it can be hoisted above this point."""
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], tl.int32, False, 1)


@triton.jit
def opaque_copy(values: tl.tensor) -> tl.tensor:
    """At no cost. With a second input, Triton cannot trace the result back to its load."""
    return tl.inline_asm_elementwise(
        "mov.b32 $0, $1;", "=r,r,r", [values, values], tl.int8, True, 4
    )


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    if RUNS_ASM:
        tl.inline_asm_elementwise(
            "prefetch.global.L1 [$1]; // $0", "=r,l", [pointers], tl.int32, False, 1
        )


@triton.jit
def count_ones(words: tl.tensor) -> tl.tensor:
    if RUNS_ASM:  # LLVM knows the idiom below, but loses it wherever some bits are known
        return tl.inline_asm_elementwise("popc.b32 $0, $1;", "=r,r", [words], tl.int32, True, 1)
    else:
        words = words.to(tl.uint32)
        pairs = words - (words >> 1 & 0x55555555)
        nibbles = (pairs & 0x33333333) + (pairs >> 2 & 0x33333333)
        return ((nibbles + (nibbles >> 4) & 0x0F0F0F0F) * 0x01010101 >> 24).to(tl.int32)


@triton.jit
def nearest_byte(values: tl.tensor) -> tl.tensor:
    """Of each float32, as an int32: it rounds half to even, saturates, and turns NaN into 0."""
    return tl.inline_asm_elementwise(
        "cvt.rni.sat.u8.f32 $0, $1;", "=r,f", [values], tl.int32, True, 1
    )


@triton.jit
def nearest_tf32(values: tl.tensor) -> tl.tensor:
    """Tensor cores drop a float32's last 13 bits, which would pull every product towards zero."""
    if RUNS_ASM:
        # Before sm_90 the conversion takes several instructions. Adding half a step takes two.
        TEXT: tl.constexpr = (
            "cvt.rn.tf32.f32 $0, $1;"
            if cuda_capability_geq(9, 0)
            else "{.reg .pred p; setp.num.f32 p, $1, $1; mov.b32 $0, $1; @p add.s32 $0, $0, 4096;}"
        )
        return tl.inline_asm_elementwise(TEXT, "=r,r", [values], tl.float32, True, 1)
    else:
        bits = values.to(tl.int32, bitcast=True) + 0x1000 & -0x2000
        return tl.where(values == values, bits.to(tl.float32, bitcast=True), values)


@triton.jit
def pick_bytes(low: tl.tensor, high: tl.tensor, choice: tl.tensor) -> tl.tensor:
    """Each nibble of `choice` names one of the eight bytes of two int32."""
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, choice], tl.int32, True, 1
    )


@triton.jit
def mask_and_flip(words: tl.tensor, MASK: tl.constexpr, FLIP: tl.constexpr) -> tl.tensor:
    """`words & MASK ^ FLIP`, for which ptxas by itself would spend an instruction a constant."""
    return tl.inline_asm_elementwise(
        f"lop3.b32 $0, $1, {MASK}, {FLIP}, 0x6a;", "=r,r", [words], tl.int32, True, 1
    )


@triton.jit
def pair_of(halves: tl.tensor) -> tl.tensor:
    """Each 16-bit float twice, as an int32."""
    return tl.inline_asm_elementwise("mov.b32 $0, {$1, $1};", "=r,h", [halves], tl.int32, True, 1)


@triton.jit
def unpair(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    first, second = tl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (tl.int16, tl.int16), True, 1
    )
    return first.to(DTYPE, bitcast=True), second.to(DTYPE, bitcast=True)


@triton.jit
def fma_pairs(a: tl.tensor, b: tl.tensor, c: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The only arithmetic that sm_80 has for pairs of bfloat16."""
    NAME: tl.constexpr = "fma.rn.f16x2" if DTYPE.is_fp16() else "fma.rn.bf16x2"
    return tl.inline_asm_elementwise(
        NAME + " $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.int32, True, 1
    )


@triton.jit
def _mma_sync(a: tl.tensor, b: tl.tensor, acc: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """One MMA for every four elements of a lane, in the layouts of `device.fragments`."""
    REGISTER: tl.constexpr = "d" if acc.dtype == tl.float64 else "r"
    return tl.inline_asm_elementwise(
        "mma.sync.aligned." + NAME + " {$0,$1,$2,$3}, {$4,$6,$5,$7}, {$8,$9}, {$12,$13,$14,$15};",
        ("=" + REGISTER + ",") * 4 + REGISTER + ("," + REGISTER) * 11,
        [a, b, acc],
        acc.dtype,
        False,
        4,
    )


@triton.jit
def mma_m16n8k8_f64(a: tl.tensor, b: tl.tensor, acc: tl.tensor, TYPES: tl.constexpr) -> tl.tensor:
    return _mma_sync(a, b, acc, "m16n8k8.row.col.f64." + TYPES + ".f64")


@triton.jit
def mma_m16n8k256_b1(a: tl.tensor, b: tl.tensor, acc: tl.tensor, TYPES: tl.constexpr) -> tl.tensor:
    """Adds the count of bits that both have. The XOR form is emulated from sm_90 on."""
    return _mma_sync(a, b, acc, "m16n8k256.row.col.s32." + TYPES + ".s32.and.popc")


@triton.jit
def mma_m16n8k64_int4(a: tl.tensor, b: tl.tensor, acc: tl.tensor, TYPES: tl.constexpr) -> tl.tensor:
    return _mma_sync(a, b, acc, "m16n8k64.row.col.s32." + TYPES + ".s32")


@triton.jit
def mma_m16n8k32_int8(a: tl.tensor, b: tl.tensor, acc: tl.tensor, TYPES: tl.constexpr) -> tl.tensor:
    return _mma_sync(a, b, acc, "m16n8k32.row.col.s32." + TYPES + ".s32")


@triton.jit
def shared_memory_base() -> tl.tensor:
    return tl.inline_asm_elementwise("mov.u32 $0, global_smem;", "=r", [], tl.int32, True, 1)


@triton.jit
def static_shared_memory(BYTES: tl.constexpr) -> tl.tensor:
    """The address of memory that lies ahead of Triton's own."""
    return tl.inline_asm_elementwise(
        "{" + f" .shared .align {BYTES} .b8 reserved[{BYTES}]; mov.u32 $0, reserved; " + "}",
        "=r", [], tl.int32, False, 1,
    )  # fmt: skip


@triton.jit
def _perform(TEXT: tl.constexpr, operands: tl.tuple) -> None:
    """Statements on int32 scalars, from $1 on. They may use a predicate `p`."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; " + TEXT + " }",
        "=r" + ",r" * len(operands) + ",~{memory}",
        [tl.cast(operand, tl.int32) for operand in operands],
        tl.int32,
        False,
        1,
    )


_ONE_LANE = tl.constexpr("elect.sync _|p, 0xffffffff; @p ")


@triton.jit
def init_barrier(barrier: tl.tensor, count: tl.tensor) -> None:
    _perform(
        ".reg .b32 thread; mov.u32 thread, %tid.x; setp.eq.u32 p, thread, 0; "
        "@p mbarrier.init.shared::cta.b64 [$1], $2;",
        (barrier, count),
    )


@triton.jit
def meet_cluster() -> None:
    """Every warp of the cluster must call this. It then sees all of their new barriers."""
    _perform(
        "fence.mbarrier_init.release.cluster; "
        "barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;",
        (),
    )


@triton.jit
def await_barrier(barrier: tl.tensor, phase: tl.tensor) -> None:
    _perform(
        "again: mbarrier.try_wait.parity.shared::cta.b64 p, [$1], $2; @!p bra.uni again;",
        (barrier, phase),
    )


@triton.jit
def arrive(barrier: tl.tensor) -> None:
    """Once for each thread, and after its reads and writes."""
    _perform("mbarrier.arrive.shared::cta.b64 _, [$1];", (barrier,))


@triton.jit
def arrive_in_cluster(barrier: tl.tensor, programs: tl.tensor) -> None:
    """Once for the warp, at this barrier in each of the cluster's first few programs."""
    _perform(
        ".reg .b32 rank, remote; mov.u32 rank, %laneid; setp.lt.u32 p, rank, $2; "
        "@p mapa.shared::cluster.u32 remote, $1, rank; "
        "@p mbarrier.arrive.shared::cluster.b64 _, [remote];",
        (barrier, programs),
    )


@triton.jit
def expect_bytes(barrier: tl.tensor, count: tl.tensor) -> None:
    """Once for the warp."""
    _perform(_ONE_LANE + "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2;", (barrier, count))


@triton.constexpr_function
def _tma_text(descriptor: str, programs: int) -> str:
    multicast, mask = (".multicast::cluster", f", {2**programs - 1}") if programs > 1 else ("", "")
    return (
        f".reg .b64 map; mov.b64 map, {descriptor}; cvta.param.u64 map, map; {_ONE_LANE.value}"
        f"cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes{multicast} "
        f"[$4], [map, {{$3, $2, $1}}], [$5]{mask};"
    )


@triton.jit
def tma_load(
    DESCRIPTOR: tl.constexpr, corner: tl.tuple, target: tl.tensor, barrier: tl.tensor,
    PROGRAMS: tl.constexpr,
) -> None:  # fmt: skip
    """Once for the warp. With several programs, each gets the box and the barrier's signal."""
    _perform(_tma_text(DESCRIPTOR, PROGRAMS), corner + (target, barrier))


@triton.constexpr_function
def _copy_text(run: int) -> str:
    target, first, line, pitch, present = (f"${i * run}" for i in range(1, 6))
    return f"""{{
    .reg .b64 source;
    .reg .pred absent;
    mad.wide.u32 source, {line}, {pitch}, {first};
    setp.eq.u32 absent, {present}, 0;
    cp.async.ca.shared.global [{target}], [source], 16, absent;
    }}"""


@triton.jit
def copy_vectors(
    targets: tl.tensor, firsts: tl.tensor, lines: tl.tensor, pitch: tl.tensor, mask: tl.tensor
) -> None:
    """Start copying each lane's runs of 16 bytes, `lines * pitch` bytes on from `firsts`.

    Masked runs become zeros. The rest pass through L1, since a filter meets each pixel many times.
    """
    RUN: tl.constexpr = 128 // firsts.dtype.element_ty.primitive_bitwidth
    tl.inline_asm_elementwise(
        _copy_text(RUN),
        "=r," * RUN + "r," * RUN + "l," * RUN + "r," * (3 * RUN - 1) + "r",
        [targets, firsts, lines, tl.cast(pitch, tl.uint32), mask.to(tl.int32)],
        tl.int32,
        False,
        RUN,
    )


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
    """Constraints. A copy of an accumulator would make each asynchronous MMA wait for the last."""
    return ",".join(["=r"] * registers + [*map(str, range(registers))] + ["r"] * other_inputs)


@triton.jit
def wgmma_result(acc: tl.tensor) -> tl.tensor:
    """Waits for every MMA. Passing through here keeps each use of `acc` behind the wait."""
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
    a: tl.tensor,
    b: tl.tensor,
    acc: tl.tensor,
    TYPES: tl.constexpr,
    WIDEST: tl.constexpr,
    LINE_BYTES: tl.constexpr,
) -> tl.tensor:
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
