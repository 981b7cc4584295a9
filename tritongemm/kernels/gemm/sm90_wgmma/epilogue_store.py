"""How the Hopper kernel's results reach memory, one epilogue subtile at a time.

| result | way |
|---|---|
| aligned rows | through an epilogue buffer in shared memory, and a TMA store |
| other rows, or 64-bit values | through a buffer, and store warps |
| scattered, or across a group's end or the diagonal | through a buffer, then as vectors |
| a derivative | its sums go through buffers, and store warps run the epilogue (`derivative.py`) |
| packed, pooled or reduced | straight from registers, since it is small |
| symmetric | twice through a buffer, once transposed; from registers if rows are not aligned |

With TMA or store warps, the consumer goes on to the next tile while the stores drain.

With swap-AB an accumulator is the result's transpose. Transposing it back only renames registers,
and `stmatrix` then does the work on the way into the buffer.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from tritongemm.device.epilogue.apply import (
    Epilogue,
    Output,
    apply_epilogue,
    prefetch_epilogue,
    split_subtiles,
)
from tritongemm.device.epilogue.gating import result_tile, split_pairs
from tritongemm.device.epilogue.store import destinations, store_half, store_or_add, store_subtile
from tritongemm.device.epilogue.triangle import half_of, is_filled, meets_diagonal
from tritongemm.device.gluon_compat import tma_store
from tritongemm.device.indexing import entries
from tritongemm.device.ptx.async_copies import commit_no_store
from tritongemm.device.ptx.barriers import arrive, wait_barrier
from tritongemm.device.ptx.pdl import pdl_wait
from tritongemm.device.ptx.scalar import pin, prefetch
from tritongemm.device.scheduler import (
    Schedule,
    Tile,
    first_work,
    next_work,
    part_at,
    resized,
    tile_at,
)
from tritongemm.device.views import (
    DescriptorOrView,
    TmaView,
    View,
    addresses,
    as_matrix,
    coordinates,
    positions,
)
from tritongemm.kernels.gemm.sm90_wgmma.derivative import run_derivative
from tritongemm.kernels.gemm.sm90_wgmma.pipeline import Pipeline, buffer_barriers

# For store warps, a buffer holds stacks of this many rows of one column. A lane reads a stack in
# one load, and neighbouring lanes then fill whole sectors of each row, however it is aligned.
STACK = gl.constexpr(8)


class Destination(NamedTuple):
    """Where one consumer's results go."""

    out: Output
    # If TMA stores them: a descriptor for a tile's last subtile, whose box ends with the tile. For
    # groups and triangles it is a `View`, since no box can end with those.
    out_edge: DescriptorOrView
    mma_n: gl.tensor
    buffers: gl.shared_memory_descriptor
    consumer: gl.constexpr  # Triton 3.6 loses the constants of that `View` unless one follows it


@gluon.jit
def part_of(
    schedule: Schedule, tile: Tile, CONSUMER: gl.constexpr, TRAITS: gl.constexpr
) -> gl.tuple:
    """The consumer's part of a tile, and how much of the MMA's N lies inside the matrix there.

    The part's matrix ends with the tile, so that masks also cut off a subtile that is partly used.
    """
    FIRST: gl.constexpr = CONSUMER % TRAITS.warpgroups * TRAITS.consumer_rows
    if TRAITS.store.reduces:
        return part_at(tile, FIRST, 0), schedule.block_n
    elif TRAITS.swap:
        m = gl.minimum(tile.m, tile.row + schedule.block_m)
        part = resized(tile, tile.row, tile.column + FIRST, m, tile.n)
        return part, gl.where(part.column < part.n, m - part.row, 0)
    else:
        n = gl.minimum(tile.n, tile.column + schedule.block_n)
        if schedule.triangle is not None:
            n = gl.minimum(n, tile.row + schedule.block_m)
        part = resized(tile, tile.row + FIRST, tile.column, tile.m, n)
        if schedule.triangle is not None:  # no MMA needs to reach past the diagonal
            n = gl.minimum(n, part.row + TRAITS.consumer_rows)
        return part, gl.where(part.row < part.m, n - part.column, 0)


