"""The warps of the Hopper loop, and the ring of shared-memory stages between them.

One warp keeps the ring filled by TMA. One or two warpgroups multiply, each its own rows of the
tile. They meet only at the ring's barriers, so while one is in its epilogue the other has the
tensor cores to itself.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tritongemm.device.compat import tma_store
from tritongemm.device.epilogue import Output, finish, split_columns, store
from tritongemm.device.ptx import admit_next_kernel, await_previous_kernel
from tritongemm.device.scheduler import Schedule, Tile, count_steps, count_work, locate
from tritongemm.device.views import Tiled, coordinates, indices


class Ring(NamedTuple):
    a: gl.shared_memory_descriptor  # a block for each warpgroup and stage
    b: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor
    stages: gl.constexpr
    warpgroups: gl.constexpr
    lag: gl.constexpr  # steps that a warpgroup leaves in flight
    accumulator: gl.constexpr


@gluon.constexpr_function
def _accumulator_layout(block_n: int, operand_bits: int) -> gl.NVMMADistributedLayout:
    widest = 128 if operand_bits == 8 else 256  # Triton's limit; wider int8 is no faster
    return gl.NVMMADistributedLayout(
        [3, 0], [4, 1], [16, min(block_n, widest), 256 // operand_bits]
    )


@gluon.jit
def _advance(stage: gl.tensor, phase: gl.tensor, STAGES: gl.constexpr) -> gl.tuple:
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def _fill_ring(
    ring: Ring,
    a: Tiled,
    b: Tiled,
    schedule: Schedule,
    FETCH_A: gl.constexpr,
    FETCH_B: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    BYTES: gl.constexpr = (
        ring.warpgroups * a.descriptor.block_type.nbytes + b.descriptor.block_type.nbytes
    )
    stage = 0
    phase = 1  # a new barrier counts as having completed phase 1, so the ring starts empty
    steps = count_steps(schedule)
    for work in range(gl.program_id(0), count_work(schedule), gl.num_programs(0)):
        tile = locate(schedule, work)
        await_previous_kernel(OVERLAP)
        for step in range(steps):
            k = tile.k + step * schedule.block_k
            full = ring.full.index(stage)
            mbarrier.wait(ring.empty.index(stage), phase)
            mbarrier.expect(full, BYTES)
            FETCH_B(b, tile.batch, tile.column, k, full, ring.b.index(stage))
            for group in gl.static_range(ring.warpgroups):
                row = tile.row + group * (schedule.block_m // ring.warpgroups)
                FETCH_A(a, tile.batch, row, k, full, ring.a.index(stage * ring.warpgroups + group))
            stage, phase = _advance(stage, phase, ring.stages)
    admit_next_kernel(OVERLAP)


@gluon.jit
def _matrix(
    block: gl.shared_memory_descriptor, TRANSPOSE: gl.constexpr
) -> gl.shared_memory_descriptor:
    matrix = block.reshape([block.shape[1], block.shape[2]])
    if TRANSPOSE:
        matrix = matrix.permute((1, 0))
    return matrix


@gluon.jit
def _accumulate(
    acc: gl.tensor,
    ring: Ring,
    a: Tiled,
    b: Tiled,
    stage: gl.tensor,
    phase: gl.tensor,
    steps: gl.tensor,
    GROUP: gl.constexpr,
) -> gl.tuple:
    """Multiply the ring's next `steps` stages, and hand each back once it has been read."""
    pending = hopper.warpgroup_mma_init(acc)
    previous = 0  # not `stage`: Triton would miss that the loop changes it, and the ring would hang
    for step in range(steps):
        mbarrier.wait(ring.full.index(stage), phase)
        a_block = _matrix(ring.a.index(stage * ring.warpgroups + GROUP), a.transposed)
        b_block = _matrix(ring.b.index(stage), not b.transposed)
        pending = hopper.warpgroup_mma(a_block, b_block, pending, is_async=True)
        pending = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(ring.lag, deps=(pending,)))
        mbarrier.arrive(ring.empty.index(previous if ring.lag else stage), pred=step >= ring.lag)
        previous = stage
        stage, phase = _advance(stage, phase, ring.stages)
    acc = hopper.warpgroup_mma_wait(0, deps=(pending,))
    if ring.lag:
        mbarrier.arrive(ring.empty.index(previous), pred=steps > 0)
    return acc, stage, phase


