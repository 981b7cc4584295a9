"""The Hopper kernel's consumers: warpgroups that run the main loop and then the epilogue.

Up to three share a tile, each with its own rows of the MMA. They meet only at the pipeline's
barriers, so while one is in its epilogue the others have the tensor cores to themselves. In the
ping-pong schedule, two consumers take whole tiles in turn instead.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from tritongemm.device.pipeline import advance
from tritongemm.device.ptx.barriers import arrive, arrive_as_warp, arrive_in_cluster, wait_barrier
from tritongemm.device.ptx.pdl import pdl_wait
from tritongemm.device.ptx.wgmma import wgmma, wgmma_result, wgmma_wait
from tritongemm.device.ptx.wgmma_promotion import Loop, give_first_turn, promoting_loop
from tritongemm.device.scheduler import Cursor, Schedule, Tile, first_work, next_work, tile_at
from tritongemm.device.subbyte.bit_planes import count_passes, doublings, first_pair, next_pair
from tritongemm.kernels.gemm.sm90_wgmma.cluster_split_k import sum_and_write
from tritongemm.kernels.gemm.sm90_wgmma.epilogue_store import (
    Destination,
    like_results,
    part_of,
    prefetch_inputs,
    results_of,
    store_results,
    write_subtile,
)
from tritongemm.kernels.gemm.sm90_wgmma.pipeline import (
    Pipeline,
    order_barrier,
    scales_address,
    stage_address,
    stage_barriers,
)

_NO_STAGE = gl.constexpr(-1)


@gluon.jit
def _zeros(TRAITS: gl.constexpr) -> gl.tuple:
    """An empty accumulator, as a tuple of epilogue subtiles in the MMA's layout."""
    WIDTH: gl.constexpr = TRAITS.store.subtile
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 16])
    subtiles: gl.tuple = ()
    for _ in gl.static_range(TRAITS.max_n // WIDTH):
        subtiles += (gl.zeros([TRAITS.consumer_rows, WIDTH], TRAITS.accumulator, LAYOUT),)
    return subtiles


@gluon.jit
def _after(stage: gl.tensor, phase: gl.tensor, k_tiles: gl.tensor, stages: gl.tensor) -> gl.tuple:
    end = stage + k_tiles
    return end % stages, phase ^ (end // stages & 1)


@gluon.jit
def _skip_tile(
    schedule: Schedule, cursor: Cursor, stage: gl.tensor, phase: gl.tensor, stages: gl.tensor
) -> gl.tuple:
    """Moves past the other ping-pong consumer's tile, and past its stages."""
    k_tiles = tile_at(schedule, cursor).k_tiles * count_passes(schedule)
    stage, phase = _after(stage, phase, k_tiles, stages)
    return next_work(schedule, cursor), stage, phase


@gluon.jit
def _release(pipeline: Pipeline, stage: gl.tensor, TRAITS: gl.constexpr) -> None:
    """Each warp tells every program of the cluster, since any of them may refill the stage."""
    empty, is_held = stage_barriers(pipeline, stage).empty, stage != _NO_STAGE
    if TRAITS.gathers:
        arrive_as_warp(empty, is_held)
    else:
        arrive_in_cluster(empty, pipeline.first_program, gl.where(is_held, pipeline.programs, 0))


@gluon.jit
def _mainloop(
    acc: gl.tuple, pipeline: Pipeline, stage: gl.tensor, phase: gl.tensor, held: gl.tensor,
    k_tiles: gl.tensor, width: gl.tensor, CONSUMER: gl.constexpr, TRAITS: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Multiplies the pipeline's next `k_tiles` stages, and releases each once it has been read.

    It returns with the last MMAs still running on the stage `held`, which hides what the caller
    does next. The MMAs are only as wide as `width` needs, so a tile at the edge takes less time.
    """
    FIRST_ROW: gl.constexpr = CONSUMER % TRAITS.warpgroups * TRAITS.consumer_rows
    mma_a = pipeline.b if TRAITS.swap else pipeline.a
    mma_b = pipeline.a if TRAITS.swap else pipeline.b
    entry = gl.maximum(width - 1, 0) // TRAITS.n_step
    for _ in range(k_tiles):
        a = stage_address(mma_a, stage, TRAITS) + FIRST_ROW * TRAITS.slice_bytes
        b = stage_address(mma_b, stage, TRAITS)
        if TRAITS.mmas_in_flight == 0:
            wgmma_wait(0)
            _release(pipeline, held, TRAITS)
        wait_barrier(stage_barriers(pipeline, stage).full, phase)
        if TRAITS.rounds_to_tf32:
            # This orders the producer's stores of rounded values before the MMA. In the producer,
            # the fence would also wait for the next stage's copies.
            hopper.fence_async_shared()
        acc = wgmma(acc, a, b, mma_b.pitch, entry, TRAITS.mma)
        if TRAITS.mmas_in_flight == 1:
            wgmma_wait(1)
            _release(pipeline, held, TRAITS)
        held = stage
        stage, phase = advance(stage, phase, pipeline.stages)
    return acc, stage, phase, held


@gluon.jit
def _promoting_mainloop(
    acc: gl.tuple, pipeline: Pipeline, stage: gl.tensor, phase: gl.tensor, k_tiles: gl.tensor,
    part: Tile, CONSUMER: gl.constexpr, TRAITS: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """`_mainloop` for float8 that is promoted. It has finished on return."""
    INDEX: gl.constexpr = CONSUMER % TRAITS.warpgroups
    mma_a = pipeline.b if TRAITS.swap else pipeline.a
    mma_b = pipeline.a if TRAITS.swap else pipeline.b
    width = part.m - part.row if TRAITS.swap else part.n - part.column  # that of the whole tile
    full, empty = stage_barriers(pipeline, 0)
    loop = Loop(
        a_first=mma_a.start + INDEX * TRAITS.consumer_rows * TRAITS.slice_bytes,
        b_first=mma_b.start, pitch=gl.to_tensor(mma_b.pitch),
        scales=scales_address(pipeline, 0, TRAITS), full=full, empty=empty,
        first_program=pipeline.first_program, programs=pipeline.programs, stages=pipeline.stages,
        stage=stage, phase=phase, k_tiles=k_tiles,
    )  # fmt: skip
    acc = promoting_loop(acc, loop, gl.maximum(width - 1, 0) // TRAITS.n_step, INDEX, TRAITS.mma)
    stage, phase = _after(stage, phase, k_tiles, pipeline.stages)
    return acc, stage, phase


@gluon.jit
def run_consumer(
    pipeline: Pipeline, to: Destination, schedule: Schedule, CONSUMER: gl.constexpr,
    TRAITS: gl.constexpr,
) -> None:  # fmt: skip
    """Computes this consumer's part of each of the program's tiles.

    The tensor cores would idle while a tile's results are stored. So as many as fit stay in
    registers, and are stored while the next tile's MMAs run.
    """
    DEFERRED: gl.constexpr = TRAITS.deferred_subtiles
    zeros = _zeros(TRAITS)
    deferred = [like_results(subtile, to.out, TRAITS) for subtile in zeros[:DEFERRED]]
    cursor = first_work(schedule, TRAITS.pdl)
    stage = 0
    phase = 0
    if TRAITS.warpgroups <= CONSUMER:  # the second ping-pong consumer starts on the second tile
        cursor, stage, phase = _skip_tile(schedule, cursor, stage, phase, pipeline.stages)
    next_part, next_width = part_of(schedule, tile_at(schedule, cursor), CONSUMER, TRAITS)
    part, _ = part_of(schedule, tile_at(schedule, cursor), CONSUMER, TRAITS)
    width = 0  # of `part`, which has nothing to store yet
    turn = 1 - CONSUMER  # the phase of the other ping-pong consumer's barrier
    written = 0  # subtiles, so far
    if TRAITS.mma.promotion is not None:
        give_first_turn(CONSUMER % TRAITS.warpgroups, TRAITS.mma)
    pdl_wait(TRAITS.pdl)

    while cursor.work < cursor.end_work:
        acc = zeros
        held = _NO_STAGE
        prefetch_inputs(to, next_part, next_width, TRAITS)
        if TRAITS.ping_pong > 1:
            wait_barrier(order_barrier(pipeline, 1 - CONSUMER), turn)
            turn ^= 1
        # In its first pass, the main loop stops once for each deferred subtile.
        stops = gl.where(width > 0, DEFERRED, 0)
        interval = gl.maximum(next_part.k_tiles // (DEFERRED + 1), 1)
        pair = first_pair(schedule)
        shift = 0
        for _pass in range(count_passes(schedule)):
            # Under a branch, or after the main loop, this shift makes ptxas serialise the MMAs.
            if schedule.planes is not None:
                acc = [subtile << shift for subtile in wgmma_result(acc)]
                following = next_pair(schedule, pair)
                shift, pair = doublings(pair, following), following
            for run in range(stops + 1):
                # Triton 3.6 would drop a running count that only bounds an inner loop.
                left = gl.maximum(next_part.k_tiles - run * interval, 0)
                length = gl.where(run < stops, gl.minimum(interval, left), left)
                if TRAITS.mma.promotion is None:
                    acc, stage, phase, held = _mainloop(
                        acc, pipeline, stage, phase, held, length, next_width, CONSUMER, TRAITS
                    )
                else:
                    acc, stage, phase = _promoting_mainloop(
                        acc, pipeline, stage, phase, length, next_part, CONSUMER, TRAITS
                    )
                for i in gl.static_range(DEFERRED):
                    reach = gl.where((run == i) & (run < stops), width, 0)
                    written = store_results(
                        deferred[i], pipeline, to, part, reach, written, i, CONSUMER, TRAITS
                    )
            stops = 0

        # The last MMAs hide the scheduler's arithmetic.
        cursor = next_work(schedule, cursor)
        if TRAITS.ping_pong > 1:  # the other's first MMA can queue up behind our last
            arrive(order_barrier(pipeline, CONSUMER))
            cursor, stage, phase = _skip_tile(schedule, cursor, stage, phase, pipeline.stages)
        part, width = next_part, next_width
        if cursor.work < cursor.end_work:
            next_part, next_width = part_of(schedule, tile_at(schedule, cursor), CONSUMER, TRAITS)
        acc = wgmma_result(acc)
        _release(pipeline, held, TRAITS)

        if TRAITS.sums_splits:
            sum_and_write(acc, pipeline, schedule.cluster, to, part, width, CONSUMER, TRAITS)
        else:
            for i in gl.static_range(DEFERRED, len(acc)):
                written = write_subtile(
                    acc[i], pipeline, to, part, width, written, i, CONSUMER, TRAITS
                )
        results: gl.tuple = ()
        for i in gl.static_range(DEFERRED):
            results += (results_of(acc[i], to.out, part, i, TRAITS),)
        deferred = results
    for i in gl.static_range(DEFERRED):
        written = store_results(
            deferred[i], pipeline, to, part, width, written, i, CONSUMER, TRAITS
        )
    tma.store_wait(0)
