"""Decodes quantized weights into memory, for a product that uses each of them many times."""

import math
from collections.abc import Callable

import torch
import triton
import triton.language as tl

from tritongemm.core.layout import Layout
from tritongemm.core.problem import Arguments, Problem
from tritongemm.core.rounding import ceil_div
from tritongemm.device.indexing import Block, Indices
from tritongemm.device.loaders import load_strided, load_widened
from tritongemm.device.ptx.scalar import pdl_launch_dependents, pdl_wait
from tritongemm.device.scheduler import locate_block
from tritongemm.device.subbyte.dequantize import decode
from tritongemm.device.views import View, addresses, with_plane
from tritongemm.kernels.common.binding import bind_indices, bind_view, index_dtype
from tritongemm.runtime.launch import Launch

_BLOCK_N, _BLOCK_K = 64, 128


@triton.jit(do_not_specialize=("n", "k"))
def decode_weights(
    source: View, target: View, indices: Indices, batch: tl.tuple, n: tl.tensor, k: tl.tensor,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, LOAD: tl.constexpr, INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    n, k = n.to(INDEX), k.to(INDEX)
    tile = locate_block(batch, n, k, BLOCK_N, BLOCK_K, tl.program_id(0))
    outer, depth = tile.row + tl.arange(0, BLOCK_N)[None, :], tl.arange(0, BLOCK_K)[:, None]
    block = Block(outer, depth, tile.column, n, k)
    pdl_wait(PDL)
    weights = LOAD(source, with_plane(tile.batch, 0), block)
    values = decode(weights, indices, tile.batch, block, target.base.dtype.element_ty)
    pdl_launch_dependents(PDL)
    pointers, mask = addresses(target, tile.batch, outer, tile.column + depth, n, k)
    tl.store(pointers, values, mask)


def prepare(problem: Problem, target: Layout) -> Callable[[Arguments], torch.Tensor]:
    source, batch, indices = problem.b, target.own_batch(problem.batch), bind_indices(problem)
    launch = Launch(
        decode_weights,
        problem.gpu,
        math.prod(batch) * ceil_div(problem.n, _BLOCK_N) * ceil_div(problem.k, _BLOCK_K),
        (bind_view(source), bind_view(target)),
        *(batch, problem.n, problem.k, _BLOCK_N, _BLOCK_K),
        load_widened if source.packing else load_strided,
        index_dtype(problem.m, problem.n, problem.k),
        num_warps=4,
    )
    lines = target if target.column_stride == 1 else target.transposed
    length = math.prod(batch) * lines.rows * lines.row_stride

    def run(arguments: Arguments) -> torch.Tensor:
        copy = arguments.a.new_empty(length)
        launch((arguments.b, copy), indices(arguments))
        return copy

    return run
