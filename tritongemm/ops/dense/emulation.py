"""A float64 GEMM as exact int8 ones, by the Ozaki scheme II, wherever the data allows it.

The moduli are the batch axis of one int8 GEMM, whose epilogue reduces by them. docs/fp64.md has the
arithmetic.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch

from tritongemm.autotune import cost_model
from tritongemm.autotune.selector import is_capturing
from tritongemm.core import moduli, symbolic
from tritongemm.core.layout import Layout
from tritongemm.core.problem import Arguments, EpilogueInputs, OperandTensors, Problem
from tritongemm.core.rounding import round_up
from tritongemm.kernels.dispatch.tuned import TunedGemm
from tritongemm.kernels.emulation import norms, recombine, residues
from tritongemm.ops.dense import emulation_panels
from tritongemm.ops.dense.emulation_panels import Panel
from tritongemm.runtime import recording

Buffers = Sequence[torch.Tensor]
Found = TypeVar("Found")
# Takes the call, both operands' squared norms, and a panel's three buffers.
Pass = Callable[[Arguments, Buffers, Buffers], Found]

# Any part of K bounds |a| @ |b| from below, and a long K leaves bits to spare.
_SAMPLED_SHARE, _SHORTEST_SAMPLE = 8, 2048


class _ByteGemm:
    """Turns panels of a and b into int8 and multiplies them. With no moduli it takes magnitudes."""

    def __init__(self, problem: Problem, panel: Panel, bits: Sequence[int], count: int) -> None:
        batch, dtype = (count or 1,), torch.uint8 if count else torch.int32
        a, b = (Layout.dense(torch.int8, batch, lines, panel.k) for lines in (panel.m, panel.n))
        self.out = Layout.dense(dtype, batch, panel.m, panel.n)
        inner = Problem(problem.gpu, batch, a, b, self.out, "ieee", torch.int32, modular=count > 0)
        self._problem, self._panel = problem, panel
        self._k_starts = range(0, problem.k, panel.k) if count else range(1)
        a_bits, b_bits = bits
        self._convert_a = residues.prepare(problem, problem.a, a, a_bits, count)
        self._convert_b = residues.prepare(problem, problem.b, b, b_bits, count)
        self._first = TunedGemm(inner, None)
        self._later = TunedGemm(inner._replace(epilogue=EpilogueInputs(c=self.out)), None)

    def panels(
        self, call: Arguments, squares: Buffers, buffers: Buffers
    ) -> Iterator[tuple[torch.Tensor, int, int, int]]:
        """Yields each panel's product, which the next overwrites, with its matrix and corner."""
        (a, b, product), (a_squares, b_squares) = buffers, squares
        product = product.view(self.out.dtype)
        first = Arguments(OperandTensors(a), OperandTensors(b), product)
        later = first._replace(epilogue=EpilogueInputs(c=product))
        for matrix, left, top in self._panel.corners(self._problem):
            for k in self._k_starts:
                if top == 0 or len(self._k_starts) > 1:
                    self._convert_b((call.b.data, b_squares, b), matrix, left, k)
                self._convert_a((call.a.data, a_squares, a), matrix, top, k)
                (self._later if k else self._first).run(later if k else first)
            yield product, matrix, top, left


def _guard(problem: Problem, panel: Panel) -> Pass[int | None]:
    """Finds the fewest moduli that keep the bound. That waits for the GPU."""
    sample = round_up(max(_SHORTEST_SAMPLE, problem.k // _SAMPLED_SHARE), residues.BLOCK.value)
    bits = moduli.magnitude_bits(problem.k)
    magnitudes = _ByteGemm(problem, panel._replace(k=min(panel.k, sample)), (bits, bits), 0)

    def run(call: Arguments, squares: Buffers, buffers: Buffers) -> int | None:
        products = magnitudes.panels(call, squares, buffers)
        minima = [product[: panel.m * panel.n].min() for product, *_ in products]
        every = torch.cat(list(squares))
        in_range = (every == 0) | (every == every.clamp(*moduli.SQUARED_NORMS))  # NaN is not
        least = torch.stack(minima).min() * in_range.all()
        return moduli.count_needed(problem.k, least.item())

    return run


def _multiplier(problem: Problem, panel: Panel, count: int) -> Pass[None]:
    basis = moduli.basis(count)
    modular = _ByteGemm(problem, panel, (basis.a_bits, basis.b_bits), count)
    finish = recombine.prepare(problem, modular.out, count)

    def run(call: Arguments, squares: Buffers, buffers: Buffers) -> None:
        for product, *corner in modular.panels(call, squares, buffers):
            finish(call, (product, *squares), *corner)

    return run


class Emulation:
    """Stands in for a native `TunedGemm`, and runs that wherever emulation cannot do better."""

    def __init__(self, native: TunedGemm, problem: Problem, most_moduli: int) -> None:
        self.problem, self.choice, self.most_moduli = problem, native.choice, most_moduli
        self._native = native
        self._a_norms, self._b_norms = (norms.prepare(problem, x) for x in (problem.a, problem.b))
        self._guard = functools.cache(functools.partial(_guard, problem))
        self._multiplier = functools.cache(functools.partial(_multiplier, problem))

    def run(self, call: Arguments) -> None:
        recording.refuse()  # the operands' values decide what is launched
        if is_capturing() or not self._emulate(call):
            self._native.run(call)

    def _emulate(self, call: Arguments) -> bool:
        """Gives False, with nothing written, if the native kernel must run."""
        squares = self._a_norms(call.a.data), self._b_norms(call.b.data)
        if not (room := emulation_panels.allocate(self.problem, self.most_moduli, call.out.device)):
            return False
        panel, buffers = room
        count = self._guard(panel)(call, squares, buffers)
        if count is None or count > self.most_moduli:
            return False
        self._multiplier(panel, count)(call, squares, buffers)
        return True


def emulating(native: TunedGemm) -> TunedGemm | Emulation:
    """Wraps a GEMM in `Emulation`, unless it is too small to gain.

    Batch-invariant mode stays native, since every row has a say in the count of moduli.
    """
    problem = symbolic.specialized(native.problem)
    if not problem or problem.invariant:
        return native
    most = cost_model.most_moduli(problem)
    return Emulation(native, problem, most) if most >= moduli.FEWEST else native
