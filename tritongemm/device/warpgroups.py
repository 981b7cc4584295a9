"""The warps of the Hopper loop.

One warp keeps the ring filled by TMA, or four where they must copy an operand themselves. Up to
three warpgroups multiply, each its own rows of the tile. They meet only at the ring's barriers, so
while one is in its epilogue the others have the tensor cores to themselves.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tritongemm.device.epilogue import Output, prefetch_vectors, split_columns
from tritongemm.device.outbox import Outbox, drain, target_rows, write_strip
from tritongemm.device.planes import count_passes, doublings, first_pair, next_pair
from tritongemm.device.ptx import admit_next_kernel, await_previous_kernel
from tritongemm.device.ring import (
    Ring,
    advance,
    begin,
    blocks_at,
    complete,
    copy_stage,
    fill_stage,
    first_blocks,
    multiply_stage,
    zeros,
)
from tritongemm.device.scheduler import Schedule, first_work, next_work, tile_at
from tritongemm.device.views import Tiled


@gluon.jit
def _fill_ring(
    ring: Ring,
    a: Tiled,
    b: gl.tuple,
    schedule: Schedule,
    FETCH_A: gl.constexpr,
    FETCH_B: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    COPIES: gl.constexpr = ring.a_lanes is not None or ring.b_lanes is not None
    stage = 0
    phase = 1
    cursor = first_work(schedule, OVERLAP)
    while cursor.work < cursor.end_work:
        tile = tile_at(schedule, cursor)
        await_previous_kernel(OVERLAP)
        if COPIES:
            firsts = first_blocks(ring, a, b, schedule, tile)
        pair = first_pair(schedule)
        for _ in range(count_passes(schedule)):
            if COPIES:
                blocks = blocks_at(ring, a, b, firsts, tile.k)
            for step in range(tile.steps):
                k = tile.k + step * schedule.block_k
                if COPIES:  # loads return in order, so the next indices go before these copies
                    following = blocks_at(ring, a, b, firsts, tile.k + (step + 1) * ring.depth)
                mbarrier.wait(ring.barriers.empty.index(stage), phase)
                fill_stage(ring, stage, a, b, schedule, tile, pair, k, FETCH_A, FETCH_B)
                if COPIES:
                    copy_stage(ring, stage, a, b, schedule, tile, pair, blocks, FETCH_A, FETCH_B)
                    blocks = following
                stage, phase = advance(stage, phase, ring.stages)
            pair = next_pair(schedule, pair)
        cursor = next_work(schedule, cursor)
    admit_next_kernel(OVERLAP)


@gluon.jit
def _strips(acc: gl.tuple, WIDTH: gl.constexpr) -> gl.tuple:
    strips: gl.tuple = ()
    for i in gl.static_range(len(acc)):
        strips += split_columns(acc[i], WIDTH)
    return strips


@gluon.jit
def _accumulate(
    acc: gl.tuple,
    ring: Ring,
    a: Tiled,
    b: gl.tuple,
    schedule: Schedule,
    stage: gl.tensor,
    phase: gl.tensor,
    steps: gl.tensor,
    GROUP: gl.constexpr,
) -> gl.tuple:
    """Multiply the ring's next `steps` stages, and hand each back once it has been read."""
    pending = begin(acc, ring)
    previous = 0  # not `stage`: Triton would miss that the loop changes it, and the ring would hang
    for step in range(steps):
        mbarrier.wait(ring.barriers.full.index(stage), phase)
        pending = multiply_stage(pending, ring, stage, a, b, schedule, GROUP)
        mbarrier.arrive(
            ring.barriers.empty.index(previous if ring.lag else stage), pred=step >= ring.lag
        )
        previous = stage
        stage, phase = advance(stage, phase, ring.stages)
    acc = complete(pending, ring)
    if ring.lag:
        mbarrier.arrive(ring.barriers.empty.index(previous), pred=steps > 0)
    return acc, stage, phase