@gluon.jit
def _write_strip(
    strip: gl.tensor,
    out: Output,
    buffers: gl.shared_memory_descriptor,
    schedule: Schedule,
    tile: Tile,
    TOP: gl.constexpr,
    INDEX: gl.constexpr,
) -> None:
    row, column = tile.row + TOP, tile.column + INDEX * out.strip
    rows, columns = indices(row, column, strip)
    values = finish(strip, out.epilogue, out.scalars, schedule, tile.batch, rows, columns)
    buffer = buffers.index(INDEX % buffers.shape[0])
    if out.matrices is None:
        # Lanes side by side along a row fill whole sectors, however the row is aligned.
        _matrix(buffer, False).store(values)
        values = _matrix(buffer, False).load(gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0]))
        rows, columns = indices(row, column, values)
        store(values, out.target, schedule, tile.batch, rows, columns)
    else:
        tma.store_wait(buffers.shape[0] - 1)
        _matrix(buffer, False).store(values)
        hopper.fence_async_shared()
        corner = coordinates(Tiled(out.target, out.matrices, False), tile.batch, row, column)
        tma_store(out.target, corner, buffer)


@gluon.jit
def _multiply(
    ring: Ring,
    a: Tiled,
    b: Tiled,
    out: Output,
    buffers: gl.shared_memory_descriptor,
    schedule: Schedule,
    GROUP: gl.constexpr,
    HELD: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    """A tile's last HELD strips wait in registers, and go out one by one during the next tile."""
    ROWS: gl.constexpr = schedule.block_m // ring.warpgroups
    LAYOUT: gl.constexpr = _accumulator_layout(schedule.block_n, ring.a.dtype.primitive_bitwidth)
    PROMPT: gl.constexpr = schedule.block_n // out.strip - HELD
    zeros = gl.zeros([ROWS, schedule.block_n], ring.accumulator, LAYOUT)
    held = split_columns(zeros, out.strip)[PROMPT:]
    tile = locate(schedule, gl.program_id(0))
    steps = count_steps(schedule)
    interval = steps // (HELD + 1)
    stage = 0
    phase = 0

    await_previous_kernel(OVERLAP)
    for work in range(gl.program_id(0), count_work(schedule), gl.num_programs(0)):
        acc = zeros
        for i in gl.static_range(HELD):
            acc, stage, phase = _accumulate(acc, ring, a, b, stage, phase, interval, GROUP)
            if work != gl.program_id(0):
                _write_strip(held[i], out, buffers, schedule, tile, GROUP * ROWS, PROMPT + i)
        tile = locate(schedule, work)
        rest = steps - HELD * interval
        acc, stage, phase = _accumulate(acc, ring, a, b, stage, phase, rest, GROUP)
        strips = split_columns(acc, out.strip)
        for i in gl.static_range(PROMPT):
            _write_strip(strips[i], out, buffers, schedule, tile, GROUP * ROWS, i)
        held = strips[PROMPT:]
    for i in gl.static_range(HELD):
        _write_strip(held[i], out, buffers, schedule, tile, GROUP * ROWS, PROMPT + i)
    tma.store_wait(0)


@gluon.jit
def run_warps(
    ring: Ring,
    a: Tiled,
    b: Tiled,
    out: Output,
    schedule: Schedule,
    FETCH_A: gl.constexpr,
    FETCH_B: gl.constexpr,
    STRIP_LAYOUT: gl.constexpr,
    BUFFERS: gl.constexpr,
    HELD: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    SHAPE: gl.constexpr = [BUFFERS, 1, schedule.block_m // ring.warpgroups, out.strip]
    upper = gl.allocate_shared_memory(out.epilogue.out_dtype, SHAPE, STRIP_LAYOUT)
    if ring.warpgroups == 1:
        gl.warp_specialize(
            [
                (_multiply, (ring, a, b, out, upper, schedule, 0, HELD, OVERLAP)),
                (_fill_ring, (ring, a, b, schedule, FETCH_A, FETCH_B, OVERLAP)),
            ],
            [1],
            [40],
        )
    else:
        lower = gl.allocate_shared_memory(out.epilogue.out_dtype, SHAPE, STRIP_LAYOUT)
        gl.warp_specialize(
            [
                (_multiply, (ring, a, b, out, upper, schedule, 0, HELD, OVERLAP)),
                (_multiply, (ring, a, b, out, lower, schedule, 1, HELD, OVERLAP)),
                (_fill_ring, (ring, a, b, schedule, FETCH_A, FETCH_B, OVERLAP)),
            ],
            [4, 1],
            [232, 40],
        )
