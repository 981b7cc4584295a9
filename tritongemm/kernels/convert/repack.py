"""Copies an operand into an aligned layout that a fast kernel can read."""

import math
from collections.abc import Callable

import torch
import triton
import triton.language as tl

from tritongemm.autotune.keys import side_bucket
from tritongemm.core import symbolic
from tritongemm.core.layout import CACHE_LINE_BYTES, Layout
from tritongemm.core.problem import Problem
from tritongemm.core.rounding import ceil_div, next_power_of_2, round_up
from tritongemm.device.ptx.pdl import pdl_launch_dependents, pdl_wait
from tritongemm.device.scheduler import load_limit, locate_block
from tritongemm.device.subbyte.minifloats import values_of
from tritongemm.device.views import View, addresses
from tritongemm.kernels.common.binding import bind_view
from tritongemm.runtime.launch import Launch
from tritongemm.runtime.recording import allocate


@triton.jit(do_not_specialize=("m", "n", "width"))
def repack(
    source: View, target: View, limit: tl.tensor,
    batch: tl.tuple, m: tl.tensor, n: tl.tensor, width: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, REPEAT: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Copies `[m, n]` matrices, padding rows with zeros to `width`. A program takes one tile.

    Each column of the source makes REPEAT of the target.
    """
    tile = locate_block(batch, m, n, BLOCK_M, BLOCK_N, tl.program_id(0))
    if limit is not None and tile.batch[0] >= load_limit(limit, PDL):
        return
    rows = tile.row + tl.arange(0, BLOCK_M)[:, None]
    columns = tile.column + tl.arange(0, BLOCK_N)[None, :]
    pointers, mask = addresses(source, tile.batch, rows, columns // REPEAT, m, tl.cdiv(n, REPEAT))
    pdl_wait(PDL)
    values = tl.load(pointers, mask, other=0)
    if target.minifloat == 0:
        values = values_of(values, source)
    pdl_launch_dependents(PDL)
    pointers, mask = addresses(target, tile.batch, rows, columns, m, width)
    tl.store(pointers, values, mask)


def repays_copy(problem: Problem, operand: Layout) -> bool:
    """Whether the GEMM is large, and reuses this operand enough to pay for copying it.

    A gather-scatter GEMM always reads its operands where they lie.
    """
    work_in_a_row = math.prod(problem.batch) * problem.n * problem.k
    # By M's bucket, so that all M that share a tile agree.
    large = symbolic.apply(side_bucket, problem.m) * work_in_a_row >= 2**26
    reused = problem.m * work_in_a_row > 64 * operand.count_elements(problem.batch)
    return large and reused and not operand.repeats and not problem.is_gather_scatter


def aligned_layout(operand: Layout, batch: tuple[int, ...]) -> Layout:
    """The same matrices with contiguous, aligned and zero-padded rows."""
    line = CACHE_LINE_BYTES // operand.dtype.itemsize
    unit = line if operand.columns >= 8 * line else operand.vector
    pitch = round_up(operand.columns, unit)
    dense = Layout.dense(operand.dtype, operand.own_batch(batch), operand.rows, pitch)
    return dense._replace(columns=operand.columns, zero_padded=True)


def prepare(
    problem: Problem, source: Layout, target: Layout, repeat: int = 1
) -> Callable[..., torch.Tensor]:
    """Each value makes `repeat` neighbours along the target's contiguous axis."""
    if target.column_stride != 1:
        source, target = source.transposed, target.transposed
    batch = source.own_batch(problem.batch)
    if source.row_stride == 1 and source.columns > 1:
        block_m = block_n = CACHE_LINE_BYTES // min(source.dtype.itemsize, 4)
    else:
        block_n = min(256, next_power_of_2(target.row_stride))
        block_m = 2048 // block_n
    tiles = ceil_div(source.rows, block_m) * ceil_div(target.columns, block_n)
    width = min(target.row_stride, round_up(target.columns, target.vector))  # with the zeros
    launch = Launch(
        repack, problem.gpu, math.prod(batch) * tiles, (bind_view(source), bind_view(target)),
        batch=batch, m=source.rows, n=target.columns, width=width,
        BLOCK_M=block_m, BLOCK_N=block_n, REPEAT=repeat,
    )  # fmt: skip
    length = math.prod(batch) * target.rows * target.row_stride

    def run(operand: torch.Tensor, limit: torch.Tensor | None = None) -> torch.Tensor:
        copy = allocate(operand, (length,), target.dtype)
        launch((operand, copy), limit)
        return copy

    return run
