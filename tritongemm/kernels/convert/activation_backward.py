"""An activation's backward as a pass of its own, for a gradient that is already in memory."""

import triton
import triton.language as tl

from tritongemm.core.hardware import Gpu
from tritongemm.core.layout import Layout
from tritongemm.core.problem import Derivative
from tritongemm.core.rounding import ceil_div
from tritongemm.device.epilogue.activation import activation_traits, times_slopes
from tritongemm.device.epilogue.backward import as_blocks, load_pre, store_blocks
from tritongemm.device.ptx.pdl import pdl_launch_dependents, pdl_wait
from tritongemm.device.scheduler import Tile
from tritongemm.device.views import View, addresses
from tritongemm.kernels.common.binding import bind_view, index_dtype
from tritongemm.kernels.common.epilogue import halves_apart
from tritongemm.runtime.launch import Launch

_BLOCK_M, _BLOCK_N = tl.constexpr(8), tl.constexpr(256)


@triton.jit(do_not_specialize=("m",))
def activation_backward(
    grad: View, pre: View, pre_grad: View, m: tl.tensor, n: tl.tensor, INDEX: tl.constexpr,
    ACTIVATION: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """`grad` is `[m, n]`. A program takes one tile of it, and tiles run along the rows."""
    WIDE: tl.constexpr = tl.float64 if pre.base.dtype.element_ty.is_fp64() else tl.float32
    work, across = tl.program_id(0).to(INDEX), tl.cdiv(n, _BLOCK_N)
    tile = Tile((0,), work // across * _BLOCK_M, work % across * _BLOCK_N, 0, m, n, 0, 0)
    rows = tile.row + tl.arange(0, _BLOCK_M)[:, None]
    columns = tile.column + tl.arange(0, _BLOCK_N)[None, :]
    pdl_wait(PDL)
    values = tl.load(*addresses(grad, (), rows, columns, m, n)).to(WIDE)
    blocks = as_blocks(load_pre(pre, tile, n, values, ACTIVATION.gated), values, ACTIVATION.gated)
    pdl_launch_dependents(PDL)
    store_blocks(times_slopes(values, blocks, ACTIVATION), pre_grad, tile, n, ACTIVATION.gated)


def prepare(gpu: Gpu, grad: Layout, pre: Layout, pre_grad: Layout, of: Derivative) -> Launch:
    m, n = grad.rows, grad.columns
    layouts = grad, halves_apart(pre, of.gated), halves_apart(pre_grad, of.gated)
    return Launch(
        activation_backward, gpu, ceil_div(m, _BLOCK_M.value) * ceil_div(n, _BLOCK_N.value),
        [bind_view(x._replace(indexed_rows=True)) for x in layouts],
        m=m, n=n, INDEX=index_dtype(m, 2 * n), ACTIVATION=activation_traits(*of),
    )  # fmt: skip
