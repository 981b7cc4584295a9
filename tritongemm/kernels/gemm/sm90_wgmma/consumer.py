"""The warps of the Hopper loop.

One warp keeps the ring filled by TMA, or four where they must copy an operand themselves. Up to
three warpgroups multiply, each its own rows of the tile. They meet only at the ring's barriers, so
while one is in its epilogue the others have the tensor cores to themselves.

Or two warpgroups are teams, which take whole tiles in turn. Seats number the warpgroups of both.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tritongemm.device.epilogue.apply import Output, prefetch_vectors, split_columns
from tritongemm.device.gluon_compat import barrier
from tritongemm.device.ptx.scalar import pdl_launch_dependents, pdl_wait, meet_cluster
from tritongemm.device.scheduler import Cursor, Schedule, first_work, next_work, tile_at
from tritongemm.device.subbyte.bit_planes import count_passes, doublings, first_pair, next_pair
from tritongemm.device.views import TmaView
from tritongemm.kernels.gemm.sm90_wgmma import multicast
from tritongemm.kernels.gemm.sm90_wgmma.epilogue_store import (
    Outbox,
    drain,
    target_rows,
    write_strip,
)
from tritongemm.kernels.gemm.sm90_wgmma.producer import (
    Ring,
    advance,
    await_stage,
    barriers_of,
    begin,
    blocks_at,
    complete,
    copy_stage,
    fill_stage,
    first_blocks,
    multiply_stage,
    release_stage,
    round_stage,
    zeros,
)


@gluon.jit
def _fill_ring(
    ring: Ring,
    a: TmaView,
    b: gl.tuple,
    schedule: Schedule,
    FETCH_A: gl.constexpr,
    FETCH_B: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    COPIES: gl.constexpr = ring.a_lanes is not None or ring.b_lanes is not None
    ROUNDS: gl.constexpr = COPIES and ring.a.dtype == gl.float32
    barriers = barriers_of(ring)
    stage = 0
    phase = 1
    unrounded = -1  # the previous stage, which is rounded while this one's copies are in flight
    cursor = first_work(schedule, PDL)
    while cursor.work < cursor.end_work:
        tile = tile_at(schedule, cursor)
        pdl_wait(PDL)
        if COPIES:
            firsts = first_blocks(ring, a, b, schedule, tile)
        pair = first_pair(schedule)
        for _ in range(count_passes(schedule)):
            if COPIES:
                blocks = blocks_at(ring, a, b, firsts, tile.k)
            for step in range(tile.k_tiles):
                k = tile.k + step * schedule.block_k
                if COPIES:  # loads return in order, so the next indices go before these copies
                    following = blocks_at(ring, a, b, firsts, tile.k + (step + 1) * ring.depth)
                await_stage(ring, barriers.empty, stage, phase)
                if ring.loads is None:
                    fill_stage(ring, stage, a, b, schedule, tile, pair, k, FETCH_A, FETCH_B)
                else:
                    multicast.fill(barriers, stage, a, b[0], schedule, tile, pair, k, ring.loads)
                if COPIES:
                    copy_stage(ring, stage, a, b, schedule, tile, pair, blocks, FETCH_A, FETCH_B)
                    blocks = following
                if ROUNDS:
                    if unrounded >= 0:
                        round_stage(ring, unrounded, 1)
                    unrounded = stage
                stage, phase = advance(stage, phase, ring.stages)
            pair = next_pair(schedule, pair)
        cursor = next_work(schedule, cursor)
    if ROUNDS and unrounded >= 0:
        round_stage(ring, unrounded, 0)
    pdl_launch_dependents(PDL)
    if ring.loads is not None:  # this program must outlast the other's arrivals at its barriers
        for _ in range(ring.stages):
            await_stage(ring, barriers.empty, stage, phase)
            stage, phase = advance(stage, phase, ring.stages)


@gluon.jit
def _strips(acc: gl.tuple, WIDTH: gl.constexpr) -> gl.tuple:
    strips: gl.tuple = ()
    for i in gl.static_range(len(acc)):
        strips += split_columns(acc[i], WIDTH)
    return strips


@gluon.jit
def _pass_over(
    ring: Ring, schedule: Schedule, cursor: Cursor, stage: gl.tensor, phase: gl.tensor
) -> gl.tuple:
    """The other team's tile, and its stages."""
    end = stage + tile_at(schedule, cursor).k_tiles * count_passes(schedule)
    return next_work(schedule, cursor), end % ring.stages, phase ^ (end // ring.stages & 1)


@gluon.jit
def _accumulate(
    acc: gl.tuple,
    ring: Ring,
    a: TmaView,
    b: gl.tuple,
    schedule: Schedule,
    stage: gl.tensor,
    phase: gl.tensor,
    steps: gl.tensor,
    is_last: gl.tensor,
    SEAT: gl.constexpr,
) -> gl.tuple:
    """Multiply the ring's next `steps` stages, and hand each back once it has been read."""
    GROUP: gl.constexpr = SEAT % ring.warpgroups
    barriers = barriers_of(ring)
    pending = begin(acc, ring)
    previous = 0  # not `stage`: Triton would miss that the loop changes it, and the ring would hang
    for step in range(steps):
        await_stage(ring, barriers.full, stage, phase)
        pending = multiply_stage(pending, ring, stage, a, b, schedule, GROUP)
        finished = previous if ring.lag else stage
        release_stage(ring, schedule, barriers.empty, finished, step >= ring.lag)
        previous = stage
        stage, phase = advance(stage, phase, ring.stages)
    if schedule.teams > 1:  # the other team's first step queues up behind this last one
        barrier()
        mbarrier.arrive(ring.turns[SEAT].index(0), pred=is_last)
    acc = complete(pending, ring)
    if ring.lag:
        release_stage(ring, schedule, barriers.empty, previous, steps > 0)
    return acc, stage, phase


@gluon.jit
def _multiply(
    ring: Ring,
    a: TmaView,
    b: gl.tuple,
    out: Output,
    outbox: Outbox,
    schedule: Schedule,
    SEAT: gl.constexpr,
    HELD: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """A tile's last HELD strips wait in registers, and go out one by one during the next tile."""
    GROUP: gl.constexpr = SEAT % ring.warpgroups
    ROWS: gl.constexpr = schedule.block_m // ring.warpgroups
    PROMPT: gl.constexpr = schedule.block_n // out.strip - HELD
    empty = zeros(ring, ROWS, schedule.block_n)
    held = _strips(empty, out.strip)[PROMPT:]
    cursor = first_work(schedule, PDL)
    stage = 0
    phase = 0
    if SEAT != GROUP:  # the second team
        cursor, stage, phase = _pass_over(ring, schedule, cursor, stage, phase)
    tile = tile_at(schedule, cursor)
    turn = -1  # counts this warpgroup's tiles

    pdl_wait(PDL)
    targets = target_rows(out, outbox, tile, GROUP, ROWS)
    while cursor.work < cursor.end_work:
        following = tile_at(schedule, cursor)
        steps = following.k_tiles
        interval = steps // (HELD + 1)
        acc = empty
        for i in gl.static_range(HELD):
            acc, stage, phase = _accumulate(
                acc, ring, a, b, schedule, stage, phase, interval, False, SEAT
            )
            if turn >= 0:
                write_strip(held[i], out, outbox, schedule, tile, targets, turn, GROUP, PROMPT + i)
        tile = following
        turn += 1
        targets = target_rows(out, outbox, tile, GROUP, ROWS)
        lanes = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
        rows = tile.row + GROUP * ROWS + lanes * ROWS // 128
        columns = tile.column + lanes * schedule.block_n // 128
        prefetch_vectors(out.epilogue, tile, rows, columns)
        rest = steps - HELD * interval
        if schedule.teams > 1:
            mbarrier.wait(ring.turns[1 - SEAT].index(0), (turn + 1 - SEAT) & 1)
        passes = count_passes(schedule)
        acc, stage, phase = _accumulate(
            acc, ring, a, b, schedule, stage, phase, rest, passes == 1, SEAT
        )
        if schedule.planes is not None:
            pair = first_pair(schedule)
            for done in range(1, passes):
                next_planes = next_pair(schedule, pair)
                acc = [panel << doublings(pair, next_planes) for panel in acc]
                acc, stage, phase = _accumulate(
                    acc, ring, a, b, schedule, stage, phase, steps, done == passes - 1, SEAT
                )
                pair = next_planes
        strips = _strips(acc, out.strip)
        for i in gl.static_range(PROMPT):
            write_strip(strips[i], out, outbox, schedule, tile, targets, turn, GROUP, i)
        held = strips[PROMPT:]
        cursor = next_work(schedule, cursor)
        if schedule.teams > 1:
            cursor, stage, phase = _pass_over(ring, schedule, cursor, stage, phase)
    if turn >= 0:  # groups may leave a program no tile
        for i in gl.static_range(HELD):
            write_strip(held[i], out, outbox, schedule, tile, targets, turn, GROUP, PROMPT + i)
    tma.store_wait(0)


@gluon.jit
def _play_role(
    ring: Ring,
    a: TmaView,
    b: gl.tuple,
    out: Output,
    outboxes: gl.tuple,
    schedule: Schedule,
    FETCH_A: gl.constexpr,
    FETCH_B: gl.constexpr,
    HELD: gl.constexpr,
    PDL: gl.constexpr,
    ROLE: gl.constexpr,
    FILLER: gl.constexpr,
) -> None:
    SEATS: gl.constexpr = ring.warpgroups * schedule.teams
    SEAT: gl.constexpr = ROLE % SEATS
    if ring.loads is not None:
        meet_cluster()
    if ROLE < SEATS:
        _multiply(ring, a, b, out, outboxes[SEAT], schedule, SEAT, HELD, PDL)
    elif ROLE < FILLER:
        TEAM: gl.constexpr = SEAT // ring.warpgroups
        drain(out, outboxes[SEAT], schedule, SEAT % ring.warpgroups, TEAM, PDL)
    elif ROLE == FILLER:
        _fill_ring(ring, a, b, schedule, FETCH_A, FETCH_B, PDL)


@gluon.jit
def run_warps(
    ring: Ring,
    a: TmaView,
    b: gl.tuple,
    out: Output,
    outboxes: gl.tuple,
    schedule: Schedule,
    FETCH_A: gl.constexpr,
    FETCH_B: gl.constexpr,
    HELD: gl.constexpr,
    WARPS: gl.constexpr,
    REGISTERS: gl.constexpr,
    FILLER: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """Any roles after the FILLER are spare warps, which a cluster's barrier would wait for."""
    gl.warp_specialize(
        [
            (_play_role, (
                ring, a, b, out, outboxes, schedule, FETCH_A, FETCH_B, HELD, PDL, role, FILLER,
            ))
            for role in (0, 1, 2, 3, 4, 5, 6)[: len(WARPS) + 1]
        ],
        WARPS,
        REGISTERS,
    )  # fmt: skip
    if ring.loads is not None:
        ring.a._keep_alive()  # or Triton would drop a ring that only asm touches
