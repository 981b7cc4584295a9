"""Brings group scales into float16's range, ahead of a weight-only GEMM.

Weights are dequantized into the activations' type, and float16 would flush those with small float32
or bfloat16 scales. So each output's scales are divided by a power of two that puts its largest
weight near the top of float16's range, and the epilogue multiplies by that again.
"""

import torch
import triton
import triton.language as tl

from tritongemm.core.layout import Layout
from tritongemm.core.problem import Arguments, Problem, Runner
from tritongemm.core.rounding import ceil_div
from tritongemm.device.ptx.pdl import pdl_launch_dependents, pdl_wait
from tritongemm.device.views import View, addresses
from tritongemm.kernels.common.binding import bind_optional, bind_view
from tritongemm.kernels.convert import repack
from tritongemm.runtime.launch import Launch
from tritongemm.runtime.recording import allocate

_BLOCK_GROUPS, _BLOCK_N = tl.constexpr(64), tl.constexpr(32)
_TOP_EXPONENT = tl.constexpr(14)  # one below float16's, so that rounding cannot overflow


@triton.jit
def _load(view: View, groups: tl.tensor, columns: tl.tensor, ends: tl.tuple) -> tl.tensor:
    return tl.load(*addresses(view, (), groups, columns, *ends), other=0).to(tl.float32)


@triton.jit(do_not_specialize=("count", "n"))
def normalize_scales(
    scale: View, normalized: View, factors: View, zero: View | None,
    count: tl.tensor, n: tl.tensor, LEAST: tl.constexpr, MOST: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes some columns of the `[count, n]` scales. Weights lie from LEAST to MOST."""
    columns = tl.program_id(0) * _BLOCK_N + tl.arange(0, _BLOCK_N)[None, :]
    groups = tl.arange(0, _BLOCK_GROUPS)[:, None]
    largest = tl.zeros((_BLOCK_GROUPS, _BLOCK_N), tl.float32)
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    for first in range(0, count, _BLOCK_GROUPS):
        size = tl.abs(_load(scale, first + groups, columns, (count, n)))
        if zero is None:
            size *= max(-LEAST, MOST)
        else:
            zeros = _load(zero, first + groups, columns, (count, n))
            size *= tl.maximum(zeros - LEAST, -zeros + MOST)
        largest = tl.maximum(largest, size)

    biased = tl.max(largest, 0, keep_dims=True).to(tl.int32, bitcast=True) >> 23 & 0xFF
    exponent = tl.maximum(biased - _TOP_EXPONENT, 1)
    tl.store(factors.base + columns, (exponent << 23).to(tl.float32, bitcast=True), columns < n)
    inverse = (-exponent + 254 << 23).to(tl.float32, bitcast=True)
    for first in range(0, count, _BLOCK_GROUPS):
        pointers, mask = addresses(normalized, (), first + groups, columns, count, n)
        tl.store(pointers, _load(scale, first + groups, columns, (count, n)) * inverse, mask)


def is_needed(problem: Problem) -> bool:
    """Float16 scales are left alone: one of those times a whole number cannot underflow."""
    scale = problem.b.quantization and problem.b.quantization.scale
    if not scale or problem.a.dtype != torch.float16 or problem.epilogue.b_scale or not problem.k:
        return False
    return scale.dtype.is_floating_point and scale.dtype != torch.float16


def normalized(problem: Problem) -> Problem:
    """What the GEMM kernel runs: new group scales, and a factor for each column in the epilogue."""
    quantization = problem.b.quantization
    assert quantization
    old = quantization.scale
    assert old
    dtype = torch.bfloat16 if old.dtype == torch.bfloat16 else torch.float32
    scale = repack.aligned_layout(old.transposed._replace(dtype=dtype), problem.batch).transposed
    factors = Layout(torch.float32, problem.m, problem.n, old.batch_strides, 0, 1)
    return problem._replace(
        b=problem.b._replace(quantization=quantization._replace(scale=scale)),
        epilogue=problem.epilogue._replace(b_scale=factors),
    )


def before(multiply: Runner, problem: Problem) -> Runner:
    """Runs this kernel, and then `multiply`, which was prepared for `normalized(problem)`."""

    def by_group(layout: Layout) -> Layout:
        return layout.transposed._replace(batch_strides=())

    scale, target = (by_group(x.inputs["b_scale"]) for x in (problem, normalized(problem)))
    column = Layout(torch.float32, 1, problem.n, (), 0, 1)
    binders = [bind_view(layout) for layout in (scale, target, column)]
    zero, integers = problem.inputs.get("b_zero"), problem.b.integer_type
    bind_zero = bind_optional(zero and bind_view(by_group(zero)))
    launch = Launch(
        normalize_scales, problem.gpu, ceil_div(problem.n, _BLOCK_N.value), binders,
        count=scale.rows, n=problem.n, LEAST=integers.min, MOST=integers.max,
    )  # fmt: skip

    def run(arguments: Arguments) -> None:
        b, out = arguments.b, arguments.out
        scales = allocate(out, (target.rows * target.row_stride,), target.dtype)
        factors = allocate(out, (problem.n,), torch.float32)
        launch((b.scale, scales, factors), bind_zero(b.zero))
        epilogue = arguments.epilogue._replace(b_scale=factors)
        multiply(arguments._replace(b=b._replace(scale=scales), epilogue=epilogue))

    return run
