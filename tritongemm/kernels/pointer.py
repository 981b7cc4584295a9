"""The portable loop: one tile per program, any strides, every GPU and the interpreter."""

from collections.abc import Iterable

import torch
import triton
import triton.language as tl

from tritongemm.device.epilogue import Epilogue, finish_and_store, make_scalars, split_columns
from tritongemm.device.loaders import load_strided
from tritongemm.device.ptx import admit_next_kernel, await_previous_kernel
from tritongemm.device.scheduler import Schedule, count_steps, locate
from tritongemm.device.views import View
from tritongemm.kernels import dot, loop
from tritongemm.kernels.binding import bind_view, triton_dtype
from tritongemm.kernels.repack import repays_copy
from tritongemm.problem import Layout, Problem, Runner
from tritongemm.tuning.rules import Demands
from tritongemm.tuning.tile import TileConfig

# block_m, block_n, bytes of K, warps, stages
_NARROW_TILES = (
    (128, 256, 128, 8, 3),
    (128, 128, 128, 8, 3),
    (128, 64, 128, 4, 5),
    (64, 64, 256, 4, 4),
    (64, 64, 64, 4, 4),
    (64, 32, 256, 4, 6),
    (64, 16, 256, 4, 4),
    (32, 128, 128, 4, 4),
    (32, 64, 256, 4, 4),
    (16, 128, 256, 4, 4),
    (16, 64, 512, 4, 5),
    (16, 64, 256, 4, 4),
    (16, 32, 512, 4, 4),
    (16, 16, 64, 1, 3),
)
_WIDE_TILES = (
    (128, 128, 128, 8, 3),
    (128, 64, 128, 4, 3),
    (64, 64, 128, 4, 3),
    (64, 16, 256, 4, 3),
    (32, 32, 256, 4, 3),
    (16, 64, 256, 4, 3),
    (16, 16, 128, 1, 3),
)
_FMA_TILES = (
    (128, 128, 64, 8, 3),
    (64, 128, 128, 4, 3),
    (64, 64, 64, 4, 3),
    (64, 16, 128, 4, 4),
    (32, 32, 128, 4, 4),
    (16, 64, 128, 4, 4),
    (16, 16, 64, 1, 3),
)


@triton.jit(do_not_specialize=loop.SIZES)
def pointer_gemm(
    a: View, b: View, out: View, epilogue: Epilogue, alpha: tl.float64, beta: tl.float64,
    batch: tl.tuple, span: tl.tensor, m: tl.tensor, n: tl.tensor, k: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    LOAD_A: tl.constexpr, LOAD_B: tl.constexpr, ACCUMULATOR: tl.constexpr, PRECISION: tl.constexpr,
    INDEX: tl.constexpr, STRIP: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    m, n, k = m.to(INDEX), n.to(INDEX), k.to(INDEX)
    schedule = Schedule(batch, span, m, n, k, BLOCK_M, BLOCK_N, BLOCK_K)
    tile = locate(schedule, tl.program_id(0))
    rows = tile.row + tl.arange(0, BLOCK_M)[:, None]
    columns = tile.column + tl.arange(0, BLOCK_N)[None, :]
    depth = tl.arange(0, BLOCK_K)

    await_previous_kernel(OVERLAP)
    acc = tl.zeros((BLOCK_M, BLOCK_N), ACCUMULATOR)
    for step in range(count_steps(schedule)):
        start = tile.k + step * BLOCK_K
        a_block = LOAD_A(a, tile.batch, rows, depth[None, :], start, m, k)
        b_block = LOAD_B(b, tile.batch, columns, depth[:, None], start, n, k)
        acc = tl.dot(a_block, b_block, acc, input_precision=PRECISION, out_dtype=ACCUMULATOR)
    admit_next_kernel(OVERLAP)

    scalars = make_scalars(alpha, beta)
    strips = split_columns(acc, STRIP)
    for i in tl.static_range(len(strips)):
        columns = tile.column + i * STRIP + tl.arange(0, STRIP)[None, :]
        finish_and_store(strips[i], out, epilogue, scalars, schedule, tile.batch, rows, columns)


def _takes(problem: Problem, operand: Layout) -> bool:
    """It reads any layout, but these at full speed."""
    if operand.dtype == torch.float64 or not repays_copy(problem, operand):
        return True
    along_k, along_outer = operand.rows_vectorized, operand.transposed.rows_vectorized
    if operand.dtype.itemsize == 2:
        return along_k or along_outer
    return along_outer if dot.uses_fma(problem) else along_k


def _tiles(problem: Problem) -> Iterable[loop.TileRow]:
    narrow = problem.a.dtype.itemsize <= 2
    return _NARROW_TILES if narrow else _FMA_TILES if dot.uses_fma(problem) else _WIDE_TILES


def _demands(problem: Problem, tile: TileConfig) -> Demands:
    return dot.demands(problem, tile, widest=512, deepest=1024, least_warps=1)


def _prepare(problem: Problem, tile: TileConfig) -> Runner:
    return loop.bind_loop(
        pointer_gemm,
        problem,
        tile,
        (bind_view(problem.a), bind_view(problem.b), bind_view(problem.out)),
        load_strided,
        load_strided,
        triton_dtype(problem.accumulator),
        problem.precision,
        tl.int64 if problem.needs_int64 else tl.int32,
        min(tile.block_n, 128),
        programs=problem.count_tiles(tile.block_m, tile.block_n),
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
    )


LOOP = loop.Loop(
    serves=lambda _: True,
    needs="nothing: any type, GPU and size",
    takes=_takes,
    tiles=_tiles,
    demands=_demands,
    prepare=_prepare,
)
