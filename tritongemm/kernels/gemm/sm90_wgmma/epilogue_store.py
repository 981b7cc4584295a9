"""How the Hopper loop's results leave: strip by strip, through buffers in shared memory.

TMA empties the buffers where it can. For any other result, such as one with odd rows, spare warps
drain them. Either way the warpgroups go on multiplying. They store for themselves a result
whose rows or columns are picked at run time, and a small one bypasses the buffers.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from tritongemm.device.epilogue.apply import Output, finish, put, split_columns, store
from tritongemm.device.gluon_compat import tma_store
from tritongemm.device.indexing import gather_index
from tritongemm.device.pipeline import await_static, barrier_at, locate_static
from tritongemm.device.ptx.scalar import arrive, pdl_wait, pin
from tritongemm.device.scheduler import Schedule, Tile, first_work, next_work, part_at, tile_at
from tritongemm.device.views import TmaView, View, addresses, as_matrix, coordinates, positions

# A drained buffer holds stacks: this many rows of one column. A lane reads a stack in one load, and
# lanes side by side then fill whole sectors of each row, however the row is aligned.
STACK = gl.constexpr(8)


class Outbox(NamedTuple):
    """A warpgroup's buffers, whose count divides a tile's strips."""

    buffers: gl.shared_memory_descriptor
    barriers: gl.tuple  # if spare warps drain the buffers, `Barriers` at which every thread arrives
    lanes: gl.constexpr  # the layout in which the warpgroup scatters a strip, if it does
    bypassed: gl.constexpr


@gluon.jit
def target_rows(
    out: Output, outbox: Outbox, tile: Tile, GROUP: gl.constexpr, ROWS: gl.constexpr
) -> gl.tuple:
    """Where a scattered tile's rows go, and how many there are. Its strips share this lookup."""
    if outbox.lanes is None:
        return tile.row, tile.m
    else:
        rows = tile.row + GROUP * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, outbox.lanes))
        return gather_index(out.epilogue.out_rows, rows[:, None], tile.m)


@gluon.jit
def _phase(
    out: Output, outbox: Outbox, schedule: Schedule, turn: gl.tensor, index: gl.tensor
) -> gl.tensor:
    return (turn * (schedule.block_n // out.strip) + index) // outbox.buffers.shape[0] & 1


@gluon.jit
def write_strip(
    strip: gl.tensor,
    out: Output,
    outbox: Outbox,
    schedule: Schedule,
    tile: Tile,
    targets: gl.tuple,
    turn: gl.tensor,
    GROUP: gl.constexpr,
    INDEX: gl.constexpr,
) -> None:
    """Run the epilogue on strip INDEX of the program's tile number `turn`, and send it off."""
    part = part_at(tile, GROUP * strip.shape[0], INDEX * out.strip)
    values = finish(strip, out.epilogue, out.scalars, part)
    if outbox.bypassed:
        store(values, out.target, out.epilogue, part)
    elif outbox.lanes is not None:
        _scatter(values, out, outbox, tile, targets, part.column, INDEX)
    else:
        _send(values, out, outbox, schedule, tile, turn, part.row, part.column, INDEX)


@gluon.jit
def _scatter(
    values: gl.tensor,
    out: Output,
    outbox: Outbox,
    tile: Tile,
    targets: gl.tuple,
    column: gl.tensor,
    INDEX: gl.constexpr,
) -> None:
    """The trip through a buffer gives each lane a whole vector of one row."""
    buffer = as_matrix(outbox.buffers.index(INDEX % outbox.buffers.shape[0]), False)
    buffer.store(values)
    lines = buffer.load(outbox.lanes)
    columns, n = gather_index(out.epilogue.out_columns, positions(0, column, lines)[1], tile.n)
    pointers, mask = addresses(out.target, tile.batch, targets[0], columns, targets[1], n)
    put(lines, pointers, mask, out.epilogue.atomic_add)


@gluon.jit
def _send(
    values: gl.tensor,
    out: Output,
    outbox: Outbox,
    schedule: Schedule,
    tile: Tile,
    turn: gl.tensor,
    row: gl.tensor,
    column: gl.tensor,
    INDEX: gl.constexpr,
) -> None:
    SLOT: gl.constexpr = INDEX % outbox.buffers.shape[0]
    buffer = outbox.buffers.index(SLOT)
    if out.matrices is None:
        barriers = locate_static(outbox.barriers)
        stacks = values.reshape(values.shape[0] // STACK, STACK, out.strip).permute(0, 2, 1)
        await_static(barriers.empty, SLOT, _phase(out, outbox, schedule, turn, INDEX) ^ 1)
        buffer.store(stacks.reshape(buffer.shape))
        arrive(barrier_at(barriers.full, SLOT))
    else:
        tma.store_wait(outbox.buffers.shape[0] - 1)
        as_matrix(buffer, False).store(values)
        hopper.fence_async_shared()
        corner = coordinates(TmaView(out.target, out.matrices, False), tile.batch, row, column)
        tma_store(out.target, corner, buffer)


@gluon.jit
def _store_stacks(
    buffer: gl.shared_memory_descriptor,
    view: View,
    WIDTH: gl.constexpr,
    tile: Tile,
    row: gl.tensor,
    column: gl.tensor,
) -> None:
    LANES: gl.constexpr = 32 * gl.num_warps()
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, STACK], [32, 1], [gl.num_warps(), 1], [1, 0])
    COUNT: gl.constexpr = buffer.shape[0]
    for first in gl.static_range(0, COUNT, LANES):
        values = split_columns(buffer.slice(first, LANES).load(LAYOUT), 1)
        stack, _ = positions(first, 0, values[0])
        # Hoisted out of the loops, a whole strip's addresses and masks would spill.
        rows, columns = pin(row) + stack // WIDTH * STACK, pin(column) + stack % WIDTH
        pointers, mask = addresses(view, tile.batch, rows, columns, tile.m, tile.n)
        height = gl.where(mask, tile.m - rows, 0)
        for i in gl.static_range(STACK):
            gl.store(pointers + i * gl.cast(view.row_stride, gl.int64), values[i], i < height)


@gluon.jit
def drain(
    out: Output, outbox: Outbox, schedule: Schedule, GROUP: gl.constexpr, TEAM: gl.constexpr,
    PDL: gl.constexpr,
) -> None:  # fmt: skip
    ROWS: gl.constexpr = outbox.buffers.shape[1] * STACK // out.strip
    barriers = locate_static(outbox.barriers)
    turn = 0
    pdl_wait(PDL)
    cursor = first_work(schedule, PDL)
    for _ in gl.static_range(TEAM):
        cursor = next_work(schedule, cursor)
    while cursor.work < cursor.end_work:
        tile = tile_at(schedule, cursor)
        for index in range(schedule.block_n // out.strip):
            slot = index % outbox.buffers.shape[0]
            row, column = tile.row + GROUP * ROWS, tile.column + index * out.strip
            await_static(barriers.full, slot, _phase(out, outbox, schedule, turn, index))
            _store_stacks(outbox.buffers.index(slot), out.target, out.strip, tile, row, column)
            arrive(barrier_at(barriers.empty, slot))
        turn += 1
        for _ in gl.static_range(schedule.teams):
            cursor = next_work(schedule, cursor)
