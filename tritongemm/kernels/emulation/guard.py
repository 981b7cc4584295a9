"""Decides on the GPU how many moduli a call's data needs, or that the native kernel must run."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritongemm.core import moduli
from tritongemm.core.layout import Layout
from tritongemm.core.problem import INT32_MAX, Problem
from tritongemm.device.ptx.pdl import pdl_launch_dependents, pdl_wait
from tritongemm.device.views import View
from tritongemm.kernels.common.binding import bind_view
from tritongemm.runtime.launch import Launch
from tritongemm.runtime.recording import allocate

_CHUNK = tl.constexpr(8192)  # a panel has a whole number of these
_EVERYTHING = tl.constexpr(INT32_MAX)
_bind_flat = bind_view(Layout(torch.int32, 1, 1, (), 0, 1))


class Verdict(NamedTuple):
    """What the guard leaves on the GPU for the later kernels."""

    moduli: torch.Tensor  # their count, or 0. It is the int8 GEMMs' `Arguments.limit`
    native: torch.Tensor  # the native GEMM's limit: all of it, or 0
    # The basis's bits; then each modulus, the weight of the upper part by it, and its reciprocal.
    divisors: torch.Tensor
    weights: torch.Tensor  # the period's head, tail and reciprocal; then each head and tail


@triton.jit
def find_least(products: View, least: tl.tensor, PDL: tl.constexpr) -> None:
    places = tl.program_id(0).to(tl.int64) * _CHUNK + tl.arange(0, _CHUNK)
    pdl_wait(PDL)
    found = tl.min(tl.load(products.base + places))
    pdl_launch_dependents(PDL)
    tl.atomic_min(least, found, sem="relaxed")


@triton.jit(do_not_specialize=("most",))
def decide(
    least: View, count: tl.tensor, native: tl.tensor, divisors: tl.tensor, weights: tl.tensor,
    threshold: tl.float64, most: tl.tensor,
    FEWEST: tl.constexpr, MOST: tl.constexpr, BITS: tl.constexpr, DIVISORS: tl.constexpr,
    WEIGHTS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program writes a `Verdict`. Tables from the host could not be made in graph capture."""
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    found, needed = tl.load(least.base).to(tl.float64), tl.cast(0, tl.int32)
    for each in tl.static_range(MOST, FEWEST - 1, -1):
        suffices = found * 2.0 ** BITS[each] >= tl.full((), threshold, tl.float64)
        needed = tl.where(suffices & (each <= most), each, needed)
    tl.store(count, needed)
    tl.store(native, tl.where(needed == 0, _EVERYTHING, 0))
    for i in tl.static_range(3 * MOST):
        tl.store(divisors + 1 + i, tl.full((), DIVISORS[i], divisors.dtype.element_ty))
    for each in tl.static_range(FEWEST, MOST + 1):
        if needed == each:
            tl.store(divisors, BITS[each])
            for i in tl.static_range(3 + 2 * each):
                tl.store(weights + i, tl.full((), WEIGHTS[each][i], tl.float64))


def _weights(count: int) -> tuple[float, ...]:
    _, weights, period = moduli.basis(count)
    return *period, 1 / period.head, *(part for weight in weights for part in weight)


def prepare_least(
    problem: Problem, products: Layout
) -> Callable[[torch.Tensor, torch.Tensor], None]:
    """Gives a function that lowers an int32 to the least of a panel's products."""
    programs = products.rows * products.columns // _CHUNK.value
    launch = Launch(find_least, problem.gpu, programs, [_bind_flat], num_warps=8)
    return lambda panel, least: launch((panel,), least)


def prepare(problem: Problem, most: int) -> Callable[[torch.Tensor], Verdict]:
    """Gives a function of the least product of magnitudes."""
    dtype, form = problem.a.dtype, moduli.FORMATS[problem.a.dtype]
    counts = [max(count, form.fewest) for count in range(form.most + 1)]
    divisors = [(x, 2**form.cut % x, 1 / x) for x in moduli.MODULI[: form.most]]
    launch = Launch(
        decide, problem.gpu, 1, [_bind_flat],
        threshold=moduli.threshold(dtype, problem.k), most=most, FEWEST=form.fewest, MOST=form.most,
        BITS=tuple(moduli.basis(count).bits for count in counts), DIVISORS=sum(divisors, ()),
        WEIGHTS=tuple(map(_weights, counts)), num_warps=1,
    )  # fmt: skip

    def run(least: torch.Tensor) -> Verdict:
        verdict = Verdict(
            moduli=allocate(least, (1,), torch.int32),
            native=allocate(least, (1,), torch.int32),
            divisors=allocate(least, (1 + 3 * form.most,), dtype),
            weights=allocate(least, (3 + 2 * form.most,), torch.float64),
        )
        launch((least,), *verdict)
        return verdict

    return run
