"""The producer's `cp.async` loads, for an operand that TMA cannot load.

Hopper's TMA can neither gather nor stop at a group's end. So four warps copy such an operand, into
the same swizzled layout that TMA would give it. For groups along K, an operand with no index needs
that only in each group's last k-tile.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from tritongemm.device.epilogue.gating import rows_of_b
from tritongemm.device.indexing import Block, block_at, first_block
from tritongemm.device.mainloop_inputs import MainloopInputs
from tritongemm.device.ptx.async_copies import round_vectors_to_tf32
from tritongemm.device.ptx.barriers import arrive, arrive_after_copies
from tritongemm.device.ptx.scalar import pin
from tritongemm.device.scheduler import Tile
from tritongemm.device.views import View, with_plane
from tritongemm.kernels.gemm.sm90_wgmma.pipeline import (
    Pipeline,
    Stages,
    stage_address,
    stage_barriers,
)


@gluon.jit
def _places(OPERAND: gl.constexpr, TRAITS: gl.constexpr) -> gl.tuple:
    """The row, and the place along K, of each element of a k-tile."""
    rows = gl.arange(0, OPERAND.rows, gl.SliceLayout(1, OPERAND.copy_layout))
    depth = gl.arange(0, TRAITS.slices * TRAITS.slice_k, gl.SliceLayout(0, OPERAND.copy_layout))
    return rows[:, None], depth[None, :]


@gluon.jit
def _offsets(
    rows: gl.tensor, depth: gl.tensor, OPERAND: gl.constexpr, TRAITS: gl.constexpr
) -> gl.tensor:
    """Where these elements lie in a stage."""
    LINE: gl.constexpr = OPERAND.line_bytes
    SIZE: gl.constexpr = TRAITS.slice_bytes // TRAITS.slice_k
    offsets = depth // TRAITS.slice_k * (OPERAND.rows * TRAITS.slice_bytes)
    if OPERAND.transposed:
        lines, along = depth % TRAITS.slice_k, rows * SIZE % LINE
        offsets += rows * SIZE // LINE * (TRAITS.slice_k * LINE)
    else:
        lines, along = rows, depth % TRAITS.slice_k * SIZE
    return offsets + lines * LINE + (along ^ (lines * LINE // 128 * 16) % LINE)


@gluon.constexpr_function
def _span(layout: gl.BlockedLayout, axis: int) -> int:
    """How far along this axis all threads reach, with one vector each."""
    return layout.size_per_thread[axis] * layout.threads_per_warp[axis] * layout.warps_per_cta[axis]


@gluon.jit
def _targets(
    stages: Stages, stage: gl.tensor, OPERAND: gl.constexpr, TRAITS: gl.constexpr
) -> gl.tensor:
    """The address of each element of a k-tile in this stage.

    The swizzle repeats within that span, so each thread needs one address and some constants.
    `pin` keeps the compiler from turning those into one register each.
    """
    rows, depth = _places(OPERAND, TRAITS)
    row, place = rows % _span(OPERAND.copy_layout, 0), depth % _span(OPERAND.copy_layout, 1)
    first = stage_address(stages, stage, TRAITS) + _offsets(row, place, OPERAND, TRAITS)
    return pin(first) + _offsets(rows ^ row, depth ^ place, OPERAND, TRAITS)


@gluon.jit
def first_blocks(inputs: MainloopInputs, tile: Tile, TRAITS: gl.constexpr) -> gl.tuple:
    """The coordinates of the operands that are gathered: a's, if it is, and then b's."""
    blocks: gl.tuple = ()
    if TRAITS.a.copy_layout is not None:
        rows, depth = _places(TRAITS.a, TRAITS)
        blocks += (first_block(inputs.a.gather, tile.row + rows, depth, tile.m, tile.k_end),)
    if TRAITS.b.copy_layout is not None:
        rows, depth = _places(TRAITS.b, TRAITS)
        rows = rows_of_b(tile, rows, TRAITS.b.gate_run)
        blocks += (first_block(inputs.b.gather, rows, depth, tile.n, tile.k_end),)
    return blocks


@gluon.jit
def blocks_at(
    inputs: MainloopInputs, firsts: gl.tuple, k: gl.tensor, TRAITS: gl.constexpr
) -> gl.tuple:
    """Those coordinates for the k-tile at `k`, which counts the operands' elements."""
    blocks: gl.tuple = ()
    # Inside a tuple, Triton 3.6 forgets the fields' names.
    if TRAITS.a.copy_layout is not None:
        blocks += (block_at(inputs.a.gather, Block(*firsts[0]), k),)
    if TRAITS.b.copy_layout is not None:
        blocks += (block_at(inputs.b.gather, Block(*firsts[len(firsts) - 1]), k),)
    return blocks


@gluon.jit
def _copy(
    view: View, batch: gl.tuple, block: Block, stages: Stages, stage: gl.tensor,
    is_ragged: gl.tensor, OPERAND: gl.constexpr, TRAITS: gl.constexpr,
) -> None:  # fmt: skip
    if OPERAND.descriptors is None:
        OPERAND.copy(view, batch, block, _targets(stages, stage, OPERAND, TRAITS))
    elif is_ragged:
        # With k among the coordinates, no address is hoisted out of this rare branch, to spill.
        rare = Block(block.outer, block.depth + pin(block.k), 0, block.outer_size, block.k_size)
        OPERAND.copy(view, batch, rare, _targets(stages, stage, OPERAND, TRAITS))


@gluon.jit
def gather_stage(
    pipeline: Pipeline, stage: gl.tensor, a: View, b: View, tile: Tile, pair: gl.tuple,
    blocks: gl.tuple, is_ragged: gl.tensor, TRAITS: gl.constexpr,
) -> None:  # fmt: skip
    """Starts the copies. Each thread arrives at the full barrier once its own have landed.

    For TF32, `round_stage` arrives instead.
    """
    if TRAITS.a.copy_layout is not None:
        batch = with_plane(tile.batch, pair[0])
        _copy(a, batch, Block(*blocks[0]), pipeline.a, stage, is_ragged, TRAITS.a, TRAITS)
    if TRAITS.b.copy_layout is not None:
        block = Block(*blocks[len(blocks) - 1])
        _copy(b, tile.batch, block, pipeline.b, stage, is_ragged, TRAITS.b, TRAITS)
    if TRAITS.rounds_to_tf32:
        async_copy.commit_group()
    else:
        arrive_after_copies(stage_barriers(pipeline, stage).full)


@gluon.jit
def round_stage(
    pipeline: Pipeline, stage: gl.tensor, LATER_STAGES: gl.constexpr, TRAITS: gl.constexpr
) -> None:
    """Each thread rounds what it gathered to TF32. TMA does that as it loads; `cp.async` cannot."""
    async_copy.wait_group(LATER_STAGES)
    if TRAITS.a.copy_layout is not None:
        round_vectors_to_tf32(_targets(pipeline.a, stage, TRAITS.a, TRAITS))
    if TRAITS.b.copy_layout is not None:
        round_vectors_to_tf32(_targets(pipeline.b, stage, TRAITS.b, TRAITS))
    arrive(stage_barriers(pipeline, stage).full)
