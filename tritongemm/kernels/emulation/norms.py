"""The squared norm of each row of a float64 operand."""

import math
from collections.abc import Callable

import torch
import triton
import triton.language as tl

from tritongemm.core.layout import Layout
from tritongemm.core.problem import Problem
from tritongemm.core.rounding import ceil_div
from tritongemm.device.ptx.scalar import pdl_launch_dependents, pdl_wait
from tritongemm.device.scheduler import locate_block
from tritongemm.device.views import View, addresses
from tritongemm.kernels.common.binding import bind_view
from tritongemm.runtime.launch import Launch

_SPAN = tl.constexpr(1024)
_TRACE = tl.constexpr(2.0**-1000)  # of a value whose square underflows: only zeros sum to 0


@triton.jit(do_not_specialize=("m", "k"))
def sum_squares(
    operand: View, sums: View, batch: tl.tuple, m: tl.tensor, k: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    tile = locate_block(batch, m, k, BLOCK_M, _SPAN, tl.program_id(0))
    rows = tile.row + tl.arange(0, BLOCK_M)[:, None]
    totals = tl.zeros((BLOCK_M, BLOCK_K), tl.float64)
    pdl_wait(PDL)
    for start in range(0, tl.minimum(_SPAN, k - tile.column), BLOCK_K):
        columns = tile.column + start + tl.arange(0, BLOCK_K)[None, :]
        pointers, mask = addresses(operand, tile.batch, rows, columns, m, k)
        values = tl.load(pointers, mask, other=0)
        totals += tl.where(values == 0, 0, values * values + _TRACE)
    pdl_launch_dependents(PDL)
    pointers, mask = addresses(sums, tile.batch, rows, rows, m, m)
    tl.store(pointers + tile.column // _SPAN, tl.sum(totals, 1, keep_dims=True), mask)


def layout(problem: Problem, operand: Layout) -> Layout:
    return operand.sums(problem.batch)._replace(dtype=torch.float64)


def prepare(problem: Problem, operand: Layout) -> Callable[[torch.Tensor], torch.Tensor]:
    batch, spans = operand.own_batch(problem.batch), ceil_div(operand.columns, _SPAN.value)
    sums = Layout.dense(torch.float64, batch, operand.rows, spans)._replace(column_stride=0)
    block_m, block_k = (64, 32) if operand.row_stride == 1 else (8, 256)
    programs = math.prod(batch) * ceil_div(operand.rows, block_m) * spans
    binders = bind_view(operand), bind_view(sums, broadcast=True)
    sizes = (batch, operand.rows, operand.columns, block_m, block_k)
    launch = Launch(sum_squares, problem.gpu, programs, binders, *sizes)

    def run(data: torch.Tensor) -> torch.Tensor:
        parts = data.new_empty(math.prod(batch) * operand.rows, spans)
        launch((data, parts))
        return parts.sum(1)

    return run
