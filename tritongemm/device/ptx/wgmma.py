"""Hopper's warpgroup MMA as inline asm, for fp16, bf16, TF32, fp8, int8, uint8 and 1-bit operands.

An instruction's N is part of its opcode. To make a tile's width a run-time value, the asm holds the
instructions for every width, and jumps to the right ones through a table. They all accumulate in
the first registers of one accumulator, so ptxas keeps them asynchronous.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import triton
import triton.language as tl

from tritongemm.core.hardware import WGMMA
from tritongemm.device.ptx.barriers import run_asm
from tritongemm.device.views import positions

_WARPGROUP_THREADS = 128
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}


@dataclasses.dataclass(frozen=True)
class SharedOperand:
    """How TMA lays an operand out in shared memory: as swizzled lines."""

    line_bytes: int
    mn_major: bool  # its lines run along M or N, and not along K


@dataclasses.dataclass(frozen=True)
class Promotion:
    """For `wgmma_promotion.py`. A stage has a line of float32 scales for each promotion."""

    depth: int  # the K between two promotions
    columns: int  # of the widest part whose sums the spare registers hold
    a_run: int  # the rows of A that share a scale in that line; 0 if A has none
    b_run: int
    b_offset: int  # of B's scales in a line
    line_bytes: int
    consumers: int  # of a tile, which take turns


@dataclasses.dataclass(frozen=True)
class Wgmma:
    """The MMAs that a warpgroup issues for one k-tile.

    A k-tile is one or more slices, each with `slice_bytes` of K, which is at most one swizzle.
    """

    types: str  # of the accumulator, A and B, such as "f32.bf16.bf16"
    depth: int  # an instruction's K
    rows: int
    widths: range  # that the jump table has. The accumulator is as wide as the last
    max_n: int  # a wider tile takes two instructions
    a: SharedOperand
    b: SharedOperand
    slices: int
    slice_bytes: int
    a_pitch: int  # bytes from one slice of A to the next
    promotion: Promotion | None = None

    @property
    def a_in_registers(self) -> bool:
        """The instruction transposes only 16-bit types, so threads load an MN-major TF32 A."""
        return self.a.mn_major and self.types.endswith("tf32")


@triton.constexpr_function
def descriptor(
    mma: Wgmma, name: str, operand: SharedOperand, row: int, step: int, start: str = ""
) -> str:
    """PTX that builds a matrix descriptor, whose fields count in units of 16 bytes."""
    stride = 8 * operand.line_bytes  # between groups of 8 lines
    offset, leading = row * mma.slice_bytes + step * WGMMA.k_bytes, 0
    if operand.mn_major:
        lines = mma.depth * mma.slice_bytes // WGMMA.k_bytes
        offset = row * mma.slice_bytes + step * mma.depth * operand.line_bytes
        leading = lines * operand.line_bytes  # between TMA's boxes
    low, high = (
        leading // 16 << 16 | offset // 16,
        _SWIZZLE_MODES[operand.line_bytes] << 30 | stride // 16,
    )
    return f"add.s32 low, {start or name}_start, {low}; mov.b64 {name}, {{low, {high:#x}}};"


@triton.constexpr_function
def _fragment(index: int, step: int, block: int) -> list[str]:
    """The registers with a thread's part of 64 rows of A, for one step of one slice."""
    return [f"a_{index}_{step}_{block}_{i}" for i in range(4)]


@triton.jit
def _fragment_offsets(subtile: tl.tensor, MMA: tl.constexpr) -> tl.tensor:
    """Where a thread's first value lies in an MN-major TF32 A, which has boxes of 32 rows.

    It has the row of the thread's first sum, and half of that sum's column as its K.
    """
    rows, columns = positions(0, 0, subtile)
    line = columns // 2
    return rows // 32 * 32 * MMA.slice_bytes + line * 128 + (rows % 32 * 4 ^ line * 16)


@triton.constexpr_function
def _fragment_loads(mma: Wgmma) -> Iterator[str]:
    """A fragment's other values lie 8 rows on, 4 lines on, and both. XOR keeps the swizzle."""
    yield (
        ".reg .b32 at<4>; mov.b32 at0, a_start; xor.b32 at1, at0, 32; "
        f"xor.b32 at2, at0, {4 * 128 + 4 * 16}; xor.b32 at3, at2, 32;"
    )
    steps, blocks = mma.slice_bytes // WGMMA.k_bytes, mma.rows // WGMMA.m
    for index, step, block in itertools.product(range(mma.slices), range(steps), range(blocks)):
        offset = index * mma.a_pitch + step * mma.depth * 128 + block * WGMMA.m * mma.slice_bytes
        for i, name in enumerate(_fragment(index, step, block)):
            yield f".reg .b32 {name}; ld.shared.b32 {name}, [at{i}+{offset}];"


