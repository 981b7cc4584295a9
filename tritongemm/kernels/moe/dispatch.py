"""Copies each token to its slots' rows. A gather would read it from memory once for each."""

import triton
import triton.language as tl

from tritongemm.core.hardware import Gpu
from tritongemm.core.layout import Layout
from tritongemm.core.rounding import ceil_div
from tritongemm.device.ptx.pdl import pdl_launch_dependents, pdl_wait
from tritongemm.device.views import View, addresses
from tritongemm.kernels.common.binding import bind_view
from tritongemm.kernels.moe.routing import NO_ROW
from tritongemm.runtime.launch import Launch

_BLOCK_M, _BLOCK_N = tl.constexpr(4), tl.constexpr(512)


@triton.jit(do_not_specialize=("m", "n"))
def dispatch(
    source: View, out: View, rows: tl.tensor, m: tl.tensor, n: tl.tensor, TOP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """`out[rows[t, j]] = source[t]`, for a `source` of `[m, n]`."""
    across = tl.cdiv(n, _BLOCK_N)
    tokens = tl.program_id(0) // across * _BLOCK_M + tl.arange(0, _BLOCK_M)[:, None]
    columns = tl.program_id(0) % across * _BLOCK_N + tl.arange(0, _BLOCK_N)[None, :]
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    values = tl.load(*addresses(source, (), tokens, columns, m, n))
    for slot in tl.range(TOP, loop_unroll_factor=8):
        row = tl.load(rows + tokens * TOP + slot, tokens < m, other=-1)
        pointers, mask = addresses(out, (), row.to(tl.uint32), columns, NO_ROW, n)
        tl.store(pointers, values, mask)


def prepare(gpu: Gpu, source: Layout, out: Layout, top: int) -> Launch:
    """It takes a tensor for each layout, and then `rows`."""
    m, n = source.rows, source.columns
    binders = [bind_view(x._replace(indexed_rows=True)) for x in (source, out)]
    programs = ceil_div(m, _BLOCK_M.value) * ceil_div(n, _BLOCK_N.value)
    return Launch(dispatch, gpu, programs, binders, m=m, n=n, TOP=int(top))
