"""The Hopper kernel's producer, which keeps the pipeline's stages filled.

It is one warp that issues TMA loads. Hopper's TMA can neither gather nor stop at a group's end, so
for such an operand it is four warps that use `cp.async`. TMA still loads the other operand.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tritongemm.device.gluon_compat import barrier
from tritongemm.device.indexing import Block, block_at, first_block
from tritongemm.device.pipeline import advance
from tritongemm.device.ptx.pdl import pdl_launch_dependents, pdl_wait
from tritongemm.device.ptx.scalar import nearest_tf32
from tritongemm.device.scheduler import Schedule, Tile, first_work, next_work, tile_at
from tritongemm.device.subbyte.bit_planes import count_passes, first_pair, next_pair
from tritongemm.device.views import TmaView, as_matrix, with_plane
from tritongemm.kernels.gemm.sm90_wgmma.multicast import load_stage_in_cluster
from tritongemm.kernels.gemm.sm90_wgmma.pipeline import (
    GatheredOperand,
    Pipeline,
    barriers_of,
    first_panel,
    row_address,
    wait_stage,
)


@gluon.jit
def _load_stage_by_tma(
    pipeline: Pipeline, stage: gl.tensor, a: TmaView, b: gl.tuple, tile: Tile, pair: gl.tuple,
    k: gl.tensor, TRAITS: gl.constexpr,
) -> None:  # fmt: skip
    full = pipeline.barriers.full.index(stage)
    a_batch, b_batch = with_plane(tile.batch, pair[0]), with_plane(tile.batch, pair[1])
    LOADS_A: gl.constexpr = TRAITS.a.copy_layout is None
    LOADS_B: gl.constexpr = TRAITS.b.copy_layout is None
    ROWS: gl.constexpr = TRAITS.block_m * LOADS_A + TRAITS.block_n * LOADS_B
    if ROWS:
        BITS: gl.constexpr = pipeline.a.dtype.primitive_bitwidth
        mbarrier.expect(full, ROWS * TRAITS.stage_k * BITS // 8)
    if TRAITS.asm_types is None:
        for i in gl.static_range(len(pipeline.b) * LOADS_B):
            column = tile.column + i * first_panel(TRAITS.block_n)
            TRAITS.b.copy(b[i], b_batch, column, k, full, pipeline.b[i].index(stage))
        for group in gl.static_range(TRAITS.warpgroups * LOADS_A):
            row = tile.row + group * (TRAITS.block_m // TRAITS.warpgroups)
            block = pipeline.a.index(stage * TRAITS.warpgroups + group)
            TRAITS.a.copy(a, a_batch, row, k, full, block)
    else:
        BLOCKS: gl.constexpr = (TRAITS.block_m + TRAITS.block_n) // TRAITS.a_rows
        for first in gl.static_range(0, ROWS, TRAITS.a_rows):
            block = pipeline.a.index(stage * BLOCKS + first // TRAITS.a_rows)
            if first < TRAITS.block_n:
                TRAITS.b.copy(b[0], b_batch, tile.column + first, k, full, block)
            else:
                TRAITS.a.copy(a, a_batch, tile.row + (first - TRAITS.block_n), k, full, block)


@gluon.jit
def _first_block(
    operand: GatheredOperand, corner: gl.tensor, size: gl.tensor, tile: Tile, ROWS: gl.constexpr,
    DEPTH: gl.constexpr, LAYOUT: gl.constexpr,
) -> Block:  # fmt: skip
    outer = (corner + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)))[:, None]
    depth = gl.arange(0, DEPTH, gl.SliceLayout(0, LAYOUT))[None, :]
    return first_block(operand.gather, outer, depth, size, tile.k_end)


@gluon.jit
def _first_blocks(a: GatheredOperand, b: gl.tuple, tile: Tile, TRAITS: gl.constexpr) -> gl.tuple:
    """The coordinates of each block that `cp.async` fills: those of A, then that of B."""
    ROWS: gl.constexpr = TRAITS.a_rows
    DEPTH: gl.constexpr = TRAITS.stage_k
    blocks: gl.tuple = ()
    for i in gl.static_range(TRAITS.block_m // ROWS * (TRAITS.a.copy_layout is not None)):
        row = tile.row + i * ROWS
        blocks += (_first_block(a, row, tile.m, tile, ROWS, DEPTH, TRAITS.a.copy_layout),)
    if TRAITS.b.copy_layout is not None:
        LAYOUT: gl.constexpr = TRAITS.b.copy_layout
        blocks += (_first_block(b[0], tile.column, tile.n, tile, TRAITS.block_n, DEPTH, LAYOUT),)
    return blocks


@gluon.jit
def _blocks_at(
    a: GatheredOperand, b: gl.tuple, firsts: gl.tuple, k: gl.tensor, TRAITS: gl.constexpr
) -> gl.tuple:
    """Those coordinates for the k-tile at `k`, which counts the buffers' elements."""
    blocks: gl.tuple = ()
    for i in gl.static_range(len(firsts)):
        first = Block(*firsts[i])  # inside a tuple, Triton 3.6 forgets the fields' names
        if TRAITS.b.copy_layout is not None and i == len(firsts) - 1:
            blocks += (block_at(b[0].gather, first, k),)
        else:
            blocks += (block_at(a.gather, first, k),)
    return blocks