@triton.constexpr_function
def _instructions(mma: Wgmma, width: int, registers: list[list[str]]) -> Iterator[str]:
    """The MMAs for one width. `registers` has the accumulator of each 64 rows."""
    suffix, immediates = ".and.popc" * mma.types.endswith("b1"), "1"
    if mma.types.startswith("f32"):
        immediates += ", 1, 1"
    if mma.types.endswith("16"):
        immediates += f", {int(mma.a.mn_major)}, {int(mma.b.mn_major)}"
    # Two instructions cut the accumulator near its middle, between two boxes of an MN-major B. If
    # the cut moved with the width, ptxas would serialise them.
    widest = mma.widths[-1] if mma.widths[-1] <= mma.max_n else (mma.widths[-1] + 127) // 128 * 64
    yield "wgmma.fence.sync.aligned;"
    for index in range(mma.slices):
        if index:
            yield f"add.s32 a_start, a_start, {mma.a_pitch // 16}; add.s32 b_start, b_start, pitch;"
        for step in range(mma.slice_bytes // WGMMA.k_bytes):
            for column in range(0, width, widest):
                n = min(widest, width - column)
                yield descriptor(mma, "b", mma.b, column, step)
                for block, accumulator in enumerate(registers):
                    if mma.a_in_registers:
                        a = f"{{{','.join(_fragment(index, step, block))}}}"
                    else:
                        a = "a"
                        yield descriptor(mma, a, mma.a, block * WGMMA.m, step)
                    yield (
                        f"wgmma.mma_async.sync.aligned.m64n{n}k{mma.depth}.{mma.types}{suffix} "
                        f"{{{','.join(accumulator[column // 2 : (column + n) // 2])}}}, "
                        f"{a}, b, {immediates};"
                    )
    yield "wgmma.commit_group.sync.aligned;"


@triton.constexpr_function
def for_every_width(
    mma: Wgmma, subtiles: int, names: Sequence[str], k_tile: Callable[..., Iterable[str]],
    before: Iterable[str] = (), after: Iterable[str] = (),
) -> str:  # fmt: skip
    """The asm for `update`, with `k_tile(mma, width, registers)` behind the jump table.

    `names` are the registers that get its scalars. One more scalar picks the table's entry.
    """
    total, blocks = mma.rows * mma.widths[-1] // _WARPGROUP_THREADS, mma.rows // WGMMA.m
    each = total // subtiles  # a subtile's registers: those of its first 64 rows, then the next
    registers = [
        [f"${i}" for i in range(total) if i % each * blocks // each == block]
        for block in range(blocks)
    ]
    *scalars, entry = (f"${2 * total + i * each}" for i in range(len(names) + 1))
    # A compiled kernel serves tiles over half its width. Narrower MMAs are only for a matrix's
    # edge, where coarser steps keep the code short.
    half = mma.widths[-1] // 2 if mma.widths[-1] > 64 else 0
    issued = [width for width in mma.widths if width > half or width % 32 == 0]
    labels = [f"width_{min(each for each in issued if each >= width)}" for width in mma.widths]
    lines = [
        f".reg .b32 {', '.join(names)}, low; .reg .b64 a, b;",
        *(f"mov.b32 {name}, {scalar};" for name, scalar in zip(names, scalars, strict=True)),
        *before,
    ]
    if len(labels) > 1:
        lines += [f"table: .branchtargets {', '.join(labels)};", f"brx.idx.uni {entry}, table;"]
    for width in issued:
        lines += [f"width_{width}:", *k_tile(mma, width, registers), "bra.uni done;"]
    return "\n".join(["{", *lines, "done:", *after, "}"])


@triton.constexpr_function
def _text(mma: Wgmma, subtiles: int) -> str:
    names = "a_start", "b_start", "pitch"
    if not mma.a_in_registers:
        return for_every_width(mma, subtiles, names, _instructions)
    # If registers of A stayed in use past this asm, ptxas would serialise the MMAs.
    wait = ["wgmma.wait_group.sync.aligned 0;"]
    return for_every_width(mma, subtiles, names, _instructions, _fragment_loads(mma), wait)


@triton.constexpr_function
def _in_place(dtype: tl.dtype, registers: int, other_inputs: int) -> str:
    """Constraints that tie outputs to inputs. A copied accumulator would serialise the MMAs."""
    outputs = ["=f" if dtype.is_floating() else "=r"] * registers
    return ",".join(outputs + [*map(str, range(registers))] + ["r"] * other_inputs + ["~{memory}"])


@triton.constexpr_function
def _repeated(dtype: tl.dtype, count: int) -> list[tl.dtype]:
    return [dtype] * count


@triton.jit
def update(TEXT: tl.constexpr, acc: tl.tuple, scalars: tl.tuple) -> tl.tuple:
    """Runs asm on all of a thread's accumulator. Each scalar is repeated once for each register of
    a subtile.
    """
    EACH: tl.constexpr = acc[0].numel // 128
    return tl.inline_asm_elementwise(
        TEXT,
        _in_place(acc[0].dtype, len(acc) * EACH, len(scalars) * EACH),
        acc + scalars,
        _repeated(acc[0].dtype, len(acc)),
        False,
        EACH,
    )


@triton.jit
def descriptor_starts(a: tl.tensor, b: tl.tensor, b_pitch: tl.tensor) -> tl.tuple:
    # In a cluster, an address also holds the program's rank, which is no part of a descriptor.
    return (a & 0x3FFFF) >> 4, (b & 0x3FFFF) >> 4, b_pitch >> 4


@triton.jit
def wgmma(
    acc: tl.tuple, a: tl.tensor, b: tl.tensor, b_pitch: tl.tensor, entry: tl.tensor,
    MMA: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Starts one k-tile's MMAs as one group, for the width `MMA.widths[entry]`.

    `acc` is the accumulator, in equal subtiles. `a` and `b` are the addresses of the first slice,
    and `b_pitch` is the distance to B's next.
    """
    a_start, b_start, pitch = descriptor_starts(a, b, b_pitch)
    if MMA.a_in_registers:
        a_start = a + _fragment_offsets(acc[0], MMA)
    return update(_text(MMA, len(acc)), acc, (a_start, b_start, pitch, entry))


@triton.jit
def wgmma_wait(PENDING: tl.constexpr) -> None:
    run_asm(tl.constexpr(f"wgmma.wait_group.sync.aligned {PENDING};"), ())


@triton.jit
def wgmma_result(acc: tl.tuple) -> tl.tuple:
    """Waits for every MMA. Passing `acc` through here keeps all of its uses after the wait."""
    return update("wgmma.wait_group.sync.aligned 0;", acc, ())
