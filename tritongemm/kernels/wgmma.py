"""The warp-specialised Hopper loop, in Gluon: int8, float16, bfloat16 and TF32.

One warp keeps a ring of shared-memory stages filled by TMA. One or two warpgroups multiply,
each its own rows of the tile. They meet only at the ring's barriers, so while one is in its
epilogue the other has the tensor cores to itself.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from tritongemm.device.compat import tma_store
from tritongemm.device.epilogue import Epilogue, Output, Scalars, Target, finish, split_columns, store
from tritongemm.device.loaders import fetch_tiled
from tritongemm.device.ptx import admit_next_kernel, await_previous_kernel
from tritongemm.device.scheduler import Schedule, Tile, count_steps, count_work, locate
from tritongemm.device.views import Tiled, coordinates, indices
from tritongemm.kernels import loop
from tritongemm.kernels.binding import Binder, TensorMap, bind_view, tma_can_load, tma_can_store, triton_dtype
from tritongemm.problem import Layout, Problem, Runner
from tritongemm.tuning.tile import TileConfig


_BOOKKEEPING_BYTES = 2048  # barriers, and the arguments of the other warps


class Ring(NamedTuple):
    a: gl.shared_memory_descriptor  # a block for each warpgroup and stage
    b: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor
    stages: gl.constexpr
    warpgroups: gl.constexpr
    accumulator: gl.constexpr


@gluon.jit
def _advance(stage: gl.tensor, phase: gl.tensor, STAGES: gl.constexpr) -> gl.tuple:
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def _fill_ring(ring: Ring, a: Tiled, b: Tiled, schedule: Schedule, FETCH_A: gl.constexpr, FETCH_B: gl.constexpr, OVERLAP: gl.constexpr) -> None:
    BYTES: gl.constexpr = ring.warpgroups * a.descriptor.block_type.nbytes + b.descriptor.block_type.nbytes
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
def _matrix(block: gl.shared_memory_descriptor, TRANSPOSE: gl.constexpr) -> gl.shared_memory_descriptor:
    matrix = block.reshape([block.shape[1], block.shape[2]])
    if TRANSPOSE:
        matrix = matrix.permute((1, 0))
    return matrix


@gluon.jit
def _write_tile(acc: gl.tensor, out: Output, buffers: gl.shared_memory_descriptor, schedule: Schedule, tile: Tile, row: gl.tensor) -> None:
    strips = split_columns(acc, out.strip)
    for i in gl.static_range(len(strips)):
        left = tile.column + i * out.strip
        rows, columns = indices(row, left, strips[i])
        values = finish(strips[i], out.epilogue, out.scalars, schedule, tile.batch, rows, columns)
        buffer = buffers.index(i % buffers.shape[0])
        if out.matrices is None:
            # Lanes side by side along a row fill whole sectors, however the row is aligned.
            _matrix(buffer, False).store(values)
            values = _matrix(buffer, False).load(gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0]))
            rows, columns = indices(row, left, values)
            store(values, out.target, schedule, tile.batch, rows, columns)
        else:
            tma.store_wait(buffers.shape[0] - 1)
            _matrix(buffer, False).store(values)
            hopper.fence_async_shared()
            corner = coordinates(Tiled(out.target, out.matrices, False), tile.batch, row, left)
            tma_store(out.target, corner, buffer)


@gluon.jit
def _multiply(ring: Ring, a: Tiled, b: Tiled, out: Output, buffers: gl.shared_memory_descriptor, schedule: Schedule, GROUP: gl.constexpr, OVERLAP: gl.constexpr) -> None:
    ROWS: gl.constexpr = schedule.block_m // ring.warpgroups
    WIDEST: gl.constexpr = 128 if ring.a.dtype.is_int() else 256
    INSTRUCTION: gl.constexpr = [16, min(schedule.block_n, WIDEST), 256 // ring.a.dtype.primitive_bitwidth]
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], INSTRUCTION)
    stage = 0
    phase = 0
    steps = count_steps(schedule)
    await_previous_kernel(OVERLAP)
    for work in range(gl.program_id(0), count_work(schedule), gl.num_programs(0)):
        tile = locate(schedule, work)
        acc = hopper.warpgroup_mma_init(gl.zeros([ROWS, schedule.block_n], ring.accumulator, LAYOUT))
        previous = 0  # not `stage`: Triton would miss that the loop changes it
        for step in range(steps):
            mbarrier.wait(ring.full.index(stage), phase)
            a_block = _matrix(ring.a.index(stage * ring.warpgroups + GROUP), a.transposed)
            b_block = _matrix(ring.b.index(stage), not b.transposed)
            acc = hopper.warpgroup_mma(a_block, b_block, acc, is_async=True)
            # This step stays in flight; the one before is done with its stage.
            acc = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, deps=(acc,)))
            mbarrier.arrive(ring.empty.index(previous), pred=step > 0)
            previous = stage
            stage, phase = _advance(stage, phase, ring.stages)
        values = hopper.warpgroup_mma_wait(0, deps=(acc,))
        mbarrier.arrive(ring.empty.index(previous))
        _write_tile(values, out, buffers, schedule, tile, tile.row + GROUP * ROWS)
    tma.store_wait(0)


@gluon.jit
def _allocate(COUNT: gl.constexpr, descriptor: tma.tensor_descriptor) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(descriptor.dtype, [COUNT] + descriptor.block_type.shape, descriptor.layout)


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@gluon.jit
def _assign_warps(ring: Ring, a: Tiled, b: Tiled, out: Output, schedule: Schedule, FETCH_A: gl.constexpr, FETCH_B: gl.constexpr, STRIP_LAYOUT: gl.constexpr, BUFFERS: gl.constexpr, OVERLAP: gl.constexpr) -> None:
    SHAPE: gl.constexpr = [BUFFERS, 1, schedule.block_m // ring.warpgroups, out.strip]
    upper = gl.allocate_shared_memory(out.epilogue.out_dtype, SHAPE, STRIP_LAYOUT)
    if ring.warpgroups == 1:
        gl.warp_specialize(
            [
                (_multiply, (ring, a, b, out, upper, schedule, 0, OVERLAP)),
                (_fill_ring, (ring, a, b, schedule, FETCH_A, FETCH_B, OVERLAP)),
            ],
            [1],
            [40],
        )
    else:
        lower = gl.allocate_shared_memory(out.epilogue.out_dtype, SHAPE, STRIP_LAYOUT)
        gl.warp_specialize(
            [
                (_multiply, (ring, a, b, out, upper, schedule, 0, OVERLAP)),
                (_multiply, (ring, a, b, out, lower, schedule, 1, OVERLAP)),
                (_fill_ring, (ring, a, b, schedule, FETCH_A, FETCH_B, OVERLAP)),
            ],
            [4, 1],
            [232, 40],
        )


@gluon.jit(do_not_specialize=loop.SIZES)
def wgmma_gemm(
    a: tma.tensor_descriptor, b: tma.tensor_descriptor, out: Target,
    epilogue: Epilogue, alpha: gl.float64, beta: gl.float64,
    batch: gl.tuple, splits: gl.tensor, m: gl.tensor, n: gl.tensor, k: gl.tensor,
    BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr, BLOCK_K: gl.constexpr,
    a_matrices: gl.tuple, A_TRANSPOSED: gl.constexpr, FETCH_A: gl.constexpr,
    b_matrices: gl.tuple, B_TRANSPOSED: gl.constexpr, FETCH_B: gl.constexpr,
    out_matrices: gl.tuple, STRIP: gl.constexpr, STRIP_LAYOUT: gl.constexpr, BUFFERS: gl.constexpr,
    ACCUMULATOR: gl.constexpr, STAGES: gl.constexpr, WARPGROUPS: gl.constexpr, OVERLAP: gl.constexpr,
) -> None:  # fmt: skip
    _assign_warps(
        Ring(
            a=_allocate(STAGES * WARPGROUPS, a),
            b=_allocate(STAGES, b),
            full=_barriers(STAGES, 1),
            empty=_barriers(STAGES, WARPGROUPS),
            stages=STAGES,
            warpgroups=WARPGROUPS,
            accumulator=ACCUMULATOR,
        ),
        Tiled(a, a_matrices, A_TRANSPOSED),
        Tiled(b, b_matrices, B_TRANSPOSED),
        Output(out, out_matrices, epilogue, Scalars(alpha, beta), STRIP),
        Schedule(batch, splits, m, n, k, BLOCK_M, BLOCK_N, BLOCK_K),
        FETCH_A,
        FETCH_B,
        STRIP_LAYOUT,
        BUFFERS,
        OVERLAP,
    )


def _serves(problem: Problem) -> bool:
    typed = problem.a.dtype.itemsize <= 2 or problem.precision == "tf32"
    return problem.gpu.wgmma and typed and problem.k > 0 and not problem.needs_int64


def _takes(problem: Problem, operand: Layout) -> bool:
    # wgmma transposes 16-bit types only.
    return tma_can_load(operand) and (operand.rows_aligned or operand.dtype.itemsize == 2)


def _tiles(problem: Problem) -> Iterable[TileConfig]:
    return []


def _strip(problem: Problem, tile: TileConfig) -> int:
    """Columns per store: 8 KiB for a warpgroup."""
    rows = tile.block_m * 4 // tile.num_warps
    return min(tile.block_n, max(16, 2**13 // (rows * problem.out.dtype.itemsize)))


def _shared_bytes(problem: Problem, tile: TileConfig, buffers: int) -> int:
    strips = buffers * tile.block_m * _strip(problem, tile) * problem.out.dtype.itemsize
    return tile.num_stages * loop.stage_bytes(problem, tile) + strips + _BOOKKEEPING_BYTES


def _broken_rules(problem: Problem, tile: TileConfig) -> Iterable[str]:
    if tile.num_warps not in (4, 8):
        yield f"num_warps is {tile.num_warps} and must be 4 or 8: one or two warpgroups"
        return
    yield from loop.within("block_m", tile.block_m, 16 * tile.num_warps, 256)
    yield from loop.within("block_n", tile.block_n, 16, 256)
    yield from loop.within("block_k", tile.block_k, 32 // problem.a.dtype.itemsize, 256)
    yield from loop.within("num_stages", tile.num_stages, 2, 32)
    yield from loop.fits_registers(problem, tile)
    yield from loop.fits_shared_memory(problem, _shared_bytes(problem, tile, buffers=1))


def _shared_layout(dtype: torch.dtype, width: int) -> gl.NVMMASharedLayout:
    row_bytes = width * dtype.itemsize
    swizzle = min(128, row_bytes) if row_bytes >= 32 else 0
    return gl.NVMMASharedLayout(swizzle, 8 * dtype.itemsize, rank=3)


def _bind(tensor_map: TensorMap, dtype: torch.dtype) -> Binder:
    return tensor_map.bind(TensorDescriptor, _shared_layout(dtype, tensor_map.block[-1]))


def _prepare(problem: Problem, tile: TileConfig) -> Runner:
    warpgroups = tile.num_warps // 4
    rows = tile.block_m // warpgroups
    out_dtype = problem.out.dtype
    strip = _strip(problem, tile)
    # What the stages leave holds finished strips, which drain during the next tile.
    buffers = tile.block_n // strip
    while _shared_bytes(problem, tile, buffers) > problem.gpu.shared_bytes:
        buffers //= 2

    a = TensorMap.of(problem.a, problem.batch, rows, tile.block_k)
    b = TensorMap.of(problem.b, problem.batch, tile.block_n, tile.block_k)
    bind_out, out_matrices = bind_view(problem.out), None
    if tma_can_store(problem.out) and out_dtype != torch.float64:  # Gluon has no such descriptor
        out = TensorMap.of(problem.out, problem.batch, rows, strip)
        bind_out, out_matrices = _bind(out, out_dtype), out.matrix_strides
    return loop.bind_loop(
        wgmma_gemm,
        problem,
        tile,
        (_bind(a, problem.a.dtype), _bind(b, problem.b.dtype), bind_out),
        *(a.matrix_strides, a.transposed, fetch_tiled),
        *(b.matrix_strides, b.transposed, fetch_tiled),
        *(out_matrices, strip, _shared_layout(out_dtype, strip), buffers),
        *(triton_dtype(problem.accumulator), tile.num_stages, warpgroups),
        programs=min(loop.count_tiles(problem, tile), problem.gpu.sm_count),
        num_warps=4,
    )


LOOP = loop.Loop(_serves, "int8, float16, bfloat16 or TF32 on sm_90", _takes, _tiles, _broken_rules, _prepare)
