"""Sums each im2col patch, for the epilogue of a convolution of bit planes.

Padding loads as the code 0, which stands for the type's least value. So each pixel is counted from
that value, and padding then counts as nothing.
"""

import torch
import triton
import triton.language as tl

from tritongemm.core.problem import Arguments, Problem, Runner
from tritongemm.core.rounding import ceil_div
from tritongemm.device.im2col import Im2col, pixel_at
from tritongemm.device.ptx.pdl import pdl_launch_dependents, pdl_wait
from tritongemm.device.views import View
from tritongemm.kernels.common.binding import bind_im2col, bind_view
from tritongemm.runtime.launch import Launch
from tritongemm.runtime.recording import allocate

_BLOCK = 256


@triton.jit(do_not_specialize=("least", "m"))
def patch_sums(
    pixel_sums: View, sums: View, im2col: Im2col, least: tl.tensor, m: tl.tensor,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Adds up the pixels' channel sums under each position of the filter, one for each thread."""
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.int32)
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    for tap in tl.range(im2col.filter_height * im2col.filter_width, loop_unroll_factor=9):
        pixel, count = pixel_at(im2col, rows, tap)
        total += tl.load(pixel_sums.base + pixel, pixel < count, other=least) - least
    tl.store(sums.base + rows, total, rows < m)


def before(multiply: Runner, problem: Problem) -> Runner:
    """Runs this kernel, and then `multiply` with the patches' sums in place of the pixels'."""
    assert problem.conv
    m, binder = problem.m, bind_view(problem.a.sums(problem.batch))
    least = problem.a.columns * problem.a.integer_type.min
    launch = Launch(
        patch_sums, problem.gpu, ceil_div(m, _BLOCK), (binder, binder),
        im2col=bind_im2col(problem.conv), least=least, m=m, BLOCK=_BLOCK,
    )  # fmt: skip

    def run(arguments: Arguments) -> None:
        pixel_sums = arguments.a.sums
        sums = allocate(pixel_sums, (m,), torch.int32)
        launch((pixel_sums, sums))
        multiply(arguments._replace(a=arguments.a._replace(sums=sums)))

    return run
