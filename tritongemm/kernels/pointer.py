"""The portable loop: one tile per program, any strides, every GPU and the interpreter."""

from collections.abc import Iterable
from typing import Any

import torch
import triton
import triton.language as tl

from tritongemm.device.epilogue import (
    PACKED_STRIP,
    Epilogue,
    finish_and_store,
    make_scalars,
    split_columns,
)
from tritongemm.device.loaders import load_plane, load_strided, load_widened
from tritongemm.device.planes import count_passes, doublings, first_pair, next_pair
from tritongemm.device.ptx import admit_next_kernel, await_previous_kernel
from tritongemm.device.scheduler import Schedule, Tile, count_steps, locate
from tritongemm.device.views import View, with_plane
from tritongemm.kernels import dot, loop
from tritongemm.kernels.binding import bind_view, triton_dtype
from tritongemm.kernels.repack import repays_copy
from tritongemm.problem import Layout, Problem, Runner
from tritongemm.relaunch import Binder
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


@triton.jit
def _dot_bytes(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`tl.dot` has no uint8, so this takes 128 from each and adds back what that comes to."""
    lost = tl.zeros((a.shape[0], b.shape[1]), tl.int32)
    if a.dtype == tl.uint8:
        lost += 128 * tl.sum(b.to(tl.int32), 0, keep_dims=True)
        a = (a ^ 0x80).to(tl.int8)
    if b.dtype == tl.uint8:
        lost += 128 * tl.sum(a.to(tl.int32), 1, keep_dims=True)
        b = (b ^ 0x80).to(tl.int8)
    return tl.dot(a, b, lost, out_dtype=tl.int32)


@triton.jit
def _one_pass(
    a: View, b: View, schedule: Schedule, tile: Tile, pair: tl.tuple,
    rows: tl.tensor, columns: tl.tensor, depth: tl.tensor,
    LOAD_A: tl.constexpr, LOAD_B: tl.constexpr, ACCUMULATOR: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    acc = tl.zeros((rows.shape[0], columns.shape[1]), ACCUMULATOR)
    a_batch, b_batch = with_plane(tile.batch, pair[0]), with_plane(tile.batch, pair[1])
    for step in range(count_steps(schedule)):
        start = tile.k + step * depth.shape[0]
        a_block = LOAD_A(a, a_batch, rows, depth[None, :], start, schedule.m, schedule.k)
        b_block = LOAD_B(b, b_batch, columns, depth[:, None], start, schedule.n, schedule.k)
        if a_block.dtype == tl.uint8 or b_block.dtype == tl.uint8:
            acc += _dot_bytes(a_block, b_block)
        else:
            acc = tl.dot(a_block, b_block, acc, input_precision=PRECISION, out_dtype=ACCUMULATOR)
    return acc


@triton.jit(do_not_specialize=loop.SIZES)
def pointer_gemm(
    a: View, b: View, out: View, epilogue: Epilogue, alpha: tl.float64, beta: tl.float64,
    batch: tl.tuple, span: tl.tensor, m: tl.tensor, n: tl.tensor, k: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, planes: tl.tuple,
    LOAD_A: tl.constexpr, LOAD_B: tl.constexpr, ACCUMULATOR: tl.constexpr, PRECISION: tl.constexpr,
    INDEX: tl.constexpr, STRIP: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    m, n, k = m.to(INDEX), n.to(INDEX), k.to(INDEX)
    schedule = Schedule(batch, span, m, n, k, planes, BLOCK_M, BLOCK_N, BLOCK_K)
    tile = locate(schedule, tl.program_id(0))
    rows = tile.row + tl.arange(0, BLOCK_M)[:, None]
    columns = tile.column + tl.arange(0, BLOCK_N)[None, :]
    depth = tl.arange(0, BLOCK_K)

    await_previous_kernel(OVERLAP)
    pair = first_pair(schedule)
    acc = tl.zeros((BLOCK_M, BLOCK_N), ACCUMULATOR)
    for _ in range(count_passes(schedule)):
        part = _one_pass(
            a, b, schedule, tile, pair, rows, columns, depth, LOAD_A, LOAD_B, ACCUMULATOR, PRECISION
        )
        following = next_pair(schedule, pair)
        # Each pass sums by itself, because `tl.dot` saturates where Horner's rule must wrap.
        acc = part if planes is None else (acc + part) << doublings(pair, following)
        pair = following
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
    bits = dot.operand_bits(problem)
    rows = _NARROW_TILES if bits <= 16 else _FMA_TILES if dot.uses_fma(problem) else _WIDE_TILES
    return loop.in_elements(rows, bits)


def _demands(problem: Problem, tile: TileConfig) -> Demands:
    return dot.demands(problem, tile, widest=512, deepest=1024, least_warps=1)


def _operand(problem: Problem, layout: Layout) -> tuple[Binder, Any]:
    """Its binder and its loader."""
    if problem.path == "planes":
        return bind_view(layout.stored), load_plane
    return bind_view(layout), load_widened if layout.packing else load_strided


def _prepare(problem: Problem, tile: TileConfig) -> Runner:
    (bind_a, load_a), (bind_b, load_b) = (_operand(problem, x) for x in (problem.a, problem.b))
    return loop.bind_loop(
        pointer_gemm,
        problem,
        tile,
        (bind_a, bind_b, bind_view(problem.out)),
        load_a,
        load_b,
        triton_dtype(problem.accumulator),
        problem.precision,
        tl.int64 if problem.needs_int64 else tl.int32,
        PACKED_STRIP.value if problem.out.packing else min(tile.block_n, 128),
        programs=problem.count_tiles(tile.block_m, tile.block_n),
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
    )


LOOP = loop.Loop(
    serves=lambda problem: problem.path != "int4",
    needs="any path but int4, which it widens instead",
    takes=_takes,
    tiles=_tiles,
    demands=_demands,
    prepare=_prepare,
    widens=("planes", "nibbles"),
)