@gluon.jit
def _gather_stage(
    pipeline: Pipeline, stage: gl.tensor, a: GatheredOperand, b: gl.tuple, tile: Tile,
    pair: gl.tuple, blocks: gl.tuple, TRAITS: gl.constexpr,
) -> None:  # fmt: skip
    """Starts the `cp.async` copies. Each thread arrives at the full barrier once its own land.

    For TF32, `_round_stage` arrives instead.
    """
    for i in gl.static_range(len(blocks) - (TRAITS.b.copy_layout is not None)):
        if TRAITS.asm_types is None:
            rows = as_matrix(pipeline.a.index(stage * TRAITS.warpgroups + i), a.transposed)
        else:
            rows = row_address(pipeline, stage, TRAITS.block_n + i * TRAITS.a_rows, TRAITS)
        TRAITS.a.copy(a.view, with_plane(tile.batch, pair[0]), blocks[i], rows)
    if TRAITS.b.copy_layout is not None:
        columns = as_matrix(pipeline.b[0].index(stage), b[0].transposed)
        TRAITS.b.copy(b[0].view, tile.batch, blocks[len(blocks) - 1], columns)
    if pipeline.a.dtype == gl.float32:
        async_copy.commit_group()
    else:
        async_copy.mbarrier_arrive(pipeline.barriers.full.index(stage), increment_count=False)


@gluon.jit
def _round_block(block: gl.shared_memory_descriptor, LANES: gl.constexpr) -> None:
    """It goes a few rows at a time, since the producer has few registers."""
    HEIGHT: gl.constexpr = block.shape[0]
    ROWS: gl.constexpr = min(HEIGHT, max(16, 2048 // block.shape[1]))
    for row in gl.static_range(0, HEIGHT, ROWS):
        rows = block.slice(row, ROWS)
        rows.store(nearest_tf32(rows.load(LANES)))


@gluon.jit
def _round_stage(
    pipeline: Pipeline, stage: gl.tensor, LATER_STAGES: gl.constexpr, TRAITS: gl.constexpr
) -> None:
    """Rounds gathered operands to TF32 in place. TMA does that as it loads; `cp.async` cannot."""
    async_copy.wait_group(LATER_STAGES)
    barrier()
    for i in gl.static_range(TRAITS.warpgroups * (TRAITS.a.copy_layout is not None)):
        block = pipeline.a.index(stage * TRAITS.warpgroups + i)
        _round_block(as_matrix(block, False), TRAITS.a.copy_layout)
    if TRAITS.b.copy_layout is not None:
        _round_block(as_matrix(pipeline.b[0].index(stage), False), TRAITS.b.copy_layout)
    barrier()
    mbarrier.arrive(pipeline.barriers.full.index(stage), count=32 * gl.num_warps())


@gluon.jit
def run_producer(
    pipeline: Pipeline, a: TmaView, b: gl.tuple, schedule: Schedule, TRAITS: gl.constexpr
) -> None:
    GATHERS: gl.constexpr = TRAITS.a.copy_layout is not None or TRAITS.b.copy_layout is not None
    ROUNDS: gl.constexpr = GATHERS and pipeline.a.dtype == gl.float32
    barriers = barriers_of(pipeline, TRAITS)
    stage = 0
    phase = 1
    unrounded = -1  # the previous stage, which is rounded while this one's copies are in flight
    cursor = first_work(schedule, TRAITS.pdl)
    while cursor.work < cursor.end_work:
        tile = tile_at(schedule, cursor)
        pdl_wait(TRAITS.pdl)
        if GATHERS:
            firsts = _first_blocks(a, b, tile, TRAITS)
        pair = first_pair(schedule)
        for _ in range(count_passes(schedule)):
            if GATHERS:
                blocks = _blocks_at(a, b, firsts, tile.k, TRAITS)
            for k_tile in range(tile.k_tiles):
                k = tile.k + k_tile * TRAITS.block_k
                if GATHERS:  # loads return in order, so the next indices go before these copies
                    next_k = tile.k + (k_tile + 1) * TRAITS.stage_k
                    following = _blocks_at(a, b, firsts, next_k, TRAITS)
                wait_stage(barriers.empty, stage, phase, TRAITS)
                if TRAITS.multicast is None:
                    _load_stage_by_tma(pipeline, stage, a, b, tile, pair, k, TRAITS)
                else:
                    load_stage_in_cluster(barriers, stage, a, b[0], tile, pair, k, TRAITS)
                if GATHERS:
                    _gather_stage(pipeline, stage, a, b, tile, pair, blocks, TRAITS)
                    blocks = following
                if ROUNDS:
                    if unrounded >= 0:
                        _round_stage(pipeline, unrounded, 1, TRAITS)
                    unrounded = stage
                stage, phase = advance(stage, phase, TRAITS.stages)
            pair = next_pair(schedule, pair)
        cursor = next_work(schedule, cursor)
    if ROUNDS and unrounded >= 0:
        _round_stage(pipeline, unrounded, 0, TRAITS)
    pdl_launch_dependents(TRAITS.pdl)
    if TRAITS.multicast is not None:
        # The other program still arrives at this one's barriers, so this one must not exit yet.
        for _ in range(TRAITS.stages):
            wait_stage(barriers.empty, stage, phase, TRAITS)
            stage, phase = advance(stage, phase, TRAITS.stages)
