"""The Hopper kernel's consumers: warpgroups that run the main loop and then the epilogue.

Up to three share a tile, each with its own rows. They meet only at the pipeline's barriers, so
while one is in its epilogue the others have the tensor cores to themselves. In the ping-pong
schedule, two consumers take whole tiles in turn instead.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tritongemm.device.epilogue.apply import Output, prefetch_epilogue, split_subtiles
from tritongemm.device.gluon_compat import barrier
from tritongemm.device.pipeline import advance
from tritongemm.device.ptx.pdl import pdl_wait
from tritongemm.device.scheduler import Cursor, Schedule, first_work, next_work, tile_at
from tritongemm.device.subbyte.bit_planes import count_passes, doublings, first_pair, next_pair
from tritongemm.kernels.gemm.sm90_wgmma.epilogue_store import (
    EpilogueBuffers,
    target_rows,
    write_subtile,
)
from tritongemm.kernels.gemm.sm90_wgmma.mma import (
    begin_mmas,
    complete_mmas,
    multiply_stage,
    zero_accumulators,
)
from tritongemm.kernels.gemm.sm90_wgmma.pipeline import (
    Pipeline,
    barriers_of,
    release_stage,
    wait_stage,
)


@gluon.jit
def _subtiles(acc: gl.tuple, WIDTH: gl.constexpr) -> gl.tuple:
    subtiles: gl.tuple = ()
    for i in gl.static_range(len(acc)):
        subtiles += split_subtiles(acc[i], WIDTH)
    return subtiles


@gluon.jit
def _skip_tile(
    schedule: Schedule, cursor: Cursor, stage: gl.tensor, phase: gl.tensor, STAGES: gl.constexpr
) -> gl.tuple:
    """Moves past the other ping-pong consumer's tile, and past its stages."""
    end = stage + tile_at(schedule, cursor).k_tiles * count_passes(schedule)
    return next_work(schedule, cursor), end % STAGES, phase ^ (end // STAGES & 1)


@gluon.jit
def _mainloop(
    acc: gl.tuple, pipeline: Pipeline, stage: gl.tensor, phase: gl.tensor, k_tiles: gl.tensor,
    ends_tile: gl.tensor, CONSUMER: gl.constexpr, TRAITS: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Multiplies the pipeline's next `k_tiles` stages, and releases each once it has been read."""
    GROUP: gl.constexpr = CONSUMER % TRAITS.warpgroups
    barriers = barriers_of(pipeline, TRAITS)
    pending = begin_mmas(acc, TRAITS)
    # If this started as `stage`, Triton would miss that the loop changes it, and we would hang.
    previous = 0
    for k_tile in range(k_tiles):
        wait_stage(barriers.full, stage, phase, TRAITS)
        pending = multiply_stage(pending, pipeline, stage, GROUP, TRAITS)
        finished = previous if TRAITS.mmas_in_flight else stage
        release_stage(barriers.empty, finished, k_tile >= TRAITS.mmas_in_flight, TRAITS)
        previous = stage
        stage, phase = advance(stage, phase, TRAITS.stages)
    if TRAITS.ping_pong > 1:  # the other consumer's first MMA can queue up behind our last one
        barrier()
        mbarrier.arrive(pipeline.order[CONSUMER].index(0), pred=ends_tile)
    acc = complete_mmas(pending, TRAITS)
    if TRAITS.mmas_in_flight:
        release_stage(barriers.empty, previous, k_tiles > 0, TRAITS)
    return acc, stage, phase


@gluon.jit
def run_consumer(
    pipeline: Pipeline, out: Output, buffers: EpilogueBuffers, schedule: Schedule,
    CONSUMER: gl.constexpr, TRAITS: gl.constexpr,
) -> None:  # fmt: skip
    """Computes this consumer's part of each of the program's tiles.

    All SMs finish their tiles at once, and their stores would queue at L2. So a tile's last
    subtiles stay in registers, and are stored one by one during the next tile's main loop.
    """
    GROUP: gl.constexpr = CONSUMER % TRAITS.warpgroups
    ROWS: gl.constexpr = TRAITS.block_m // TRAITS.warpgroups
    DEFERRED: gl.constexpr = TRAITS.deferred_subtiles
    AT_ONCE: gl.constexpr = TRAITS.block_n // TRAITS.store.subtile_n - DEFERRED
    zeros = zero_accumulators(pipeline, ROWS, TRAITS.block_n, TRAITS)
    deferred = _subtiles(zeros, TRAITS.store.subtile_n)[AT_ONCE:]
    cursor = first_work(schedule, TRAITS.pdl)
    stage = 0
    phase = 0
    if CONSUMER != GROUP:  # the second ping-pong consumer starts on the second tile
        cursor, stage, phase = _skip_tile(schedule, cursor, stage, phase, TRAITS.stages)
    tile = tile_at(schedule, cursor)
    number = -1  # of `tile`, among this consumer's tiles
    pdl_wait(TRAITS.pdl)
    targets = target_rows(out, tile, GROUP, TRAITS)
    while cursor.work < cursor.end_work:
        following = tile_at(schedule, cursor)
        k_tiles = following.k_tiles
        interval = k_tiles // (DEFERRED + 1)
        acc = zeros
        for i in gl.static_range(DEFERRED):
            acc, stage, phase = _mainloop(
                acc, pipeline, stage, phase, interval, False, CONSUMER, TRAITS
            )
            if number >= 0:
                write_subtile(
                    deferred[i], out, buffers, tile, targets, number, GROUP, AT_ONCE + i, TRAITS
                )
        tile = following
        number += 1
        targets = target_rows(out, tile, GROUP, TRAITS)
        lanes = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
        rows = tile.row + GROUP * ROWS + lanes * ROWS // 128
        columns = tile.column + lanes * TRAITS.block_n // 128
        prefetch_epilogue(out.epilogue, tile, rows, columns)

        rest = k_tiles - DEFERRED * interval
        if TRAITS.ping_pong > 1:
            mbarrier.wait(pipeline.order[1 - CONSUMER].index(0), (number + 1 - CONSUMER) & 1)
        passes = count_passes(schedule)
        acc, stage, phase = _mainloop(
            acc, pipeline, stage, phase, rest, passes == 1, CONSUMER, TRAITS
        )
        if schedule.planes is not None:
            pair = first_pair(schedule)
            for done in range(1, passes):
                next_planes = next_pair(schedule, pair)
                acc = [panel << doublings(pair, next_planes) for panel in acc]
                acc, stage, phase = _mainloop(
                    acc, pipeline, stage, phase, k_tiles, done == passes - 1, CONSUMER, TRAITS
                )
                pair = next_planes

        subtiles = _subtiles(acc, TRAITS.store.subtile_n)
        for i in gl.static_range(AT_ONCE):
            write_subtile(subtiles[i], out, buffers, tile, targets, number, GROUP, i, TRAITS)
        deferred = subtiles[AT_ONCE:]
        cursor = next_work(schedule, cursor)
        if TRAITS.ping_pong > 1:
            cursor, stage, phase = _skip_tile(schedule, cursor, stage, phase, TRAITS.stages)
    if number >= 0:  # with groups, a program may have had no tile
        for i in gl.static_range(DEFERRED):
            write_subtile(
                deferred[i], out, buffers, tile, targets, number, GROUP, AT_ONCE + i, TRAITS
            )
    tma.store_wait(0)
