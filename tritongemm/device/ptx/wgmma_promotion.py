"""Hopper's float8 main loop, whose sums are promoted to float32 and scaled by blocks.

`wgmma` keeps only some 14 bits of a float8 sum. So each run of K is summed by itself in spare
registers, which FMAs then multiply by that run's scales and add to the accumulator. The spare
registers cannot hold a second accumulator, so this goes one part of the tile at a time.

A consumer must wait for its MMAs to promote them, and meanwhile the next one uses the tensor cores:

    consumer 0   | MMAs | FMAs | MMAs | FMAs |
    consumer 1          | MMAs | FMAs | MMAs | FMAs |

Named barriers keep those turns. Whatever else lay between a consumer's MMAs would leave the tensor
cores idle, so the whole loop is asm, and keeps the pipeline's books while its own MMAs run.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import triton
import triton.language as tl

from tritongemm.core.hardware import WGMMA
from tritongemm.device.ptx.barriers import run_asm
from tritongemm.device.ptx.wgmma import (
    Promotion,
    Wgmma,
    descriptor,
    descriptor_starts,
    for_every_width,
    update,
)
from tritongemm.device.views import positions

_FIRST_BARRIER = 13  # of the named ones. Triton takes those from 0, and there are 16
_EARLY_COLUMNS = 16  # whose own scales load while the MMAs run. More would take registers


class Loop(NamedTuple):
    """The loop's scalars, by their names in the asm. Addresses are those of the first stage."""

    a_first: tl.tensor
    b_first: tl.tensor
    pitch: tl.tensor  # of B's slices
    scales: tl.tensor  # later stages' lie below
    full: tl.tensor
    empty: tl.tensor
    first_program: tl.tensor  # of those in the cluster that may refill a stage
    programs: tl.tensor
    stages: tl.tensor
    stage: tl.tensor
    phase: tl.tensor
    k_tiles: tl.tensor


_NAMES = (*Loop._fields, "a_lane", "b_lane")
# As in `arrive_in_cluster`, each of a warp's first lanes releases stages in one program.
_SET_UP = """
.reg .b32 a_start, b_start, line, rank, released, next; .reg .pred sends, wraps, more, ready;
mov.u32 rank, %laneid; setp.lt.u32 sends, rank, programs; add.u32 rank, rank, first_program;
@sends mapa.shared::cluster.u32 empty, empty, rank;
setp.gt.s32 more, k_tiles, 0; @!more bra.uni done;
mad.lo.s32 next, stage, 8, full;
"""
_ADVANCE = """
mad.lo.s32 released, stage, 8, empty;
add.s32 stage, stage, 1; setp.eq.s32 wraps, stage, stages;
selp.b32 stage, 0, stage, wraps; @wraps xor.b32 phase, phase, 1;
sub.s32 k_tiles, k_tiles, 1; setp.gt.s32 more, k_tiles, 0;
mad.lo.s32 next, stage, 8, full;
mbarrier.test_wait.parity.shared::cta.b64 ready, [next], phase; and.pred ready, ready, more;
"""


