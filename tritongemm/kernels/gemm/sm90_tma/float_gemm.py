"""The persistent loop in plain Triton, fed by TMA: aligned floats on sm_90 and later."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tritongemm.autotune.rules import ResourceNeeds
from tritongemm.core.hardware import MMA_SYNC
from tritongemm.core.problem import Problem, Runner
from tritongemm.core.rounding import floor_power_of_2
from tritongemm.core.tile_config import TileConfig
from tritongemm.device.epilogue.apply import (
    Epilogue,
    Output,
    DescriptorOrView,
    finish,
    make_scalars,
    split_columns,
    store,
)
from tritongemm.device.indexing import Indices
from tritongemm.device.loaders import load_tiled
from tritongemm.device.ptx.scalar import pdl_launch_dependents, pdl_wait
from tritongemm.device.scheduler import Schedule, Tile, count_k_tiles, count_work, locate, part_at
from tritongemm.device.views import TmaView, coordinates
from tritongemm.kernels.common.binding import TensorMap, bind_view, tma_can_store
from tritongemm.kernels.gemm import tiling, tl_dot

# block_m, block_n, bytes of K, warps, stages
_TILES = (
    (128, 256, 128, 8, 4),
    (256, 128, 128, 8, 4),
    (128, 128, 128, 8, 4),
    (128, 64, 128, 4, 4),
    (64, 64, 128, 4, 6),
)


@triton.jit
def _write_tile(acc: tl.tensor, out: Output, tile: Tile) -> None:
    strips = split_columns(acc, out.strip)
    for i in tl.static_range(len(strips)):
        strip = part_at(tile, 0, i * out.strip)
        values = finish(strips[i], out.epilogue, out.scalars, strip)
        if out.matrices is None:
            store(values, out.target, out.epilogue, strip)
        else:
            corner = coordinates(
                TmaView(out.target, out.matrices, False), tile.batch, strip.row, strip.column
            )
            tl.store_tensor_descriptor(
                out.target, corner, values.reshape(1, acc.shape[0], out.strip)
            )


@triton.jit
def _multiply(
    a: TmaView,
    b: TmaView,
    out: Output,
    schedule: Schedule,
    LOAD_A: tl.constexpr,
    LOAD_B: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    steps = count_k_tiles(schedule)
    programs = tl.num_programs(0)
    # The stores count for themselves: sharing `work` would tie them to the next tile's loads.
    finished = tl.program_id(0) - programs
    for work in tl.range(tl.program_id(0), count_work(schedule), programs, flatten=True):
        tile = locate(schedule, work)
        acc = tl.zeros((schedule.block_m, schedule.block_n), tl.float32)
        for step in range(steps):
            k = tile.k + step * schedule.block_k
            a_block = LOAD_A(a, tile.batch, tile.row, k)
            b_block = LOAD_B(b, tile.batch, tile.column, k)
            acc = tl.dot(a_block, b_block.T, acc, input_precision=PRECISION, out_dtype=tl.float32)
        finished += programs
        _write_tile(acc, out, locate(schedule, finished))


@triton.jit(do_not_specialize=tiling.SIZES)
def tma_gemm(
    a: tl.tensor_descriptor, b: tl.tensor_descriptor, out: DescriptorOrView,
    indices: Indices, epilogue: Epilogue, alpha: tl.float64, beta: tl.float64,
    batch: tl.tuple, span: tl.tensor, m: tl.tensor, n: tl.tensor, k: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, planes: tl.tuple,
    a_matrices: tl.tuple, A_TRANSPOSED: tl.constexpr, LOAD_A: tl.constexpr,
    b_matrices: tl.tuple, B_TRANSPOSED: tl.constexpr, LOAD_B: tl.constexpr,
    out_matrices: tl.tuple, STRIP: tl.constexpr, PRECISION: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    _multiply(
        TmaView(a, a_matrices, A_TRANSPOSED),
        TmaView(b, b_matrices, B_TRANSPOSED),
        Output(out, out_matrices, epilogue, make_scalars(alpha, beta), STRIP),
        Schedule(batch, span, m, n, k, planes, None, None, None, BLOCK_M, BLOCK_N, BLOCK_K),
        LOAD_A,
        LOAD_B,
        PRECISION,
    )
    pdl_launch_dependents(PDL)


def _serves(problem: Problem) -> bool:
    typed = problem.a.dtype in (torch.float16, torch.bfloat16) or problem.precision != "ieee"
    sized = problem.k > 0 and not problem.needs_int64
    return problem.gpu.tma and typed and sized and not problem.is_gather_scatter and not problem.decoding


def _demands(problem: Problem, tile: TileConfig) -> ResourceNeeds:
    demands = tl_dot.demands(problem, tile, widest=256, deepest=256, least_warps=4)
    scratch = tile.block_m * _strip(problem, tile) * _bytes_in_flight(problem)
    if tile.block_m < MMA_SYNC.m * tile.num_warps:  # warps lie side by side, and must swap strips
        scratch += tl_dot.whole_accumulator_bytes(problem, tile)
    shared_bytes = demands.shared_bytes + scratch + tl_dot.BARRIER_BYTES
    stages = (2, demands.num_stages[1])
    return demands._replace(shared_bytes=shared_bytes, num_stages=stages, residents=1)


def _bytes_in_flight(problem: Problem) -> int:
    """Each element passes through shared memory to be stored, and so does c, to change layout."""
    c = problem.epilogue.c
    return problem.out.dtype.itemsize + (max(4, c.dtype.itemsize) if c else 0)


def _strip(problem: Problem, tile: TileConfig) -> int:
    """Columns per store. Narrow strips leave shared memory for one more stage, with c or not."""
    row_bytes = min(tile.block_n * problem.out.dtype.itemsize, 2**15 // tile.block_m)
    return floor_power_of_2(max(8, row_bytes // _bytes_in_flight(problem)))


def _prepare(problem: Problem, tile: TileConfig) -> Runner:
    strip = _strip(problem, tile)
    a = TensorMap.of(problem.a, problem.batch, tile.block_m, tile.block_k)
    b = TensorMap.of(problem.b, problem.batch, tile.block_n, tile.block_k)
    bind_out, out_matrices = bind_view(problem.out), None
    if tma_can_store(problem.out):
        out = TensorMap.of(problem.out, problem.batch, tile.block_m, strip)
        bind_out, out_matrices = out.bind(TensorDescriptor), out.matrix_strides
    return tiling.bind_loop(
        tma_gemm,
        problem,
        tile,
        (a.bind(TensorDescriptor), b.bind(TensorDescriptor), bind_out),
        *(a.matrix_strides, a.transposed, load_tiled),
        *(b.matrix_strides, b.transposed, load_tiled),
        *(out_matrices, strip, problem.precision),
        programs=tiling.persistent_programs(problem, tile),
        tf32=problem.precision == "tf32",
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
    )


LOOP = tiling.Loop(
    serves=_serves,
    needs="float16, bfloat16, TF32 or TF32x3 on sm_90 or later, sizes from 1 to 2^30, no indices",
    takes=tiling.tma_takes,
    tiles=lambda problem: tiling.in_elements(_TILES, problem.a.bits),
    demands=_demands,
    prepare=_prepare,
)
