"""The routing weights' gradient, from the parts that the backward GEMM's epilogue left."""

import triton
import triton.language as tl

from tritongemm.core.hardware import Gpu
from tritongemm.core.layout import Layout
from tritongemm.core.rounding import ceil_div
from tritongemm.device.ptx.pdl import pdl_launch_dependents, pdl_wait
from tritongemm.device.views import View, addresses, offset_of
from tritongemm.kernels.common.binding import bind_optional, bind_view
from tritongemm.runtime.launch import Launch

_SLOTS, _PARTS, _COLUMNS = tl.constexpr(32), tl.constexpr(32), tl.constexpr(128)


@triton.jit(do_not_specialize=("count", "parts", "width"))
def weights_gradient(
    dots: View, ids: View, grad: View, bias: View | None, rows: tl.tensor, out: tl.tensor,
    count: tl.tensor, parts: tl.tensor, width: tl.tensor, TOP: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Each slot gets its row's `dots`, plus its token's `grad` times its expert's `bias`."""
    WIDE: tl.constexpr = dots.base.dtype.element_ty
    slots = tl.program_id(0) * _SLOTS + tl.arange(0, _SLOTS)[:, None]
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    row = tl.load(rows + slots, slots < count, other=-1)
    total = tl.zeros((_SLOTS, 1), WIDE)
    for first in range(0, parts, _PARTS):
        columns = first + tl.arange(0, _PARTS)[None, :]
        found = tl.load(
            dots.base + offset_of(dots, row, columns), (row >= 0) & (columns < parts), 0
        )
        total += tl.sum(found, 1, keep_dims=True)
    if bias is not None:
        expert = tl.load(ids.base + offset_of(ids, slots // TOP, slots % TOP), row >= 0, other=0)
        for first in range(0, width, _COLUMNS):
            columns = first + tl.arange(0, _COLUMNS)[None, :]
            pointers, mask = addresses(grad, (), slots // TOP, columns, count, width)
            terms = tl.load(pointers, mask & (row >= 0), other=0).to(WIDE)
            pointers, mask = addresses(bias, (), expert, columns, expert + 1, width)
            terms *= tl.load(pointers, mask & (row >= 0), other=0).to(WIDE)
            total += tl.sum(terms, 1, keep_dims=True)
    tl.store(out + slots, total, slots < count)


def prepare(gpu: Gpu, dots: Layout, ids: Layout, grad: Layout, bias: Layout | None) -> Launch:
    """It takes a tensor for each of those, and then `rows` and the result."""
    binders = [
        bind_optional(x and bind_view(x._replace(indexed_rows=True)))
        for x in (dots, ids, grad, bias)
    ]
    return Launch(
        weights_gradient, gpu, ceil_div(dots.rows, _SLOTS.value), binders,
        count=dots.rows, parts=dots.columns, width=grad.columns, TOP=max(1, int(ids.columns)),
    )  # fmt: skip
