"""The tile scheduler: which part of the product a work item is.

Offsets in memory may cut the rows, or K, into groups. The first batch axis then counts the groups,
and each program walks through them once as its work items rise, so nothing is prepared for it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tritongemm.device.indexing import Index, entries
from tritongemm.device.ptx.scalar import pdl_wait, prefetch

RASTER_GROUP_ROWS = tl.constexpr(2048)
_PREFETCHED_GROUPS = tl.constexpr(512)
_ENDS_IN_A_SECTOR = tl.constexpr(8)


class Schedule(NamedTuple):
    batch: tl.tuple
    span: tl.tensor  # if not 0, the last batch axis cuts K into spans of this many steps
    m: tl.tensor
    n: tl.tensor
    k: tl.tensor
    planes: tl.tuple | None  # how many a and b have, if either has several
    row_offsets: Index | None
    k_offsets: Index | None
    leg: tl.tuple  # this launch's first work item and its end; None unless `first_work` reads it
    block_m: tl.constexpr
    block_n: tl.constexpr
    block_k: tl.constexpr
    # This many work items in a row are tiles of one column. Any past the last row hold nothing.
    cluster: tl.constexpr = tl.constexpr(1)
    teams: tl.constexpr = tl.constexpr(1)  # of a program's warps, which take its tiles in turn


class Tile(NamedTuple):
    batch: tl.tuple  # one coordinate per batch axis
    row: tl.tensor
    column: tl.tensor
    k: tl.tensor
    m: tl.tensor  # where its matrix or its group ends, along each axis
    n: tl.tensor
    k_end: tl.tensor
    steps: tl.tensor  # along K. The last span of a split may run on into zeros


class Cursor(NamedTuple):
    """A work item and its group. Without offsets, the whole product is one group."""

    work: tl.tensor
    group: tl.tensor
    start: tl.tensor  # of the group, along the axis that offsets cut
    end: tl.tensor
    first_work: tl.tensor
    end_work: tl.tensor  # once `work` reaches this, the program has finished


@triton.jit
def _divide(count: tl.tensor, size: tl.tensor) -> tl.tuple:
    """Quotient and remainder. A small product waits on these, so it skips what it can."""
    count, size = tl.cast(count, tl.uint32), tl.cast(size, tl.uint32)
    quotient = tl.cast(0, tl.uint32)
    if count >= size:
        quotient = count // size
    return quotient.to(tl.int32), (count - quotient * size).to(tl.int32)


@triton.jit
def _tiles_down(schedule: Schedule, rows: tl.tensor) -> tl.tensor:
    HEIGHT: tl.constexpr = schedule.cluster * schedule.block_m
    return (rows + (HEIGHT - 1)) // HEIGHT * schedule.cluster


@triton.jit
def _count_tiles(schedule: Schedule, rows: tl.tensor, batch: tl.tuple) -> tl.tensor:
    count = _tiles_down(schedule, rows) * tl.cdiv(schedule.n, schedule.block_n)
    for axis in tl.static_range(len(batch)):
        count *= batch[axis]
    return count.to(tl.int32)


@triton.jit
def count_work(schedule: Schedule) -> tl.tensor:
    """Without offsets."""
    return _count_tiles(schedule, schedule.m, schedule.batch)


@triton.jit
def count_k_tiles(schedule: Schedule) -> tl.tensor:
    """Without offsets along K, all tiles have this many."""
    return tl.where(schedule.span > 0, schedule.span, tl.cdiv(schedule.k, schedule.block_k))


@triton.jit
def batch_of(sizes: tl.tuple, matrix: tl.tensor) -> tl.tuple:
    batch: tl.tuple = ()
    for axis in tl.static_range(len(sizes) - 1, -1, -1):
        matrix, coordinate = _divide(matrix, sizes[axis])
        batch = (coordinate,) + batch
    return batch


@triton.jit
def _corner(
    schedule: Schedule, rows: tl.tensor, batch_sizes: tl.tuple, work: tl.tensor
) -> tl.tuple:
    """Walk each matrix in bands, column by column, so that tiles in flight share operands in L2."""
    tiles_m = _tiles_down(schedule, rows)
    tiles_n = tl.cdiv(schedule.n, schedule.block_n)
    full_height = tl.minimum(tiles_m, _tiles_down(schedule, RASTER_GROUP_ROWS))

    matrix, index = _divide(work, tiles_m * tiles_n)
    band, index = _divide(index, full_height * tiles_n)
    top = band * full_height
    across, down = _divide(index, tl.minimum(tiles_m - top, full_height))

    batch = batch_of(batch_sizes, matrix)
    return batch, (top + down) * schedule.block_m, across.to(tiles_n.dtype) * schedule.block_n


@triton.jit
def locate(schedule: Schedule, work: tl.tensor) -> Tile:
    """Without offsets."""
    batch, row, column = _corner(schedule, schedule.m, schedule.batch, work)
    k = batch[len(batch) - 1].to(column.dtype) * schedule.span * schedule.block_k
    return Tile(batch, row, column, k, schedule.m, schedule.n, schedule.k, count_k_tiles(schedule))


@triton.jit
def locate_block(
    batch: tl.tuple, m: tl.tensor, n: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    work: tl.tensor,
) -> Tile:  # fmt: skip
    """For a kernel that only passes over matrices."""
    return locate(Schedule(batch, 0, m, n, 0, None, None, None, None, BLOCK_M, BLOCK_N, 1), work)


@triton.jit
def part_at(tile: Tile, row: tl.tensor, column: tl.tensor) -> Tile:
    """The part of a tile whose corner is this far from its own."""
    row, column = tile.row + row, tile.column + column
    return Tile(tile.batch, row, column, tile.k, tile.m, tile.n, tile.k_end, tile.k_tiles)


@triton.jit
def resized(tile: Tile, row: tl.tensor, column: tl.tensor, m: tl.tensor, n: tl.tensor) -> Tile:
    """The tile's corner in another matrix."""
    return Tile(tile.batch, row, column, tile.k, m, n, tile.k_end, tile.k_tiles)


