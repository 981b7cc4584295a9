"""Quantizes each row of activations symmetrically, by its own scale."""

import torch
import triton
import triton.language as tl

from tritongemm.core.dtypes import accumulator_of
from tritongemm.core.hardware import INTERPRETED, Gpu
from tritongemm.core.layout import Layout
from tritongemm.core.rounding import ceil_div, next_power_of_2
from tritongemm.device.epilogue.casts import cast
from tritongemm.device.ptx.pdl import pdl_launch_dependents, pdl_wait
from tritongemm.device.views import View, addresses
from tritongemm.kernels.common.binding import bind_view
from tritongemm.runtime.launch import Launch

_BLOCK = 2**16 if INTERPRETED else 2**12


@triton.jit(do_not_specialize=("m", "n"))
def quantize_rows(
    x: View, quantized: View, scales: View, m: tl.tensor, n: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BITS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes whole rows: one pass finds their scales, and a second writes int8."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    lanes = tl.arange(0, BLOCK_N)[None, :]
    pdl_wait(PDL)
    WIDE: tl.constexpr = scales.base.dtype.element_ty
    sizes = tl.zeros((BLOCK_M, BLOCK_N), WIDE)
    for first in range(0, n, BLOCK_N):
        values = tl.load(*addresses(x, (), rows, first + lanes, m, n), other=0).to(WIDE)
        size = tl.where(values == values, tl.abs(values), float("inf"))  # a maximum drops NaN
        sizes = sizes + size if BITS == 1 else tl.maximum(sizes, size)
    if BITS == 1:
        scale = tl.sum(sizes, 1, keep_dims=True) / n
    else:
        scale = tl.max(sizes, 1, keep_dims=True) / ((1 << BITS - 1) - 1)
    tl.store(scales.base + rows, scale, rows < m)

    pdl_launch_dependents(PDL)
    for first in range(0, n, BLOCK_N):  # the row is still in L2
        values = tl.load(*addresses(x, (), rows, first + lanes, m, n), other=0).to(WIDE)
        if BITS == 1:
            codes = tl.where(values < 0, -1, 1).to(tl.int8)
        else:
            codes = cast(values / scale, tl.int8)  # in a row of zeros that is NaN, and so 0
        pointers, mask = addresses(quantized, (), rows, first + lanes, m, n)
        tl.store(pointers, codes, mask)


def prepare(gpu: Gpu, x: Layout, bits: int) -> Launch:
    """It takes x and where to write: int8 values of this many bits, and their scales.

    A row's largest magnitude becomes the largest value. With one bit, the scale is their mean.
    """
    m, n = x.rows, x.columns
    block_n = min(_BLOCK, max(16, int(next_power_of_2(n))))
    block_m = min(64, _BLOCK // block_n)
    layouts = x, Layout.dense(torch.int8, (), m, n), Layout.dense(accumulator_of(x.dtype), (), m, 1)
    binders = [bind_view(layout) for layout in layouts]
    return Launch(
        quantize_rows, gpu, ceil_div(m, block_m), binders,
        m=m, n=n, BLOCK_M=block_m, BLOCK_N=block_n, BITS=bits,
    )  # fmt: skip