@gluon.jit
def _subtile_at(part: Tile, index: gl.tensor, TRAITS: gl.constexpr) -> Tile:
    if TRAITS.swap:
        return part_at(part, index * TRAITS.store.subtile, 0)
    else:
        return part_at(part, 0, index * TRAITS.store.subtile)


@gluon.jit
def prefetch_inputs(to: Destination, part: Tile, width: gl.tensor, TRAITS: gl.constexpr) -> None:
    lanes = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    along_m, along_n = lanes * TRAITS.consumer_rows // 128, lanes * gl.maximum(width, 0) // 128
    rows = part.row + (along_n if TRAITS.swap else along_m)
    columns = part.column + (along_m if TRAITS.swap else along_n)
    prefetch_epilogue(to.out.epilogue, part, rows, columns)
    if to.out.epilogue.out_rows is not None:
        prefetch(entries(to.out.epilogue.out_rows, gl.minimum(rows, part.m - 1)))


@gluon.jit
def _transposed_back(acc: gl.tensor, TRAITS: gl.constexpr) -> gl.tensor:
    return acc.permute(1, 0) if TRAITS.swap else acc


@gluon.jit
def like_results(acc: gl.tensor, out: Output, TRAITS: gl.constexpr) -> gl.tensor:
    """A tensor with the type, shape and layout of `results_of`."""
    values = _transposed_back(acc, TRAITS)
    if out.epilogue.traits.gated is not None:
        values = split_pairs(values, out.epilogue.traits.gated)[0]
    return values.to(out.epilogue.traits.out_dtype)


@gluon.jit
def results_of(
    acc: gl.tensor, out: Output, part: Tile, index: gl.tensor, TRAITS: gl.constexpr
) -> gl.tensor:
    """Runs the epilogue on this subtile of the accumulator, unless the store warps will."""
    if TRAITS.store.epilogue_layout is not None:
        return acc.to(out.epilogue.traits.out_dtype)
    else:
        subtile = _subtile_at(part, index, TRAITS)
        return apply_epilogue(_transposed_back(acc, TRAITS), out.epilogue, out.scalars, subtile)


