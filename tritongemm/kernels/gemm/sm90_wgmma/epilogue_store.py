"""How the Hopper kernel's results reach memory, one epilogue subtile at a time.

| result | way |
|---|---|
| aligned rows | through an epilogue buffer in shared memory, and a TMA store |
| other rows, or 64-bit values | through a buffer, and store warps |
| scattered | through a buffer, from which the consumer stores whole vectors itself |
| packed, pooled or reduced | straight from registers, since it is small |

In the first two, the consumer goes on to the next tile while the stores drain.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from tritongemm.device.epilogue.apply import Output, apply_epilogue, split_subtiles
from tritongemm.device.epilogue.store import store_or_add, store_subtile
from tritongemm.device.gluon_compat import tma_store
from tritongemm.device.indexing import gather_index
from tritongemm.device.pipeline import barrier_at, locate_static, wait_static
from tritongemm.device.ptx.barriers import arrive
from tritongemm.device.ptx.pdl import pdl_wait
from tritongemm.device.ptx.scalar import pin
from tritongemm.device.scheduler import Schedule, Tile, first_work, next_work, part_at, tile_at
from tritongemm.device.views import TmaView, View, addresses, as_matrix, coordinates, positions

# For store warps, a buffer holds stacks of this many rows of one column. A lane reads a stack in
# one load, and neighbouring lanes then fill whole sectors of each row, however it is aligned.
STACK = gl.constexpr(8)


class EpilogueBuffers(NamedTuple):
    """One consumer's. Their count divides the subtiles of a tile."""

    memory: gl.shared_memory_descriptor
    barriers: gl.tuple  # with store warps, `Barriers` at which every thread arrives


@gluon.jit
def target_rows(out: Output, tile: Tile, GROUP: gl.constexpr, TRAITS: gl.constexpr) -> gl.tuple:
    """Looks up once where a scattered tile's rows go. Also gives the result's count of rows."""
    if TRAITS.store.scatter_layout is None:
        return tile.row, tile.m
    else:
        ROWS: gl.constexpr = TRAITS.block_m // TRAITS.warpgroups
        LAYOUT: gl.constexpr = gl.SliceLayout(1, TRAITS.store.scatter_layout)
        rows = tile.row + GROUP * ROWS + gl.arange(0, ROWS, LAYOUT)
        return gather_index(out.epilogue.out_rows, rows[:, None], tile.m)


@gluon.jit
def _phase(
    buffers: EpilogueBuffers, number: gl.tensor, index: gl.tensor, TRAITS: gl.constexpr
) -> gl.tensor:
    SUBTILES: gl.constexpr = TRAITS.block_n // TRAITS.store.subtile_n
    return (number * SUBTILES + index) // buffers.memory.shape[0] & 1


@gluon.jit
def write_subtile(
    subtile: gl.tensor, out: Output, buffers: EpilogueBuffers, tile: Tile, targets: gl.tuple,
    number: gl.tensor, GROUP: gl.constexpr, INDEX: gl.constexpr, TRAITS: gl.constexpr,
) -> None:  # fmt: skip
    """Runs the epilogue on subtile INDEX of the consumer's tile `number`, and starts its store."""
    part = part_at(tile, GROUP * subtile.shape[0], INDEX * TRAITS.store.subtile_n)
    values = apply_epilogue(subtile, out.epilogue, out.scalars, part)
    if TRAITS.store.buffer_layout is None:
        store_subtile(values, out.target, out.epilogue, part)
    else:
        SLOT: gl.constexpr = INDEX % buffers.memory.shape[0]
        buffer = buffers.memory.index(SLOT)
        if TRAITS.store.scatter_layout is not None:
            _scatter(values, out, buffer, part, targets, TRAITS.store.scatter_layout)
        elif out.matrix_strides is None:
            barriers = locate_static(buffers.barriers)
            stacks = values.reshape(values.shape[0] // STACK, STACK, values.shape[1])
            stacks = stacks.permute(0, 2, 1)
            wait_static(barriers.empty, SLOT, _phase(buffers, number, INDEX, TRAITS) ^ 1)
            buffer.store(stacks.reshape(buffer.shape))
            arrive(barrier_at(barriers.full, SLOT))
        else:
            tma.store_wait(buffers.memory.shape[0] - 1)
            as_matrix(buffer, False).store(values)
            hopper.fence_async_shared()
            corner = coordinates(
                TmaView(out.target, out.matrix_strides, False), tile.batch, part.row, part.column
            )
            tma_store(out.target, corner, buffer)


@gluon.jit
def _scatter(
    values: gl.tensor, out: Output, buffer: gl.shared_memory_descriptor, part: Tile,
    targets: gl.tuple, LAYOUT: gl.constexpr,
) -> None:  # fmt: skip
    """The trip through the buffer gives each lane a whole vector of one row."""
    matrix = as_matrix(buffer, False)
    matrix.store(values)
    vectors = matrix.load(LAYOUT)
    columns = positions(0, part.column, vectors)[1]
    columns, n = gather_index(out.epilogue.out_columns, columns, part.n)
    pointers, mask = addresses(out.target, part.batch, targets[0], columns, targets[1], n)
    store_or_add(vectors, pointers, mask, out.epilogue.traits.atomic_add)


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
        values = split_subtiles(buffer.slice(first, LANES).load(LAYOUT), 1)
        stack, _ = positions(first, 0, values[0])
        # Without `pin`, a whole subtile's addresses and masks would be hoisted, and spill.
        rows, columns = pin(row) + stack // WIDTH * STACK, pin(column) + stack % WIDTH
        pointers, mask = addresses(view, tile.batch, rows, columns, tile.m, tile.n)
        height = gl.where(mask, tile.m - rows, 0)
        for i in gl.static_range(STACK):
            gl.store(pointers + i * gl.cast(view.row_stride, gl.int64), values[i], i < height)


@gluon.jit
def run_store_warps(
    out: Output, buffers: EpilogueBuffers, schedule: Schedule, CONSUMER: gl.constexpr,
    TRAITS: gl.constexpr,
) -> None:  # fmt: skip
    """Empties one consumer's buffers, for a result that TMA cannot store."""
    GROUP: gl.constexpr = CONSUMER % TRAITS.warpgroups
    ROWS: gl.constexpr = TRAITS.block_m // TRAITS.warpgroups
    WIDTH: gl.constexpr = TRAITS.store.subtile_n
    barriers = locate_static(buffers.barriers)
    number = 0
    pdl_wait(TRAITS.pdl)
    cursor = first_work(schedule, TRAITS.pdl)
    for _ in gl.static_range(CONSUMER // TRAITS.warpgroups):
        cursor = next_work(schedule, cursor)
    while cursor.work < cursor.end_work:
        tile = tile_at(schedule, cursor)
        for index in range(TRAITS.block_n // WIDTH):
            slot = index % buffers.memory.shape[0]
            row, column = tile.row + GROUP * ROWS, tile.column + index * WIDTH
            wait_static(barriers.full, slot, _phase(buffers, number, index, TRAITS))
            _store_stacks(buffers.memory.index(slot), out.target, WIDTH, tile, row, column)
            arrive(barrier_at(barriers.empty, slot))
        number += 1
        for _ in gl.static_range(TRAITS.ping_pong):
            cursor = next_work(schedule, cursor)
