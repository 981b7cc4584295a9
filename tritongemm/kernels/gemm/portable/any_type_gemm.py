"""The portable loop: any strides and indices, every GPU and the interpreter."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import triton
import triton.language as tl

from tritongemm.autotune.rules import ResourceNeeds
from tritongemm.core.layout import Layout
from tritongemm.core.problem import Problem, Runner
from tritongemm.core.tile_config import TileConfig
from tritongemm.device.dot import multiply, multiply_weighted
from tritongemm.device.epilogue.apply import Epilogue, Scalars, finish_and_store, make_scalars
from tritongemm.device.indexing import Block, Indices, block_at, first_block
from tritongemm.device.loaders import load_plane, load_strided, load_without_prefetch, load_widened
from tritongemm.device.ptx.scalar import pdl_launch_dependents, pdl_wait
from tritongemm.device.scheduler import Schedule, Tile, for_each_tile
from tritongemm.device.subbyte.bit_planes import count_passes, doublings, first_pair, next_pair
from tritongemm.device.subbyte.dequantize import decode
from tritongemm.device.views import View, with_plane
from tritongemm.kernels.common.binding import bind_view, index_dtype, triton_dtype
from tritongemm.kernels.convert.repack import repays_copy
from tritongemm.kernels.gemm import tiling, tl_dot
from tritongemm.runtime.triton_internals import Binder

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
    for step in range(tile.k_tiles):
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
    ACCUMULATOR: tl.constexpr, PRECISION: tl.constexpr, STRIP: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    rows = tile.row + tl.arange(0, schedule.block_m)[:, None]
    columns = tile.column + tl.arange(0, schedule.block_n)[None, :]
    depth = tl.arange(0, schedule.block_k)

    pdl_wait(PDL)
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
    pdl_launch_dependents(PDL)
    finish_and_store(acc, out, epilogue, scalars, tile, STRIP)


@triton.jit(do_not_specialize=tiling.SIZES)
def pointer_gemm(
    a: View, b: View, out: View,
    indices: Indices, epilogue: Epilogue, alpha: tl.float64, beta: tl.float64,
    batch: tl.tuple, span: tl.tensor, m: tl.tensor, n: tl.tensor, k: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, planes: tl.tuple,
    LOAD_A: tl.constexpr, LOAD_B: tl.constexpr, ACCUMULATOR: tl.constexpr, PRECISION: tl.constexpr,
    INDEX: tl.constexpr, STRIP: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    m, n, k = m.to(INDEX), n.to(INDEX), k.to(INDEX)
    for_each_tile(
        _one_tile,
        (a, b, out, indices, epilogue, make_scalars(alpha, beta)),
        Schedule(
            batch, span, m, n, k, planes, indices.row_offsets, indices.k_offsets, None,
            BLOCK_M, BLOCK_N, BLOCK_K,
        ),
        (LOAD_A, LOAD_B, ACCUMULATOR, PRECISION, STRIP, PDL),
        PDL,
    )  # fmt: skip


def _takes(problem: Problem, operand: Layout) -> bool:
    """It reads any layout, but these at full speed."""
    dequantized = problem.decoding and not operand.dtype.is_floating_point
    if dequantized or operand.dtype == torch.float64 or not repays_copy(problem, operand):
        return True
    if problem.has_short_taps:
        return True
    along_k, along_outer = operand.rows_vectorized, operand.transposed.rows_vectorized
    if operand.dtype.itemsize == 2:
        return along_k or along_outer
    return along_outer if tl_dot.uses_fma(problem) else along_k


def _deepest(problem: Problem) -> int:
    """A step reads one run of packed words, so it must stay within a tap."""
    length = problem.tap_length if problem.conv and problem.has_packed_operand else 0
    return math.gcd(length, _DEEPEST)


def _tiles(problem: Problem) -> Iterable[tiling.TileRow]:
    bits = tl_dot.operand_bits(problem)
    rows = _NARROW_TILES if bits <= 16 else _FMA_TILES if tl_dot.uses_fma(problem) else _WIDE_TILES
    tiles = tiling.in_elements(rows, bits)
    return dict.fromkeys((m, n, min(k, _deepest(problem)), w, s) for m, n, k, w, s in tiles)


def _demands(problem: Problem, tile: TileConfig) -> ResourceNeeds:
    return tl_dot.demands(problem, tile, widest=512, deepest=_deepest(problem), least_warps=1)


def _operand(problem: Problem, layout: Layout) -> tuple[Binder, Any]:
    """Its binder and its loader."""
    if problem.path == "planes":
        return bind_view(layout.stored), load_plane
    return bind_view(layout), load_widened if layout.packing else load_strided


def _prepare(problem: Problem, tile: TileConfig) -> Runner:
    (bind_a, load_a), (bind_b, load_b) = (_operand(problem, x) for x in (problem.a, problem.b))
    return tiling.bind_loop(
        pointer_gemm,
        problem,
        tile,
        (bind_a, bind_b, bind_view(problem.out)),
        load_without_prefetch if tl_dot.carries_bytes(problem) else load_a,
        load_b,
        triton_dtype(problem.accumulator),
        problem.precision,
        index_dtype(problem.m, problem.n, problem.k),
        tiling.required_subtile_n(problem) or min(tile.block_n, 128),
        **tiling.grid(problem, tile, _demands(problem, tile)),
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
    )


LOOP = tiling.Loop(
    serves=lambda problem: problem.path != "int4",
    needs="any path but int4, which it widens instead",
    takes=_takes,
    tiles=_tiles,
    demands=_demands,
    prepare=_prepare,
    widens=("planes", "nibbles"),
)
