"""The tile scheduler: which part of the product a work item is."""

from typing import NamedTuple

import triton
import triton.language as tl

BAND_ROWS = tl.constexpr(2048)


class Schedule(NamedTuple):
    batch: tl.tuple
    span: tl.tensor  # if not 0, the last batch axis cuts K into spans of this many steps
    m: tl.tensor
    n: tl.tensor
    k: tl.tensor
    planes: tl.tuple | None  # how many a and b have, if either has several
    block_m: tl.constexpr
    block_n: tl.constexpr
    block_k: tl.constexpr


class Tile(NamedTuple):
    batch: tl.tuple  # one coordinate per batch axis
    row: tl.tensor
    column: tl.tensor
    k: tl.tensor


@triton.jit
def _divide(count: tl.tensor, size: tl.tensor) -> tl.tuple:
    """Quotient and remainder. A small product waits on these, so it skips what it can."""
    count, size = tl.cast(count, tl.uint32), tl.cast(size, tl.uint32)
    quotient = tl.cast(0, tl.uint32)
    if count >= size:
        quotient = count // size
    return quotient.to(tl.int32), (count - quotient * size).to(tl.int32)


@triton.jit
def count_work(schedule: Schedule) -> tl.tensor:
    count = tl.cdiv(schedule.m, schedule.block_m) * tl.cdiv(schedule.n, schedule.block_n)
    for axis in tl.static_range(len(schedule.batch)):
        count *= schedule.batch[axis]
    return count


@triton.jit
def count_steps(schedule: Schedule) -> tl.tensor:
    """Steps along K, equal for all tiles. The last span of a split may run on into zeros."""
    return tl.where(schedule.span > 0, schedule.span, tl.cdiv(schedule.k, schedule.block_k))


@triton.jit
def locate(schedule: Schedule, work: tl.tensor) -> Tile:
    """Walk each matrix in bands, column by column, so that tiles in flight share operands in L2."""
    tiles_m = tl.cdiv(schedule.m, schedule.block_m)
    tiles_n = tl.cdiv(schedule.n, schedule.block_n)
    full_height = tl.minimum(tiles_m, (BAND_ROWS + schedule.block_m - 1) // schedule.block_m)

    matrix, index = _divide(work, tiles_m * tiles_n)
    band, index = _divide(index, full_height * tiles_n)
    top = band * full_height
    across, down = _divide(index, tl.minimum(tiles_m - top, full_height))

    batch: tl.tuple = ()
    for axis in tl.static_range(len(schedule.batch) - 1, -1, -1):
        matrix, coordinate = _divide(matrix, schedule.batch[axis])
        batch = (coordinate,) + batch
    return Tile(
        batch=batch,
        row=(top + down) * schedule.block_m,
        column=across.to(tiles_n.dtype) * schedule.block_n,
        k=batch[len(batch) - 1].to(tiles_n.dtype) * schedule.span * schedule.block_k,
    )
