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
from tritongemm.kernels import loop
from tritongemm.kernels.binding import bind_view, triton_dtype
from tritongemm.problem import Layout, Problem, Runner
from tritongemm.tuning.tile import TileConfig


@triton.jit(do_not_specialize=loop.SIZES)
def pointer_gemm(
    a: View, b: View, out: View, epilogue: Epilogue, alpha: tl.float64, beta: tl.float64,
    batch: tl.tuple, splits: tl.tensor, m: tl.tensor, n: tl.tensor, k: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    LOAD_A: tl.constexpr, LOAD_B: tl.constexpr, ACCUMULATOR: tl.constexpr, PRECISION: tl.constexpr,
    INDEX: tl.constexpr, STRIP: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    m, n, k = m.to(INDEX), n.to(INDEX), k.to(INDEX)
    schedule = Schedule(batch, splits, m, n, k, BLOCK_M, BLOCK_N, BLOCK_K)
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
    return True


def _tiles(problem: Problem) -> Iterable[TileConfig]:
    return []


def _broken_rules(problem: Problem, tile: TileConfig) -> Iterable[str]:
    yield from loop.within("block_m", tile.block_m, 16, 512)
    yield from loop.within("block_n", tile.block_n, 16, 512)
    yield from loop.within("block_k", tile.block_k, 32 if problem.a.dtype == torch.int8 else 16, 1024)
    yield from loop.within("num_warps", tile.num_warps, 1, 16)
    yield from loop.fits_registers(problem, tile)
    yield from loop.fits_shared_memory(problem, loop.pipeline_bytes(problem, tile))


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
        programs=loop.count_tiles(problem, tile),
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
    )


LOOP = loop.Loop(lambda _: True, "nothing", _takes, _tiles, _broken_rules, _prepare)
