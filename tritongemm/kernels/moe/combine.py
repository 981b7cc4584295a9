"""Sums each token's rows, in the order of its slots. With no atomics, the bits are repeatable."""

import triton
import triton.language as tl

from tritongemm.core.hardware import Gpu
from tritongemm.core.layout import Layout
from tritongemm.core.rounding import ceil_div
from tritongemm.device.ptx.pdl import pdl_launch_dependents, pdl_wait
from tritongemm.device.views import View, addresses, offset_of
from tritongemm.kernels.common.binding import bind_optional, bind_view
from tritongemm.kernels.moe.routing import NO_ROW
from tritongemm.runtime.launch import Launch

_BLOCK_M, _BLOCK_N = tl.constexpr(2), tl.constexpr(512)


@triton.jit(do_not_specialize=("m", "n"))
def combine(
    product: View, out: View, weights: View | None, rows: tl.tensor, m: tl.tensor, n: tl.tensor,
    TOP: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """`out[t] = sum(weights[t, j] * product[rows[t, j]])`, for an `out` of `[m, n]`."""
    WIDE: tl.constexpr = tl.float64 if out.base.dtype.element_ty.is_fp64() else tl.float32
    across = tl.cdiv(n, _BLOCK_N)
    tokens = tl.program_id(0) // across * _BLOCK_M + tl.arange(0, _BLOCK_M)[:, None]
    columns = tl.program_id(0) % across * _BLOCK_N + tl.arange(0, _BLOCK_N)[None, :]
    total = tl.zeros((_BLOCK_M, _BLOCK_N), WIDE)
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    for slot in tl.range(TOP, loop_unroll_factor=8):
        row = tl.load(rows + tokens * TOP + slot, tokens < m, other=-1)
        pointers, mask = addresses(product, (), row.to(tl.uint32), columns, NO_ROW, n)
        values = tl.load(pointers, mask, other=0).to(WIDE)
        if weights is not None:
            at = weights.base + offset_of(weights, tokens, slot)
            values *= tl.load(at, row >= 0, other=0).to(WIDE)
        total += values
    pointers, mask = addresses(out, (), tokens, columns, m, n)
    tl.store(pointers, total, mask)


def prepare(gpu: Gpu, product: Layout, out: Layout, top: int, weights: Layout | None) -> Launch:
    """It takes a tensor for each layout, and then `rows`."""
    m, n = out.rows, out.columns
    binders = [bind_view(x._replace(indexed_rows=True)) for x in (product, out)]
    bind_weights = bind_optional(
        weights and bind_view(weights._replace(indexed_rows=True, indexed_columns=True))
    )
    programs = ceil_div(m, _BLOCK_M.value) * ceil_div(n, _BLOCK_N.value)
    return Launch(combine, gpu, programs, [*binders, bind_weights], m=m, n=n, TOP=int(top))