@triton.jit
def _seek(schedule: Schedule, cursor: Cursor, ends: Index, size: tl.tensor) -> Cursor:
    """On to the group of `cursor.work`. Offsets count as their running maximum, within `size`."""
    work, group, start, end, first_work, end_work = cursor
    while (work >= end_work) & (group < schedule.batch[0] - 1):
        group += 1
        start, first_work = end, end_work
        end = tl.minimum(tl.maximum(tl.load(entries(ends, group)), start), size).to(size.dtype)
        rows = schedule.m if schedule.row_offsets is None else end - start
        end_work += _count_tiles(schedule, rows, schedule.batch[1:])
    return Cursor(work, group, start, end, first_work, end_work)


@triton.jit
def _moved(schedule: Schedule, cursor: Cursor, work: tl.tensor) -> Cursor:
    cursor = Cursor(
        work, cursor.group, cursor.start, cursor.end, cursor.first_work, cursor.end_work
    )
    if schedule.row_offsets is not None:
        cursor = _seek(schedule, cursor, schedule.row_offsets, schedule.m)
    elif schedule.k_offsets is not None:
        cursor = _seek(schedule, cursor, schedule.k_offsets, schedule.k)
    return cursor


@triton.jit
def first_work(schedule: Schedule, PDL: tl.constexpr) -> Cursor:
    """A persistent program's loop starts here, and runs while `work < end_work`."""
    none = tl.cast(0, tl.int32)
    if schedule.row_offsets is None and schedule.k_offsets is None:
        return Cursor(schedule.leg[0] + tl.program_id(0), none, none, none, none, schedule.leg[1])
    else:
        pdl_wait(PDL)
        ends = schedule.k_offsets if schedule.row_offsets is None else schedule.row_offsets
        for group in range(0, tl.minimum(schedule.batch[0], _PREFETCHED_GROUPS), _ENDS_IN_A_SECTOR):
            prefetch(entries(ends, group))  # or the walk would wait for each sector in turn
        top = tl.cast(0, schedule.m.dtype)
        return _moved(schedule, Cursor(none, none - 1, top, top, none, none), tl.program_id(0))


@triton.jit
def next_work(schedule: Schedule, cursor: Cursor) -> Cursor:
    return _moved(schedule, cursor, cursor.work + tl.num_programs(0))


@triton.jit
def tile_at(schedule: Schedule, cursor: Cursor) -> Tile:
    if schedule.row_offsets is None and schedule.k_offsets is None:
        return locate(schedule, cursor.work)
    else:
        start, end, n = cursor.start, cursor.end, schedule.n
        rows = schedule.m if schedule.row_offsets is None else end - start
        spans, row, column = _corner(
            schedule, rows, schedule.batch[1:], cursor.work - cursor.first_work
        )
        batch = (cursor.group,) + spans
        if schedule.row_offsets is not None:
            k = tl.cast(0, end.dtype)
            return Tile(batch, start + row, column, k, end, n, schedule.k, count_k_tiles(schedule))
        else:
            steps = tl.cdiv(end - start, schedule.block_k)
            if len(spans) > 0:
                steps = tl.cdiv(steps, schedule.batch[1])
                start += spans[0] * steps * schedule.block_k
            return Tile(batch, row, column, start, schedule.m, n, end, steps)


@triton.jit
def for_each_tile(
    RUN: tl.constexpr, data: tl.tuple, schedule: Schedule, options: tl.tuple, PDL: tl.constexpr
) -> None:
    """`RUN(*data, schedule, tile, *options)`: for one tile, or with groups until none is left."""
    if schedule.row_offsets is None and schedule.k_offsets is None:
        RUN(*data, schedule, locate(schedule, tl.program_id(0)), *options)
    else:
        cursor = first_work(schedule, PDL)
        while cursor.work < cursor.end_work:
            RUN(*data, schedule, tile_at(schedule, cursor), *options)
            cursor = next_work(schedule, cursor)