@gluon.jit
def _multiply(
    ring: Ring,
    a: Tiled,
    b: gl.tuple,
    out: Output,
    outbox: Outbox,
    schedule: Schedule,
    GROUP: gl.constexpr,
    HELD: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    """A tile's last HELD strips wait in registers, and go out one by one during the next tile."""
    ROWS: gl.constexpr = schedule.block_m // ring.warpgroups
    PROMPT: gl.constexpr = schedule.block_n // out.strip - HELD
    empty = zeros(ring, ROWS, schedule.block_n)
    held = _strips(empty, out.strip)[PROMPT:]
    cursor = first_work(schedule, OVERLAP)
    tile = tile_at(schedule, cursor)
    stage = 0
    phase = 0
    turn = -1  # counts this program's tiles

    await_previous_kernel(OVERLAP)
    targets = target_rows(out, outbox, tile, GROUP, ROWS)
    while cursor.work < cursor.end_work:
        following = tile_at(schedule, cursor)
        steps = following.steps
        interval = steps // (HELD + 1)
        acc = empty
        for i in gl.static_range(HELD):
            acc, stage, phase = _accumulate(
                acc, ring, a, b, schedule, stage, phase, interval, GROUP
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
        acc, stage, phase = _accumulate(acc, ring, a, b, schedule, stage, phase, rest, GROUP)
        if schedule.planes is not None:
            pair = first_pair(schedule)
            for _ in range(1, count_passes(schedule)):
                next_planes = next_pair(schedule, pair)
                acc = [panel << doublings(pair, next_planes) for panel in acc]
                acc, stage, phase = _accumulate(
                    acc, ring, a, b, schedule, stage, phase, steps, GROUP
                )
                pair = next_planes
        strips = _strips(acc, out.strip)
        for i in gl.static_range(PROMPT):
            write_strip(strips[i], out, outbox, schedule, tile, targets, turn, GROUP, i)
        held = strips[PROMPT:]
        cursor = next_work(schedule, cursor)
    if turn >= 0:  # groups may leave a program no tile
        for i in gl.static_range(HELD):
            write_strip(held[i], out, outbox, schedule, tile, targets, turn, GROUP, PROMPT + i)
    tma.store_wait(0)


@gluon.jit
def _play_role(
    ring: Ring,
    a: Tiled,
    b: gl.tuple,
    out: Output,
    outboxes: gl.tuple,
    schedule: Schedule,
    FETCH_A: gl.constexpr,
    FETCH_B: gl.constexpr,
    HELD: gl.constexpr,
    OVERLAP: gl.constexpr,
    ROLE: gl.constexpr,
    LAST: gl.constexpr,
) -> None:
    GROUP: gl.constexpr = ROLE % ring.warpgroups
    if ring.warpgroups > ROLE:
        _multiply(ring, a, b, out, outboxes[GROUP], schedule, GROUP, HELD, OVERLAP)
    elif ROLE < LAST:
        drain(out, outboxes[GROUP], schedule, GROUP, OVERLAP)
    else:
        _fill_ring(ring, a, b, schedule, FETCH_A, FETCH_B, OVERLAP)


@gluon.jit
def run_warps(
    ring: Ring,
    a: Tiled,
    b: gl.tuple,
    out: Output,
    outboxes: gl.tuple,
    schedule: Schedule,
    FETCH_A: gl.constexpr,
    FETCH_B: gl.constexpr,
    HELD: gl.constexpr,
    WARPS: gl.constexpr,
    REGISTERS: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    LAST: gl.constexpr = len(WARPS)
    gl.warp_specialize(
        [
            (
                _play_role,
                (ring, a, b, out, outboxes, schedule, FETCH_A, FETCH_B, HELD, OVERLAP, role, LAST),
            )
            for role in (0, 1, 2, 3, 4, 5, 6)[: LAST + 1]
        ],
        WARPS,
        REGISTERS,
    )
