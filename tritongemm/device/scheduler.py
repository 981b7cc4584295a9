"""The tile scheduler, which every kernel shares. It maps a work item to a tile of the output.

In a grouped GEMM, offsets in memory cut the rows, or K, into groups, and the first batch axis
counts those. Each program walks through the offsets once as its work items rise, so the host
prepares nothing and never waits for them.

For a symmetric product, the work items are the tiles that reach the lower triangle.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tritongemm.device.indexing import Index, entries
from tritongemm.device.ptx import warp
from tritongemm.device.ptx.pdl import pdl_launch_dependents, pdl_wait
from tritongemm.device.ptx.scalar import RUNS_ASM, prefetch
from tritongemm.device.traits import constant
from tritongemm.device.views import decode_size

RASTER_GROUP_ROWS = tl.constexpr(2048)
_PREFETCHED_GROUPS = tl.constexpr(512)
_ENDS_IN_A_LINE = tl.constexpr(32)


class Cluster(NamedTuple):
    """Consecutive work items that form a thread-block cluster: down, then across, then along K.

    Any that lie outside the matrix are empty.
    """

    log_height: tl.tensor  # in tiles, to base 2
    log_width: tl.tensor
    splits: tl.tensor  # of K
    # The host divides for these, since a division would delay the kernel's first load.
    grid: tl.tuple  # the clusters down a matrix, across it, and down a raster group


class Schedule(NamedTuple):
    """The problem's sizes and the tile's, from which the scheduler numbers the work items."""

    batch: tl.tuple
    m: tl.tensor
    n: tl.tensor
    k: tl.tensor
    split_k_tiles: (
        tl.tensor
    )  # unless 0, the cluster or the last batch axis counts K splits this long
    block_m: tl.constexpr  # in the Hopper kernel, one of these two is a run-time value
    block_n: tl.constexpr
    block_k: tl.constexpr
    planes: tl.tuple | None = constant(None)  # the bit planes of a and b, if either has several
    row_offsets: Index | None = constant(None)
    k_offsets: Index | None = constant(None)
    # For a symmetric product, the clusters or tiles of one matrix, through `encode_size`.
    triangle: tl.tensor | None = constant(None)
    limit: tl.tensor | None = constant(None)  # points to how much of the first batch axis is wanted
    chunk: tl.tuple = constant(None)  # for `first_work`: this launch's first work item and its end
    cluster: Cluster | None = constant(None)


class Tile(NamedTuple):
    """One work item: a tile's corner, and the part of K that it sums."""

    batch: tl.tuple  # one coordinate per batch axis
    row: tl.tensor
    column: tl.tensor
    k: tl.tensor
    m: tl.tensor  # where its matrix or its group ends, along each axis
    n: tl.tensor
    k_end: tl.tensor
    k_tiles: tl.tensor  # the last K split may run past `k_end`, where loads give zeros


class Cursor(NamedTuple):
    """A persistent program's work item and its group. Without offsets there is one group."""

    work: tl.tensor
    group: tl.tensor
    start: tl.tensor  # of the group, along the axis that offsets cut
    end: tl.tensor
    first_work: tl.tensor
    end_work: tl.tensor  # once `work` reaches this, the program has finished


@triton.jit
def _divide(count: tl.tensor, size: tl.tensor) -> tl.tuple:
    """Quotient and remainder. It skips the slow division if it can, which small GEMMs notice."""
    count, size = tl.cast(count, tl.uint32), tl.cast(size, tl.uint32)
    quotient = tl.cast(0, tl.uint32)
    if count >= size:
        quotient = count // size
    return quotient.to(tl.int32), (count - quotient * size).to(tl.int32)


@triton.jit
def _count_tiles(schedule: Schedule, rows: tl.tensor, batch: tl.tuple) -> tl.tensor:
    if schedule.triangle is not None:
        count = decode_size(schedule.triangle)
    elif schedule.cluster is not None:
        count = schedule.cluster[3][0] * schedule.cluster[3][1]
    else:
        count = tl.cdiv(rows, schedule.block_m) * tl.cdiv(schedule.n, schedule.block_n)
    if schedule.cluster is not None:
        log_height, log_width, splits, _ = schedule.cluster
        count = count * splits << log_height + log_width
    for axis in tl.static_range(len(batch)):
        count *= batch[axis]
    return count.to(tl.int32)


