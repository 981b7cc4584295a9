"""The portable loop: any strides and indices, every GPU and the interpreter."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import triton
import triton.language as tl

from tritongemm.device.decoding import decode
from tritongemm.device.dots import multiply, multiply_weighted
from tritongemm.device.epilogue import Epilogue, Scalars, finish_and_store, make_scalars
from tritongemm.device.indexing import Block, Indices, block_at, first_block
from tritongemm.device.loaders import load_plane, load_strided, load_untraced, load_widened
from tritongemm.device.planes import count_passes, doublings, first_pair, next_pair
from tritongemm.device.ptx import admit_next_kernel, await_previous_kernel
from tritongemm.device.scheduler import Schedule, Tile, for_each_tile
from tritongemm.device.views import View, with_plane
from tritongemm.kernels import dot, loop
from tritongemm.kernels.binding import bind_view, index_dtype, triton_dtype
from tritongemm.kernels.repack import repays_copy
from tritongemm.layout import Layout
from tritongemm.problem import Problem, Runner
from tritongemm.relaunch import Binder
from tritongemm.tuning.rules import Demands
from tritongemm.tuning.tile import TileConfig

_DEEPEST = 1024

# block_m, block_n, bytes of K, warps, stages
_NARROW_TILES = (
    (128, 256, 128, 8, 3),
    (128, 128, 128, 8, 3),
    (128, 64, 128, 4, 5),
    (64, 64, 256, 4, 4),
    (64, 64, 128, 4, 3),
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
def _one_pass(
    a: View, b: View, indices: Indices, tile: Tile, pair: tl.tuple, a_first: Block, b_first: Block,
    LOAD_A: tl.constexpr, LOAD_B: tl.constexpr, ACCUMULATOR: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    acc = tl.zeros((a_first.outer.numel, b_first.outer.numel), ACCUMULATOR)
    a_batch, b_batch = with_plane(tile.batch, pair[0]), with_plane(tile.batch, pair[1])
    for step in range(tile.steps):
        k = tile.k + step * a_first.depth.numel
        a_block = LOAD_A(a, a_batch, block_at(indices.a, a_first, k))
        b_block = LOAD_B(b, b_batch, block_at(indices.b, b_first, k))
        if a_block.dtype.is_floating() and b_block.dtype.is_int():
            b_block = decode(
                b_block, indices, tile.batch, block_at(None, b_first, k), a_block.dtype
            )
        if indices.k_weights is None:
            acc = multiply(a_block, b_block, acc, PRECISION)
        else:
            row = Block(tl.zeros((1, 1), tl.int32), a_first.depth, k, 1, tile.k_end)
            weights = load_strided(indices.k_weights, (), row)
            acc = multiply_weighted(a_block, weights, b_block, acc, PRECISION)
    return acc


@triton.jit
def _one_tile(
    a: View, b: View, out: View, indices: Indices, epilogue: Epilogue, scalars: Scalars,
    schedule: Schedule, tile: Tile, LOAD_A: tl.constexpr, LOAD_B: tl.constexpr,
    ACCUMULATOR: tl.constexpr, PRECISION: tl.constexpr, STRIP: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    rows = tile.row + tl.arange(0, schedule.block_m)[:, None]
    columns = tile.column + tl.arange(0, schedule.block_n)[None, :]
    depth = tl.arange(0, schedule.block_k)

    await_previous_kernel(OVERLAP)
    a_first = first_block(indices.a, rows, depth[None, :], tile.m, tile.k_end)
    b_first = first_block(indices.b, columns, depth[:, None], tile.n, tile.k_end)
    pair = first_pair(schedule)
    acc = tl.zeros((schedule.block_m, schedule.block_n), ACCUMULATOR)
    for _ in range(count_passes(schedule)):
        part = _one_pass(
            a, b, indices, tile, pair, a_first, b_first, LOAD_A, LOAD_B, ACCUMULATOR, PRECISION
        )
        following = next_pair(schedule, pair)
        # Each pass sums by itself, because `tl.dot` saturates where Horner's rule must wrap.
        acc = part if schedule.planes is None else (acc + part) << doublings(pair, following)
        pair = following
    admit_next_kernel(OVERLAP)
    finish_and_store(acc, out, epilogue, scalars, tile, STRIP)


@triton.jit(do_not_specialize=loop.SIZES)
def pointer_gemm(
    a: View, b: View, out: View,
    indices: Indices, epilogue: Epilogue, alpha: tl.float64, beta: tl.float64,
    batch: tl.tuple, span: tl.tensor, m: tl.tensor, n: tl.tensor, k: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, planes: tl.tuple,
    LOAD_A: tl.constexpr, LOAD_B: tl.constexpr, ACCUMULATOR: tl.constexpr, PRECISION: tl.constexpr,
    INDEX: tl.constexpr, STRIP: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    m, n, k = m.to(INDEX), n.to(INDEX), k.to(INDEX)
    for_each_tile(
        _one_tile,
        (a, b, out, indices, epilogue, make_scalars(alpha, beta)),
        Schedule(
            batch, span, m, n, k, planes, indices.row_ends, indices.k_ends, None,
            BLOCK_M, BLOCK_N, BLOCK_K,
        ),
        (LOAD_A, LOAD_B, ACCUMULATOR, PRECISION, STRIP, OVERLAP),
        OVERLAP,
    )  # fmt: skip


def _takes(problem: Problem, operand: Layout) -> bool:
    """It reads any layout, but these at full speed."""
    decoded = problem.decoding and not operand.dtype.is_floating_point
    if decoded or operand.dtype == torch.float64 or not repays_copy(problem, operand):
        return True
    if problem.has_short_taps:
        return True
    along_k, along_outer = operand.rows_vectorized, operand.transposed.rows_vectorized
    if operand.dtype.itemsize == 2:
        return along_k or along_outer
    return along_outer if dot.uses_fma(problem) else along_k


def _deepest(problem: Problem) -> int:
    """A step reads one run of packed words, so it must stay within a tap."""
    length = problem.tap_length if problem.sliding and problem.has_packed_operand else 0
    return math.gcd(length, _DEEPEST)


def _tiles(problem: Problem) -> Iterable[loop.TileRow]:
    bits = dot.operand_bits(problem)
    rows = _NARROW_TILES if bits <= 16 else _FMA_TILES if dot.uses_fma(problem) else _WIDE_TILES
    tiles = loop.in_elements(rows, bits)
    return dict.fromkeys((m, n, min(k, _deepest(problem)), w, s) for m, n, k, w, s in tiles)


def _demands(problem: Problem, tile: TileConfig) -> Demands:
    return dot.demands(problem, tile, widest=512, deepest=_deepest(problem), least_warps=1)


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
        load_untraced if dot.carries_bytes(problem) else load_a,
        load_b,
        triton_dtype(problem.accumulator),
        problem.precision,
        index_dtype(problem.m, problem.n, problem.k),
        loop.fixed_strip(problem) or min(tile.block_n, 128),
        **loop.grid(problem, tile, _demands(problem, tile)),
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
