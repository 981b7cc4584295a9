"""The warps of the Hopper loop, and the ring of shared-memory stages between them.

One warp keeps the ring filled by TMA. Up to three warpgroups multiply, each its own rows of the
tile. They meet only at the ring's barriers, so while one is in its epilogue the others have the
tensor cores to themselves.

Triton's shapes are powers of two. A tile of another width is two panels side by side, each with
its own blocks of B and its own accumulator.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tritongemm.device.barriers import Barriers
from tritongemm.device.epilogue import Output, split_columns
from tritongemm.device.outbox import Outbox, drain, write_strip
from tritongemm.device.ptx import admit_next_kernel, await_previous_kernel
from tritongemm.device.scheduler import Schedule, count_steps, count_work, locate
from tritongemm.device.views import Tiled, as_matrix
from tritongemm.problem import floor_power_of_2


class Ring(NamedTuple):
    a: gl.shared_memory_descriptor  # a block for each warpgroup and stage
    b: gl.tuple  # for each panel, a block for each stage
    barriers: Barriers
    stages: gl.constexpr
    warpgroups: gl.constexpr
    lag: gl.constexpr  # steps that a warpgroup leaves in flight
    accumulator: gl.constexpr
    widest: gl.constexpr  # columns of one instruction


@gluon.constexpr_function
def _accumulator_layout(block_n: int, operand_bits: int, widest: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout(
        [3, 0], [4, 1], [16, min(block_n, widest), 256 // operand_bits]
    )


_first_panel = gluon.constexpr_function(floor_power_of_2)


@gluon.jit
def _advance(stage: gl.tensor, phase: gl.tensor, STAGES: gl.constexpr) -> gl.tuple:
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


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
    ELEMENTS: gl.constexpr = (schedule.block_m + schedule.block_n) * schedule.block_k
    stage = 0
    phase = 1
    steps = count_steps(schedule)
    for work in range(gl.program_id(0), count_work(schedule), gl.num_programs(0)):
        tile = locate(schedule, work)
        await_previous_kernel(OVERLAP)
        for step in range(steps):
            k = tile.k + step * schedule.block_k
            full = ring.barriers.full.index(stage)
            mbarrier.wait(ring.barriers.empty.index(stage), phase)
            mbarrier.expect(full, ELEMENTS * ring.a.dtype.primitive_bitwidth // 8)
            for i in gl.static_range(len(b)):
                column = tile.column + i * _first_panel(schedule.block_n)
                FETCH_B(b[i], tile.batch, column, k, full, ring.b[i].index(stage))
            for group in gl.static_range(ring.warpgroups):
                row = tile.row + group * (schedule.block_m // ring.warpgroups)
                FETCH_A(a, tile.batch, row, k, full, ring.a.index(stage * ring.warpgroups + group))
            stage, phase = _advance(stage, phase, ring.stages)
    admit_next_kernel(OVERLAP)


@gluon.jit
def _zeros(ring: Ring, ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tuple:
    """An accumulator for each panel."""
    WIDTH: gl.constexpr = _first_panel(COLUMNS)
    LAYOUT: gl.constexpr = _accumulator_layout(WIDTH, ring.a.dtype.primitive_bitwidth, ring.widest)
    acc = (gl.zeros([ROWS, WIDTH], ring.accumulator, LAYOUT),)
    return acc if WIDTH == COLUMNS else acc + _zeros(ring, ROWS, COLUMNS - WIDTH)


@gluon.jit
def _strips(acc: gl.tuple, WIDTH: gl.constexpr) -> gl.tuple:
    strips: gl.tuple = ()
    for i in gl.static_range(len(acc)):
        strips += split_columns(acc[i], WIDTH)
    return strips


@gluon.jit
def _await(pending: gl.tuple, LAG: gl.constexpr) -> gl.tuple:
    acc = hopper.warpgroup_mma_wait(LAG * len(pending), deps=pending)
    return (acc,) if len(pending) == 1 else acc


@gluon.jit
def _accumulate(
    acc: gl.tuple,
    ring: Ring,
    a: Tiled,
    b: gl.tuple,
    stage: gl.tensor,
    phase: gl.tensor,
    steps: gl.tensor,
    GROUP: gl.constexpr,
) -> gl.tuple:
    """Multiply the ring's next `steps` stages, and hand each back once it has been read."""
    pending = [hopper.warpgroup_mma_init(panel) for panel in acc]
    previous = 0  # not `stage`: Triton would miss that the loop changes it, and the ring would hang
    for step in range(steps):
        mbarrier.wait(ring.barriers.full.index(stage), phase)
        a_block = as_matrix(ring.a.index(stage * ring.warpgroups + GROUP), a.transposed)
        issued: gl.tuple = ()
        for i in gl.static_range(len(b)):
            b_block = as_matrix(ring.b[i].index(stage), not b[i].transposed)
            issued += (hopper.warpgroup_mma(a_block, b_block, pending[i], is_async=True),)
        pending = [hopper.warpgroup_mma_init(panel) for panel in _await(issued, ring.lag)]
        mbarrier.arrive(
            ring.barriers.empty.index(previous if ring.lag else stage), pred=step >= ring.lag
        )
        previous = stage
        stage, phase = _advance(stage, phase, ring.stages)
    acc = _await(pending, 0)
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
    zeros = _zeros(ring, ROWS, schedule.block_n)
    held = _strips(zeros, out.strip)[PROMPT:]
    tile = locate(schedule, gl.program_id(0))
    steps = count_steps(schedule)
    interval = steps // (HELD + 1)
    stage = 0
    phase = 0
    turn = -1  # counts this program's tiles

    await_previous_kernel(OVERLAP)
    for work in range(gl.program_id(0), count_work(schedule), gl.num_programs(0)):
        acc = zeros
        for i in gl.static_range(HELD):
            acc, stage, phase = _accumulate(acc, ring, a, b, stage, phase, interval, GROUP)
            if turn >= 0:
                write_strip(held[i], out, outbox, schedule, tile, turn, GROUP, PROMPT + i)
        tile = locate(schedule, work)
        turn += 1
        rest = steps - HELD * interval
        acc, stage, phase = _accumulate(acc, ring, a, b, stage, phase, rest, GROUP)
        strips = _strips(acc, out.strip)
        for i in gl.static_range(PROMPT):
            write_strip(strips[i], out, outbox, schedule, tile, turn, GROUP, i)
        held = strips[PROMPT:]
    for i in gl.static_range(HELD):
        write_strip(held[i], out, outbox, schedule, tile, turn, GROUP, PROMPT + i)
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
