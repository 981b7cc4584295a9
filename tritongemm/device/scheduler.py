"""The tile scheduler: which part of the product a work item is."""

from typing import NamedTuple

import triton
import triton.language as tl

BAND_ROWS = tl.constexpr(2048)


class Schedule(NamedTuple):
    batch: tl.tuple
    splits: tl.tensor
    m: tl.tensor
    n: tl.tensor
    k: tl.tensor
    block_m: tl.constexpr
    block_n: tl.constexpr
    block_k: tl.constexpr


class Tile(NamedTuple):
    batch: tl.tuple  # one coordinate per batch axis
    row: tl.tensor
    column: tl.tensor
    k: tl.tensor


@triton.jit
def count_work(schedule: Schedule) -> tl.tensor:
    count = tl.cdiv(schedule.m, schedule.block_m) * tl.cdiv(schedule.n, schedule.block_n)
    for axis in tl.static_range(len(schedule.batch)):
        count *= schedule.batch[axis]
    return count


@triton.jit
def count_steps(schedule: Schedule) -> tl.tensor:
    """Steps along K, equal for all tiles. The last span of a split may run on into zeros."""
    return tl.cdiv(tl.cdiv(schedule.k, schedule.block_k), schedule.splits)


@triton.jit
def locate(schedule: Schedule, work: tl.tensor) -> Tile:
    """Walk each matrix in bands, column by column, so that tiles in flight share operands in L2."""
    tiles_m = tl.cdiv(schedule.m, schedule.block_m)
    tiles_n = tl.cdiv(schedule.n, schedule.block_n)
    matrix = work // (tiles_m * tiles_n)
    index = work - matrix * (tiles_m * tiles_n)

    full_height = tl.minimum(tiles_m, (BAND_ROWS + schedule.block_m - 1) // schedule.block_m)
    top = index // (full_height * tiles_n) * full_height
    height = tl.minimum(tiles_m - top, full_height)
    within = index - top * tiles_n

    k = matrix % schedule.splits * count_steps(schedule) * schedule.block_k
    batch: tl.tuple = ()
    for axis in tl.static_range(len(schedule.batch) - 1, -1, -1):
        batch = (matrix % schedule.batch[axis],) + batch
        matrix //= schedule.batch[axis]
    return Tile(
        batch=batch,
        row=(top + within % height) * schedule.block_m,
        column=within // height * schedule.block_n,
        k=k,
    )