@triton.constexpr_function
def _scales(promotion: Promotion, run: int, block: int, column: int, count: int) -> list[str]:
    """For each 8 columns, the PTX that puts the scales of a thread's four sums into `scale<i>`.

    Those are two neighbouring columns of one row, and the same of the row 8 further down.
    """
    a_run, b_run, start = promotion.a_run, promotion.b_run, run * promotion.line_bytes
    texts = []
    for at in range(column, column + count, WGMMA.n) if a_run or b_run else ():
        text = ""
        if at == column:
            text += "add.s32 a_at, line, a_lane; add.s32 b_at, line, b_lane; "
            for row in range(2 if a_run == 1 else bool(a_run)):
                offset = start + 4 * ((block * WGMMA.m + 8 * row) // a_run)
                text += f"ld.shared.f32 row{row}, [a_at+{offset}]; "
        if b_run == 1:
            text += f"ld.shared.v2.f32 {{column0, column1}}, [b_at+{start + 4 * at}]; "
        elif b_run and (at == column or at % b_run == 0):
            text += (
                f"ld.shared.f32 column0, [line+{start + promotion.b_offset + at // b_run * 4}]; "
            )
        for i in range(4):  # ptxas merges the products that are equal
            factors = [f"row{i // 2 * (a_run == 1)}"] * bool(a_run)
            factors += [f"column{i % 2 * (b_run == 1)}"] * bool(b_run)
            operation = "mul.rn" if len(factors) == 2 else "mov"
            text += f"{operation}.f32 scale{(at - column) // 2 + i}, {', '.join(factors)}; "
        texts.append(text)
    return texts


@triton.constexpr_function
def _mmas(mma: Wgmma, steps: range, block: int, column: int, count: int) -> Iterator[str]:
    """Starts the sums of one part of the tile, over these of the k-tile's steps."""
    sums = ",".join(f"sum{i}" for i in range(count // 2))
    yield "wgmma.fence.sync.aligned;"
    for each in steps:
        index, step = divmod(each, mma.slice_bytes // WGMMA.k_bytes)
        row = index * mma.a_pitch // mma.slice_bytes + block * WGMMA.m
        yield f"{{ .reg .b32 slice_start; mad.lo.s32 slice_start, pitch, {index}, b_start;"
        yield descriptor(mma, "a", mma.a, row, step)
        yield descriptor(mma, "b", mma.b, column, step, "slice")
        yield (
            f"wgmma.mma_async.sync.aligned.m64n{count}k{mma.depth}.{mma.types} "
            f"{{{sums}}}, a, b, {int(each > steps.start)}, 1, 1; }}"
        )
    yield "wgmma.commit_group.sync.aligned;"


@triton.constexpr_function
def _turn(promotion: Promotion, consumer: int, action: str) -> str:
    """A consumer waits at its own barrier with "sync", and lets another start with "arrive"."""
    barrier = _FIRST_BARRIER + consumer % promotion.consumers
    return f"bar.{action} {barrier}, 256;" * (promotion.consumers > 1)


@triton.constexpr_function
def _stage_starts(mma: Wgmma) -> str:
    return (
        f"mad.lo.s32 a_start, stage, {mma.slices * mma.a_pitch // 16}, a_first; "
        f"mul.lo.s32 low, pitch, {mma.slices}; mad.lo.s32 b_start, stage, low, b_first;"
    )


@triton.constexpr_function
def _loop(mma: Wgmma, width: int, registers: list[list[str]], consumer: int) -> Iterator[str]:
    promotion = mma.promotion
    assert promotion
    each = WGMMA.n * math.ceil(width / math.ceil(width / promotion.columns) / WGMMA.n)
    runs, steps = mma.slices * mma.slice_bytes // promotion.depth, promotion.depth // mma.depth
    parts = list(itertools.product(range(runs), range(len(registers)), range(0, width, each)))
    yield f"{{ .reg .f32 sum<{each // 2}>, scale<{each // 2}>, row<2>, column<2>;"
    yield ".reg .b32 a_at, b_at;"
    yield "wait: mbarrier.try_wait.parity.shared::cta.b64 ready, [next], phase;"
    yield "@!ready bra.uni wait;"
    yield f"k_tile: mad.lo.s32 line, stage, {-runs * promotion.line_bytes}, scales;"
    for part in parts:
        run, block, column = part
        count, is_last = min(each, width - column), part == parts[-1]
        scales = _scales(promotion, run, block, column, count)
        early = _EARLY_COLUMNS // WGMMA.n if promotion.b_run == 1 else len(scales)
        yield _turn(promotion, consumer, "sync")
        yield from _mmas(mma, range(run * steps, (run + 1) * steps), block, column, count)
        yield _turn(promotion, consumer + 1, "arrive")
        yield from scales[:early]
        yield (_ADVANCE + _stage_starts(mma)) * is_last
        yield "wgmma.wait_group.sync.aligned 0;"
        yield from scales[early:]
        # One lane releases the stage, and every lane must have read its scales by then.
        yield "bar.warp.sync 0xffffffff;" * (is_last and bool(scales))
        yield "@sends mbarrier.arrive.shared::cluster.b64 _, [released];" * is_last
        for i, total in enumerate(registers[block][column // 2 : (column + count) // 2]):
            if scales:
                yield f"fma.rn.f32 {total}, sum{i}, scale{i}, {total};"
            else:
                yield f"add.rn.f32 {total}, sum{i}, {total};"
    yield "@ready bra.uni k_tile; @more bra.uni wait; }"


@triton.constexpr_function
def _text(mma: Wgmma, subtiles: int, consumer: int) -> str:
    def loop(mma: Wgmma, width: int, registers: list[list[str]]) -> Iterator[str]:
        return _loop(mma, width, registers, consumer)

    return for_every_width(mma, subtiles, _NAMES, loop, [_SET_UP, _stage_starts(mma)])


@triton.jit
def give_first_turn(CONSUMER: tl.constexpr, MMA: tl.constexpr) -> None:
    """Every consumer calls this once, before its first loop."""
    PROMOTION: tl.constexpr = MMA.promotion
    if PROMOTION.consumers - 1 == CONSUMER:
        run_asm(_turn(PROMOTION, 0, "arrive"), ())


@triton.jit
def promoting_loop(
    acc: tl.tuple, loop: Loop, entry: tl.tensor, CONSUMER: tl.constexpr, MMA: tl.constexpr
) -> tl.tuple:
    """Multiplies and releases `loop.k_tiles` stages, for the width `MMA.widths[entry]`.

    The consumers of a tile must all give the same `entry`, or their turns would not match.
    """
    rows, columns = positions(CONSUMER * MMA.rows, 0, acc[0])
    a_lane, b_lane = 4 * (rows // max(1, MMA.promotion.a_run)), MMA.promotion.b_offset + 4 * columns
    scalars = descriptor_starts(loop.a_first, loop.b_first, loop.pitch) + loop[3:]
    return update(_text(MMA, len(acc), CONSUMER), acc, scalars + (a_lane, b_lane, entry))
