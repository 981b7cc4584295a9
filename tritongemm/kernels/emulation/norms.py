"""The squared norm of each row of an operand, in float64."""

import math
from collections.abc import Callable

import torch
import triton
import triton.language as tl

from tritongemm.core.layout import Layout
from tritongemm.core.problem import Problem
from tritongemm.core.rounding import ceil_div
from tritongemm.device.ptx.pdl import pdl_launch_dependents, pdl_wait
from tritongemm.device.scheduler import locate_block
from tritongemm.device.views import View, addresses
from tritongemm.kernels.common.binding import bind_view
from tritongemm.runtime.launch import Launch
from tritongemm.runtime.recording import allocate, in_torch

_K_PER_PROGRAM = tl.constexpr(1024)
_TRACE = tl.constexpr(2.0**-1000)  # added for each nonzero value, so that only zeros sum to 0
# For K-major operands, and for the others. Each is 16 KiB.
_BLOCKS = {torch.float32: ((8, 512), (32, 128)), torch.float64: ((8, 256), (64, 32))}


@triton.jit(do_not_specialize=("m", "k"))
def sum_squares(
    operand: View, sums: View, batch: tl.tuple, m: tl.tensor, k: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program sums the squares of some rows over one part of K. Torch adds up the parts."""
    tile = locate_block(batch, m, k, BLOCK_M, _K_PER_PROGRAM, tl.program_id(0))
    rows = tile.row + tl.arange(0, BLOCK_M)[:, None]
    totals = tl.zeros((BLOCK_M, BLOCK_K), tl.float64)
    pdl_wait(PDL)
    for start in range(0, tl.minimum(_K_PER_PROGRAM, k - tile.column), BLOCK_K):
        columns = tile.column + start + tl.arange(0, BLOCK_K)[None, :]
        pointers, mask = addresses(operand, tile.batch, rows, columns, m, k)
        values = tl.load(pointers, mask, other=0).to(tl.float64)
        if operand.base.dtype.element_ty == tl.float64:
            totals += tl.where(values == 0, 0, values * values + _TRACE)
        else:
            totals += values * values
    pdl_launch_dependents(PDL)
    pointers, mask = addresses(sums, tile.batch, rows, rows, m, m)
    tl.store(pointers + tile.column // _K_PER_PROGRAM, tl.sum(totals, 1, keep_dims=True), mask)


def layout(problem: Problem, operand: Layout) -> Layout:
    return operand.sums(problem.batch)._replace(dtype=torch.float64)


def prepare(problem: Problem, operand: Layout) -> Callable[[torch.Tensor], torch.Tensor]:
    batch, splits = (
        operand.own_batch(problem.batch),
        ceil_div(operand.columns, _K_PER_PROGRAM.value),
    )
    sums = Layout.dense(torch.float64, batch, operand.rows, splits)._replace(column_stride=0)
    block_m, block_k = _BLOCKS[operand.dtype][operand.row_stride == 1]
    programs = math.prod(batch) * ceil_div(operand.rows, block_m) * splits
    binders = bind_view(operand), bind_view(sums, broadcast=True)
    launch = Launch(
        sum_squares, problem.gpu, programs, binders,
        batch=batch, m=operand.rows, k=operand.columns, BLOCK_M=block_m, BLOCK_K=block_k,
    )  # fmt: skip

    def run(data: torch.Tensor) -> torch.Tensor:
        parts = allocate(data, (math.prod(batch) * operand.rows, splits), torch.float64)
        launch((data, parts))
        (squares,) = in_torch(lambda x: (x.sum(1),), parts, gives=[torch.float64])
        return squares

    return run
