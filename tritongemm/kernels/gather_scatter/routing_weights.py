"""The backward of an expert layer's routing weights, in one pass where torch would take four."""

import functools

import torch
import triton
import triton.language as tl

from tritongemm.core.hardware import Gpu, gpu_of
from tritongemm.core.layout import Layout
from tritongemm.core.rounding import ceil_div, next_power_of_2
from tritongemm.device.ptx.pdl import pdl_wait
from tritongemm.device.views import View, addresses
from tritongemm.kernels.common.binding import bind_view
from tritongemm.runtime.launch import Launch

_BLOCK = 2048  # elements


@triton.jit(do_not_specialize=("m", "n"))
def routing_weights_backward_kernel(
    grad: View, a: View, weights: View, weighted: View, dots: View, m: tl.tensor, n: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes whole rows. See `routing_weights_backward`."""
    WIDE: tl.constexpr = dots.base.dtype.element_ty
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    pdl_wait(PDL)
    weight = tl.load(weights.base + rows * weights.row_stride, rows < m).to(WIDE)
    total = tl.zeros((BLOCK_M, BLOCK_N), WIDE)
    for first in range(0, n, BLOCK_N):
        columns = first + tl.arange(0, BLOCK_N)[None, :]
        pointers, mask = addresses(grad, (), rows, columns, m, n)
        g = tl.load(pointers, mask, other=0).to(WIDE)
        x = tl.load(*addresses(a, (), rows, columns, m, n), other=0).to(WIDE)
        # A row that hits nothing has no gradient, whatever it and its weight hold.
        total += tl.where(g == 0, 0, g * x)
        tl.store(pointers, tl.where(g == 0, 0, g * weight), mask)
        pointers, mask = addresses(weighted, (), rows, columns, m, n)
        tl.store(pointers, x * weight, mask)
    tl.store(dots.base + rows, tl.sum(total, 1, keep_dims=True), rows < m)


@functools.lru_cache(maxsize=256)
def _prepared(gpu: Gpu, _: torch.device, grad: Layout, *others: Layout) -> Launch:
    m, n = grad.rows, grad.columns
    block_n = min(256, max(16, next_power_of_2(n)))
    block_m = _BLOCK // block_n
    binders = [bind_view(layout) for layout in (grad, *others)]
    return Launch(
        routing_weights_backward_kernel,
        gpu,
        ceil_div(m, block_m),
        binders,
        m=m,
        n=n,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
    )


def routing_weights_backward(
    grad: torch.Tensor, a: torch.Tensor, weights: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Multiplies `grad`'s rows by `weights` in place.

    Gives `a` with its rows weighted, and the dot product of each row of `a` with that of `grad` as
    it was.
    """
    weighted = torch.empty_like(grad)
    dots = grad.new_empty((len(grad), 1), dtype=torch.promote_types(grad.dtype, torch.float32))
    tensors = (grad, a, weights[:, None], weighted, dots)
    _prepared(gpu_of(a.device), a.device, *map(Layout.of, tensors))(tensors)
    return weighted, dots[:, 0]
