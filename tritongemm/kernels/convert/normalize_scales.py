"""Brings group scales into float16's range, ahead of a weight-only GEMM.

Weights are dequantized into the activations' type, and float16 would flush those with small scales
of a wider range. So each output's scales are divided by a power of two that puts its largest
weight near the top of float16's range, and the epilogue multiplies by that again.
"""

import math

import torch
import triton
import triton.language as tl

from tritongemm.core.layout import Layout
from tritongemm.core.problem import Arguments, Problem, Runner
from tritongemm.core.rounding import ceil_div
from tritongemm.device.ptx.pdl import pdl_launch_dependents, pdl_wait
from tritongemm.device.scheduler import locate_block
from tritongemm.device.subbyte.minifloats import values_of
from tritongemm.device.views import View, addresses
from tritongemm.kernels.common.binding import bind_optional, bind_view
from tritongemm.kernels.convert import repack
from tritongemm.runtime.launch import Launch
from tritongemm.runtime.recording import allocate

_BLOCK_GROUPS, _BLOCK_N = tl.constexpr(64), tl.constexpr(32)
_TOP_EXPONENT = tl.constexpr(14)  # one below float16's, so that rounding cannot overflow


@triton.jit
def _load(
    view: View, batch: tl.tuple, groups: tl.tensor, columns: tl.tensor, count: tl.tensor,
    n: tl.tensor, REPEAT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    pointers, mask = addresses(view, batch, groups, columns // REPEAT, count, tl.cdiv(n, REPEAT))
    return values_of(tl.load(pointers, mask, other=0), view).to(tl.float32)


@triton.jit(do_not_specialize=("count", "n"))
def normalize_scales(
    scale: View, normalized: View, factors: View, zero: View | None, batch: tl.tuple,
    count: tl.tensor, n: tl.tensor, LEAST: tl.constexpr, MOST: tl.constexpr, REPEAT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes some columns of the `[count, n]` scales. Weights lie from LEAST to MOST.

    Each given scale is for REPEAT columns.
    """
    tile = locate_block(batch, 1, n, 1, _BLOCK_N, tl.program_id(0))
    columns = tile.column + tl.arange(0, _BLOCK_N)[None, :]
    groups = tl.arange(0, _BLOCK_GROUPS)[:, None]
    largest = tl.zeros((_BLOCK_GROUPS, _BLOCK_N), tl.float32)
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    for first in range(0, count, _BLOCK_GROUPS):
        size = tl.abs(_load(scale, tile.batch, first + groups, columns, count, n, REPEAT))
        if zero is None:
            size *= max(-LEAST, MOST)
        else:
            zeros = _load(zero, tile.batch, first + groups, columns, count, n, REPEAT)
            size *= tl.maximum(zeros - LEAST, -zeros + MOST)
        largest = tl.maximum(largest, size)

    biased = tl.max(largest, 0, keep_dims=True).to(tl.int32, bitcast=True) >> 23 & 0xFF
    exponent = tl.maximum(biased - _TOP_EXPONENT, 1)
    targets, present = addresses(factors, tile.batch, 0 * columns, columns, 1, n)
    tl.store(targets, (exponent << 23).to(tl.float32, bitcast=True), present)
    inverse = (-exponent + 254 << 23).to(tl.float32, bitcast=True)
    for first in range(0, count, _BLOCK_GROUPS):
        pointers, mask = addresses(normalized, tile.batch, first + groups, columns, count, n)
        scales = _load(scale, tile.batch, first + groups, columns, count, n, REPEAT)
        tl.store(pointers, scales * inverse, mask)


def is_needed(problem: Problem) -> bool:
    """Float16 scales are left alone: one of those times a whole number cannot underflow.

    Nor can an e4m3 one leave the range, unless the weights are float8.
    """
    scale = problem.b.quantization and problem.b.quantization.scale
    if not scale or problem.a.dtype != torch.float16 or problem.epilogue.b_scale or not problem.k:
        return False
    if scale.dtype == torch.float8_e4m3fn:
        return problem.b.dtype.is_floating_point or "b_zero" in problem.inputs
    return scale.dtype.is_floating_point and scale.dtype != torch.float16


def _count_outputs(problem: Problem) -> int:
    """The rows of b, before any gather."""
    return problem.indices.b.limit if problem.indices.b else problem.n


def normalized(problem: Problem) -> Problem:
    """What the GEMM kernel runs: new group scales, and a factor for each column in the epilogue."""
    quantization = problem.b.quantization
    assert quantization
    old, n = problem.inputs["b_scale"], _count_outputs(problem)
    is_narrow = old.dtype in (torch.bfloat16, torch.float8_e8m0fnu)
    wanted = old._replace(dtype=torch.bfloat16 if is_narrow else torch.float32, rows=n)
    scale = repack.aligned_layout(wanted.transposed, problem.batch).transposed
    factors = Layout.dense(torch.float32, old.own_batch(problem.batch), 1, n)
    return problem._replace(
        b=problem.b._replace(quantization=quantization._replace(scale=scale, block_rows=1)),
        epilogue=problem.epilogue._replace(b_scale=factors._replace(rows=problem.m, row_stride=0)),
    )


def before(multiply: Runner, problem: Problem) -> Runner:
    """Runs this kernel, and then `multiply`, which was prepared for `normalized(problem)`."""
    after, n = normalized(problem), _count_outputs(problem)
    assert problem.b.quantization
    assert after.epilogue.b_scale
    scale, target = (x.inputs["b_scale"].transposed for x in (problem, after))
    binders = [bind_view(x) for x in (scale, target, after.epilogue.b_scale._replace(rows=1))]
    zero, floats = problem.inputs.get("b_zero"), problem.b.minifloat
    bind_zero = bind_optional(zero and bind_view(zero.transposed))
    batch, integers = scale.own_batch(problem.batch), problem.b.integer_type
    least, most = (-floats.max, floats.max) if floats else (integers.min, integers.max)
    launch = Launch(
        normalize_scales, problem.gpu, math.prod(batch) * ceil_div(n, _BLOCK_N.value), binders,
        batch=batch, count=scale.rows, n=n, LEAST=least, MOST=most,
        REPEAT=problem.b.quantization.block_rows,
    )  # fmt: skip

    def run(arguments: Arguments) -> None:
        b, out, matrices = arguments.b, arguments.out, math.prod(batch)
        scales = allocate(out, (matrices * target.rows * target.row_stride,), target.dtype)
        factors = allocate(out, (matrices * n,), torch.float32)
        launch((b.scale, scales, factors), bind_zero(b.zero))
        epilogue = arguments.epilogue._replace(b_scale=factors)
        multiply(arguments._replace(b=b._replace(scale=scales), epilogue=epilogue))

    return run