@gluon.jit
def store_results(
    values: gl.tensor, pipeline: Pipeline, to: Destination, part: Tile, width: gl.tensor,
    written: gl.tensor, index: gl.tensor, CONSUMER: gl.constexpr, TRAITS: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """If `width` reaches this subtile, starts its store and counts it."""
    if width > index * TRAITS.store.subtile:
        subtile = _subtile_at(part, index, TRAITS)
        result = result_tile(subtile, to.out.epilogue.traits.gated)
        LANES: gl.constexpr = TRAITS.store.scatter_layout
        if to.out.epilogue.traits.fill is not None:
            written = _store_halves(values, to, subtile, written, TRAITS.store)
        elif TRAITS.store.buffer_layout is None:
            store_subtile(values, to.out.target, to.out.epilogue, subtile)
        elif TRAITS.store.grouped:
            _store_in_group(values, to, result, written, LANES)
        elif LANES is not None:
            buffer = as_matrix(to.buffers.index(0), False)
            pointers, mask = _scattered(to.out.target, to.out.epilogue, result, values, LANES)
            buffer.store(values)
            store_or_add(buffer.load(LANES), pointers, mask, to.out.epilogue.traits.atomic_add)
        elif TRAITS.store.warps:
            _hand_over(values, pipeline, to, written, CONSUMER, TRAITS)
        else:
            is_whole = to.mma_n >= (index + 1) * TRAITS.store.subtile
            _store_by_tma(values, to, result, written, is_whole)
        written += to.out.epilogue.traits.fill is None
    return written


@gluon.jit
def write_subtile(
    acc: gl.tensor, pipeline: Pipeline, to: Destination, part: Tile, width: gl.tensor,
    written: gl.tensor, index: gl.tensor, CONSUMER: gl.constexpr, TRAITS: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """`results_of` and `store_results` at once, which spares the epilogue past `width`."""
    if width > index * TRAITS.store.subtile:
        if TRAITS.store.halves_differ:
            subtile = _subtile_at(part, index, TRAITS)
            written = _store_halves(acc, to, subtile, written, TRAITS.store)
        else:
            values = results_of(acc, to.out, part, index, TRAITS)
            written = store_results(
                values, pipeline, to, part, width, written, index, CONSUMER, TRAITS
            )
    return written


@gluon.jit
def _slot(to: Destination, written: gl.tensor) -> gl.tuple:
    """The buffer for the next subtile, and its barriers' phase."""
    COUNT: gl.constexpr = to.buffers.shape[0]
    return written & (COUNT - 1), (written & COUNT) // COUNT


@gluon.jit
def _fill_buffer(values: gl.tensor, to: Destination, subtile: Tile, written: gl.tensor) -> gl.tuple:
    """Readies a subtile for TMA. Gives its coordinates and its buffer."""
    buffer = to.buffers.index(_slot(to, written)[0])
    view = TmaView(to.out.target, to.out.matrix_strides, False)
    corner = coordinates(view, subtile.batch, subtile.row, subtile.column)
    tma.store_wait(to.buffers.shape[0] - 1)
    as_matrix(buffer, False).store(values)
    hopper.fence_async_shared()
    return corner, buffer


@gluon.jit
def _store_by_tma(
    values: gl.tensor, to: Destination, subtile: Tile, written: gl.tensor, is_whole: gl.tensor
) -> None:
    corner, buffer = _fill_buffer(values, to, subtile, written)
    if is_whole:
        tma_store(to.out.target, corner, buffer)
    else:
        tma_store(to.out_edge, corner, buffer)


@gluon.jit
def _store_cut(
    buffer: gl.shared_memory_descriptor, to: Destination, half: Tile, on_diagonal: gl.tensor,
    UPPER: gl.constexpr, LAYOUT: gl.constexpr,
) -> None:  # fmt: skip
    """Stores a half that no box fits. A few rows at a time take few registers."""
    SIDE: gl.constexpr = buffer.shape[1]
    ROWS: gl.constexpr = 16
    for first in gl.static_range(0, SIDE, ROWS):
        rows = resized(half, pin(half.row + first), half.column, half.m, half.n)
        values = as_matrix(buffer, False).slice(first, ROWS).load(LAYOUT)
        store_half(values, to.out_edge, to.out.epilogue, rows, on_diagonal, UPPER)


@gluon.jit
def _store_halves(
    values: gl.tensor, to: Destination, subtile: Tile, written: gl.tensor, STORE: gl.constexpr
) -> gl.tensor:
    """Stores a subtile of a symmetric product. It is square, so its mirror fits the same box.

    If the halves differ, `values` are still sums.
    """
    SIDE: gl.constexpr = values.shape[0]
    # Without `pin`, the addresses of every subtile would be hoisted, and spill.
    subtile = resized(subtile, pin(subtile.row), subtile.column, subtile.m, subtile.n)
    on_diagonal = meets_diagonal(subtile, SIDE)
    for upper in gl.static_range(2):
        if is_filled(to.out.epilogue.traits.fill, upper):
            results, half = half_of(values, subtile, to.out.epilogue.traits.skew, upper)
            if STORE.halves_differ:
                results = apply_epilogue(results, to.out.epilogue, to.out.scalars, half)
            if to.out.matrix_strides is None:
                store_half(results, to.out.target, to.out.epilogue, half, on_diagonal, upper)
            else:
                corner, buffer = _fill_buffer(results, to, half, written)
                if on_diagonal | (subtile.column + SIDE > subtile.n):
                    commit_no_store()
                    _store_cut(buffer, to, half, on_diagonal, upper, STORE.scatter_layout)
                else:
                    tma_store(to.out.target, corner, buffer)
                written += 1
    return written


@gluon.jit
def _store_in_group(
    values: gl.tensor, to: Destination, subtile: Tile, written: gl.tensor, LAYOUT: gl.constexpr
) -> None:
    corner, buffer = _fill_buffer(values, to, subtile, written)
    if subtile.row + values.shape[0] <= subtile.m:
        tma_store(to.out.target, corner, buffer)
    else:
        commit_no_store()  # so that `store_wait` still counts one group for each buffer
        pointers, mask = _scattered(to.out_edge, to.out.epilogue, subtile, values, LAYOUT)
        gl.store(pointers, as_matrix(buffer, False).load(LAYOUT), mask)


@gluon.jit
def _scattered(
    out: View, epilogue: Epilogue, subtile: Tile, values: gl.tensor, LAYOUT: gl.constexpr
) -> gl.tuple:
    """Where the values go, once a trip through the buffer gives each lane a whole vector."""
    # Without `pin`, the addresses of every subtile would be hoisted, and spill. It would also hide
    # that vectors along the rows are aligned.
    if out.row_run == 1:
        subtile = resized(subtile, pin(subtile.row), subtile.column, subtile.m, subtile.n)
    return destinations(out, epilogue, subtile, gl.zeros(values.shape, values.dtype, LAYOUT))


@gluon.jit
def _hand_over(
    values: gl.tensor, pipeline: Pipeline, to: Destination, written: gl.tensor,
    CONSUMER: gl.constexpr, TRAITS: gl.constexpr,
) -> None:  # fmt: skip
    """Gives a subtile to the consumer's store warps."""
    slot, phase = _slot(to, written)
    buffer = to.buffers.index(slot)
    full, empty = buffer_barriers(pipeline, CONSUMER, slot)
    if TRAITS.store.epilogue_layout is None:
        stacks = values.reshape(values.shape[0] // STACK, STACK, values.shape[1]).permute(0, 2, 1)
        wait_barrier(empty, phase ^ 1)
        buffer.store(stacks.reshape(buffer.shape))
    else:
        wait_barrier(empty, phase ^ 1)
        as_matrix(buffer, False).store(values)
    arrive(full)


@gluon.jit
def _store_stacks(
    buffer: gl.shared_memory_descriptor, view: View, WIDTH: gl.constexpr, tile: Tile
) -> None:
    LANES: gl.constexpr = 32 * gl.num_warps()
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, STACK], [32, 1], [gl.num_warps(), 1], [1, 0])
    COUNT: gl.constexpr = buffer.shape[0]
    for first in gl.static_range(0, COUNT, LANES):
        values = split_subtiles(buffer.slice(first, LANES).load(LAYOUT), 1)
        stack, _ = positions(first, 0, values[0])
        # Without `pin`, a whole subtile's addresses and masks would be hoisted, and spill.
        rows, columns = pin(tile.row) + stack // WIDTH * STACK, pin(tile.column) + stack % WIDTH
        pointers, mask = addresses(view, tile.batch, rows, columns, tile.m, tile.n)
        height = gl.where(mask, tile.m - rows, 0)
        for i in gl.static_range(STACK):
            gl.store(pointers + i * gl.cast(view.row_stride, gl.int64), values[i], i < height)


@gluon.jit
def run_store_warps(
    pipeline: Pipeline, to: Destination, schedule: Schedule, CONSUMER: gl.constexpr,
    TRAITS: gl.constexpr,
) -> None:  # fmt: skip
    """Empties one consumer's buffers, for a result that TMA cannot store."""
    GATED: gl.constexpr = to.out.epilogue.traits.gated
    WIDTH: gl.constexpr = TRAITS.consumer_rows if TRAITS.swap else TRAITS.store.subtile
    COLUMNS: gl.constexpr = WIDTH if GATED is None else WIDTH // 2
    written = 0
    pdl_wait(TRAITS.pdl)
    cursor = first_work(schedule, TRAITS.pdl)
    for _ in gl.static_range(CONSUMER // TRAITS.warpgroups):
        cursor = next_work(schedule, cursor)
    while cursor.work < cursor.end_work:
        part, width = part_of(schedule, tile_at(schedule, cursor), CONSUMER, TRAITS)
        count = (width + (TRAITS.store.subtile - 1)) // TRAITS.store.subtile
        deferred = gl.minimum(count, TRAITS.deferred_subtiles)
        for step in range(deferred, deferred + count):  # the deferred subtiles come last
            slot, phase = _slot(to, written)
            full, empty = buffer_barriers(pipeline, CONSUMER, slot)
            subtile = _subtile_at(part, gl.where(step < count, step, step - count), TRAITS)
            if TRAITS.store.epilogue_layout is not None:
                buffer = as_matrix(to.buffers.index(slot), False)
                run_derivative(buffer, full, empty, phase, to.out, subtile, TRAITS.store)
            else:
                wait_barrier(full, phase)
                _store_stacks(
                    to.buffers.index(slot), to.out.target, COLUMNS, result_tile(subtile, GATED)
                )
                arrive(empty)
            written += 1
        for _ in gl.static_range(TRAITS.ping_pong):
            cursor = next_work(schedule, cursor)