@triton.jit
def count_work(schedule: Schedule) -> tl.tensor:
    """The number of work items, for a problem without groups."""
    return _count_tiles(schedule, schedule.m, schedule.batch)


@triton.jit
def count_blocks(
    batch: tl.tuple, m: tl.tensor, n: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """`count_work`, before there is a schedule."""
    return count_work(
        Schedule(
            batch=batch, m=m, n=n, k=0, split_k_tiles=0, block_m=BLOCK_M, block_n=BLOCK_N, block_k=1
        )
    )


@triton.jit
def count_k_tiles(schedule: Schedule) -> tl.tensor:
    """The main loop's iterations. All tiles have this many, unless K is cut into groups."""
    return tl.where(
        schedule.split_k_tiles > 0, schedule.split_k_tiles, tl.cdiv(schedule.k, schedule.block_k)
    )


@triton.jit
def batch_of(sizes: tl.tuple, matrix: tl.tensor) -> tl.tuple:
    batch: tl.tuple = ()
    for axis in tl.static_range(len(sizes) - 1, -1, -1):
        matrix, coordinate = _divide(matrix, sizes[axis])
        batch = (coordinate,) + batch
    return batch


@triton.jit
def place_in_cluster(cluster: Cluster) -> tl.tuple:
    """How far down and across its cluster this program is, and which K split it has."""
    log_height, log_width, splits, _ = cluster
    columns = tl.program_id(0) >> log_height
    down, across = tl.program_id(0) & (1 << log_height) - 1, columns & (1 << log_width) - 1
    return down, across, _divide(columns >> log_width, splits)[1]


@triton.jit
def _place_in_matrix(grid: tl.tuple, index: tl.tensor) -> tl.tuple:
    """Walks each raster group column by column, so that tiles in flight share operands in L2."""
    tiles_m, tiles_n, full_height = grid
    raster_group, index = _divide(index, full_height * tiles_n)
    top = raster_group * full_height
    across, down = _divide(index, tl.minimum(tiles_m - top, full_height))
    return top + down, across


@triton.jit
def _place_on_diagonal(
    tiles_m: tl.tensor, full_height: tl.tensor, height: tl.tensor, width: tl.tensor,
    index: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """Walks each column from the diagonal to the end of that raster group."""
    across, first, end = tl.cast(0, tl.int32), tl.cast(0, tl.int32), full_height + 0
    while index >= end - first:
        index -= end - first
        across += 1
        first = _divide(across * width, height)[0]
        end = tl.where(first < end, end, tl.minimum(end + full_height, tiles_m))
    return first + index, across


@triton.jit
def _place_in_triangle(
    grid: tl.tuple, height: tl.tensor, width: tl.tensor, index: tl.tensor
) -> tl.tuple:
    """Takes each raster group's whole columns first, and then those that the diagonal cuts.

    Tiles may have any shape, and so no formula counts them.
    """
    tiles_m, full_height = tl.cast(grid[0], tl.int32), tl.cast(grid[2], tl.int32)
    top, rows, count = tl.cast(0, tl.int32), tl.cast(0, tl.int32), tl.cast(0, tl.int32)
    while (index >= count) & (top < tiles_m):
        index -= count
        top += full_height
        rows = tl.minimum(tiles_m - top, full_height)
        count = rows * _divide(top * height + width - 1, width)[0]
    if top < tiles_m:
        across, down = _divide(index, rows)
        down += top
    else:
        down, across = _place_on_diagonal(tiles_m, full_height, height, width, index)
    return down.to(grid[0].dtype), across


@triton.jit
def _raster(
    schedule: Schedule, grid: tl.tuple, height: tl.tensor, width: tl.tensor, batch_sizes: tl.tuple,
    work: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """`grid` counts the tiles down a matrix, across it, and down a raster group."""
    if schedule.triangle is None:
        matrix, index = _divide(work, grid[0] * grid[1])
        down, across = _place_in_matrix(grid, index)
    else:
        matrix, index = _divide(work, decode_size(schedule.triangle))
        down, across = _place_in_triangle(grid, height, width, index)
    return batch_of(batch_sizes, matrix), down * height, across.to(grid[1].dtype) * width


@triton.jit
def _corner(
    schedule: Schedule, rows: tl.tensor, batch_sizes: tl.tuple, work: tl.tensor
) -> tl.tuple:
    if schedule.cluster is None:
        tiles_m = tl.cdiv(rows, schedule.block_m)
        tiles_n = tl.cdiv(schedule.n, schedule.block_n)
        full_height = tl.minimum(
            tiles_m, (RASTER_GROUP_ROWS + schedule.block_m - 1) // schedule.block_m
        )
        grid = tiles_m, tiles_n, full_height
        return _raster(schedule, grid, schedule.block_m, schedule.block_n, batch_sizes, work)
    else:
        log_height, log_width, splits, grid = schedule.cluster
        height, width = schedule.block_m << log_height, schedule.block_n << log_width
        work = _divide(work >> log_height + log_width, splits)[0]
        batch, row, column = _raster(schedule, grid, height, width, batch_sizes, work)
        down, across, _ = place_in_cluster(schedule.cluster)
        return batch, row + down * schedule.block_m, column + across * schedule.block_n


@triton.jit
def locate(schedule: Schedule, work: tl.tensor) -> Tile:
    """The tile of this work item, for a problem without groups."""
    batch, row, column = _corner(schedule, schedule.m, schedule.batch, work)
    split = batch[len(batch) - 1]
    if schedule.cluster is not None and schedule.cluster[2] > 1:
        split = place_in_cluster(schedule.cluster)[2]
    k = split.to(column.dtype) * schedule.split_k_tiles * schedule.block_k
    k_tiles = count_k_tiles(schedule)
    if schedule.cluster is not None:  # TMA is slow past the end of K
        k_tiles = tl.minimum(k_tiles, tl.cdiv(tl.maximum(schedule.k - k, 0), schedule.block_k))
    return Tile(batch, row, column, k, schedule.m, schedule.n, schedule.k, k_tiles)


@triton.jit
def locate_block(
    batch: tl.tuple, m: tl.tensor, n: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    work: tl.tensor,
) -> Tile:  # fmt: skip
    """`locate` for a kernel that only passes over matrices, and has no K."""
    return locate(
        Schedule(
            batch=batch, m=m, n=n, k=0, split_k_tiles=0, block_m=BLOCK_M, block_n=BLOCK_N, block_k=1
        ),
        work,
    )


@triton.jit
def part_at(tile: Tile, row: tl.tensor, column: tl.tensor) -> Tile:
    """The subtile that starts this many rows and columns into the tile."""
    row, column = tile.row + row, tile.column + column
    return Tile(tile.batch, row, column, tile.k, tile.m, tile.n, tile.k_end, tile.k_tiles)


@triton.jit
def resized(tile: Tile, row: tl.tensor, column: tl.tensor, m: tl.tensor, n: tl.tensor) -> Tile:
    """The same work item at another corner, in a matrix of another size."""
    return Tile(tile.batch, row, column, tile.k, m, n, tile.k_end, tile.k_tiles)


@triton.jit
def _seek(schedule: Schedule, cursor: Cursor, ends: Index, size: tl.tensor) -> Cursor:
    """Advances to the group of `cursor.work`. Offsets count as their running maximum."""
    work, group, start, end, first_work, end_work = cursor
    while (work >= end_work) & (group < schedule.batch[0] - 1):
        group += 1
        start, first_work = end, end_work
        end = tl.minimum(tl.maximum(tl.load(entries(ends, group)), start), size).to(size.dtype)
        rows = schedule.m if schedule.row_offsets is None else end - start
        end_work += _count_tiles(schedule, rows, schedule.batch[1:])
    return Cursor(work, group, start, end, first_work, end_work)


@triton.jit
def _seek_by_warp(schedule: Schedule, cursor: Cursor, ends: Index) -> Cursor:
    """`_seek` for groups of rows, with a group in each lane. In decoding it passes hundreds."""
    work, group, start, end, first_work, end_work = cursor
    last, m = tl.cast(schedule.batch[0] - 1, tl.int32), schedule.m
    while (work >= end_work) & (group < last) & (end < m):
        found = warp.load_in_each_lane(entries(ends, tl.minimum(group + 1 + warp.lane_id(), last)))
        each_end = warp.running_maximum(tl.minimum(tl.maximum(found, end), m).to(tl.int32))
        each_start = warp.from_below(each_end, 1, end)
        tiles = _count_tiles(schedule, each_end - each_start, schedule.batch[1:])
        each_end_work = end_work + warp.running_sum(tiles)
        lane = tl.minimum(warp.first_lane(work < each_end_work), 31)
        group += 1 + lane
        start, end = warp.from_lane(each_start, lane), warp.from_lane(each_end, lane)
        first_work = warp.from_lane(each_end_work - tiles, lane)
        end_work = warp.from_lane(each_end_work, lane)
    return Cursor(work, group, start, end, first_work, end_work)


@triton.jit
def _moved(schedule: Schedule, cursor: Cursor, work: tl.tensor) -> Cursor:
    cursor = Cursor(
        work, cursor.group, cursor.start, cursor.end, cursor.first_work, cursor.end_work
    )
    if schedule.row_offsets is not None and RUNS_ASM and schedule.m.dtype == tl.int32:
        cursor = _seek_by_warp(schedule, cursor, schedule.row_offsets)
    elif schedule.row_offsets is not None:
        cursor = _seek(schedule, cursor, schedule.row_offsets, schedule.m)
    elif schedule.k_offsets is not None:
        cursor = _seek(schedule, cursor, schedule.k_offsets, schedule.k)
    return cursor


@triton.jit
def load_limit(limit: tl.tensor, PDL: tl.constexpr) -> tl.tensor:
    pdl_wait(PDL)  # the previous kernel may have written it
    return tl.load(limit)


@triton.jit
def first_work(schedule: Schedule, PDL: tl.constexpr) -> Cursor:
    """A persistent program's loop starts here, and runs while `work < end_work`."""
    none = tl.cast(0, tl.int32)
    if schedule.row_offsets is None and schedule.k_offsets is None:
        first, end = schedule.chunk
        if schedule.limit is not None:
            wanted = tl.minimum(load_limit(schedule.limit, PDL), schedule.batch[0])
            end = tl.minimum(end, wanted * _count_tiles(schedule, schedule.m, schedule.batch[1:]))
        return Cursor(first + tl.program_id(0), none, none, none, none, end)
    else:
        pdl_wait(PDL)
        ends = schedule.k_offsets if schedule.row_offsets is None else schedule.row_offsets
        # `_seek` would wait for each line in turn. A request for each sector would queue in L2.
        for group in range(0, tl.minimum(schedule.batch[0], _PREFETCHED_GROUPS), _ENDS_IN_A_LINE):
            prefetch(entries(ends, group))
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
        splits, row, column = _corner(
            schedule, rows, schedule.batch[1:], cursor.work - cursor.first_work
        )
        batch = (cursor.group,) + splits
        if schedule.row_offsets is not None:
            k = tl.cast(0, end.dtype)
            return Tile(batch, start + row, column, k, end, n, schedule.k, count_k_tiles(schedule))
        else:
            k_tiles = tl.cdiv(end - start, schedule.block_k)
            if len(splits) > 0:
                k_tiles = tl.cdiv(k_tiles, schedule.batch[1])
                start += splits[0] * k_tiles * schedule.block_k
            return Tile(batch, row, column, start, schedule.m, n, end, k_tiles)


@triton.jit
def for_each_tile(
    RUN: tl.constexpr, arguments: tl.tuple, schedule: Schedule, TRAITS: tl.constexpr
) -> None:
    """Calls `RUN(*arguments, schedule, tile, TRAITS)` for each tile of this program.

    Without groups a program has one tile. With them it persists until none is left.
    """
    if schedule.limit is not None:
        tile = locate(schedule, tl.program_id(0))
        if tile.batch[0] < load_limit(schedule.limit, TRAITS.pdl):
            RUN(*arguments, schedule, tile, TRAITS)
    elif schedule.row_offsets is None and schedule.k_offsets is None:
        RUN(*arguments, schedule, locate(schedule, tl.program_id(0)), TRAITS)
    else:
        cursor = first_work(schedule, TRAITS.pdl and not TRAITS.offsets_are_ready)
        pdl_wait(TRAITS.offsets_are_ready)
        pdl_launch_dependents(TRAITS.pdl)
        while cursor.work < cursor.end_work:
            RUN(*arguments, schedule, tile_at(schedule, cursor), TRAITS)
            cursor = next_work(schedule, cursor)
