"""Sums the pixels under each position of a filter, for the epilogue of a product of planes.

Padding loads as the code 0, which stands for the type's least value. So each pixel counts from that
value, and padding then counts as nothing.
"""

import torch
import triton
import triton.language as tl

from tritongemm.device.ptx import admit_next_kernel, await_previous_kernel
from tritongemm.device.views import View
from tritongemm.device.windows import Window, pixel_at
from tritongemm.kernels.binding import bind_view, window_of
from tritongemm.launch import Launch
from tritongemm.problem import Arguments, Problem, Runner
from tritongemm.rounding import ceil_div

_BLOCK = 256


@triton.jit(do_not_specialize=("least", "m"))
def window_sums(
    pixel_sums: View, sums: View, window: Window, least: tl.tensor, m: tl.tensor,
    BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.int32)
    admit_next_kernel(OVERLAP)
    await_previous_kernel(OVERLAP)
    for tap in tl.range(window.filter_height * window.filter_width, loop_unroll_factor=9):
        pixel, count = pixel_at(window, rows, tap)
        total += tl.load(pixel_sums.base + pixel, pixel < count, other=least) - least
    tl.store(sums.base + rows, total, rows < m)


def before(multiply: Runner, problem: Problem) -> Runner:
    """`multiply`, given the windows' sums in place of the pixels'."""
    assert problem.sliding
    m, binder = problem.m, bind_view(problem.a.sums(problem.batch))
    least = problem.a.columns * problem.a.integer_type.min
    fixed = (window_of(problem.sliding), least, m, _BLOCK)
    launch = Launch(window_sums, problem.gpu, ceil_div(m, _BLOCK), (binder, binder), *fixed)

    def run(arguments: Arguments) -> None:
        pixel_sums, filter_sums = arguments.sums
        assert pixel_sums is not None
        sums = torch.empty(m, dtype=torch.int32, device=pixel_sums.device)
        launch((pixel_sums, sums))
        multiply(arguments._replace(sums=(sums, filter_sums)))

    return run
