"""A float32 or float64 GEMM as exact int8 ones, by the Ozaki scheme II, if the data allows it.

The moduli are the batch axis of one int8 GEMM, whose epilogue reduces by them. Both that and the
native kernel are launched, and the guard's verdict calls one of them off. So the host never waits.
docs/emulation.md has the arithmetic.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch

from tritongemm.autotune import cost_model, keys
from tritongemm.core import moduli, symbolic
from tritongemm.core.layout import Layout
from tritongemm.core.problem import (
    INT32_MAX,
    Arguments,
    EpilogueInputs,
    OperandTensors,
    Problem,
    Runner,
)
from tritongemm.core.rounding import next_power_of_2, round_up
from tritongemm.core.tile_config import TileConfig
from tritongemm.core.triangle import Triangle
from tritongemm.kernels.dispatch.tuned import TunedGemm
from tritongemm.kernels.emulation import guard, norms, recombine, residues
from tritongemm.kernels.emulation.guard import Verdict
from tritongemm.ops.dense import emulation_panels
from tritongemm.ops.dense.emulation_panels import Panel, Workspace
from tritongemm.runtime import recording

Squares = Sequence[torch.Tensor]  # both operands' squared norms


def _is_symmetric(problem: Problem) -> bool:
    return problem.triangle is not None and not problem.triangle.skew


class _ByteGemm:
    """Turns panels of a and b into int8 and multiplies them: magnitudes, or else residues."""

    def __init__(self, problem: Problem, panel: Panel, for_guard: bool) -> None:
        batch, dtype = ((1,), torch.int32) if for_guard else ((panel.moduli,), torch.uint8)
        a, b = (Layout.dense(torch.int8, batch, lines, panel.k) for lines in (panel.m, panel.n))
        self.out = Layout.dense(dtype, batch, panel.m, panel.n)
        inner = Problem(problem.gpu, batch, a, b, self.out, "ieee", torch.int32)
        self._inner = inner if for_guard else inner._replace(modular=True, limited=True)
        self._problem, self._panel = problem, panel
        self._k_starts = range(1) if for_guard else range(0, problem.k, panel.k)
        self._convert_a = residues.prepare(problem, problem.a, a, for_guard)
        self._convert_b = residues.prepare(problem, problem.b, b, for_guard)
        self._gemm = functools.cache(self._plan)

    def _plan(self, adds: bool, on_diagonal: bool) -> Runner:
        inner = self._inner._replace(epilogue=EpilogueInputs(c=self.out if adds else None))
        if on_diagonal and inner.modular:  # the guard reads all of its panel
            inner = inner._replace(triangle=Triangle("lower"))
        return TunedGemm(inner, None).run

    def panels(
        self, call: Arguments, squares: Squares, buffers: Sequence[torch.Tensor],
        verdict: Verdict | None = None,
    ) -> Iterator[tuple[int, int, int]]:  # fmt: skip
        """Yields each panel's matrix and corner, while the last buffer holds its product."""
        (a, b, product), (a_squares, b_squares), held = buffers, squares, None
        for matrix, left, top in self._panel.corners(self._problem):
            on_diagonal = self._problem.triangle is not None and top == left
            rows = b if on_diagonal and _is_symmetric(self._problem) else a
            for k in self._k_starts:
                if held != (held := (matrix, left, k)):
                    self._convert_b((call.b.data, b_squares, b), verdict, *held)
                if rows is a:
                    self._convert_a((call.a.data, a_squares, a), verdict, matrix, top, k)
                operands = OperandTensors(rows), OperandTensors(b)
                epilogue, limit = (
                    EpilogueInputs(c=product if k else None),
                    verdict and verdict.moduli,
                )
                self._gemm(k > 0, on_diagonal)(Arguments(*operands, product, epilogue, limit=limit))
            yield matrix, top, left


def _everything(like: torch.Tensor) -> torch.Tensor:
    recording.in_torch(
        torch.Tensor.fill_, x := recording.allocate(like, (1,), torch.int32), INT32_MAX
    )
    return x


def _guard(problem: Problem, panel: Panel) -> Callable[[Arguments, Squares, Workspace], Verdict]:
    sample = round_up(moduli.FORMATS[problem.a.dtype].sample(problem.k), residues.BLOCK.value)
    magnitudes = _ByteGemm(problem, panel._replace(k=min(panel.k, sample)), for_guard=True)
    lower, decide = (
        guard.prepare_least(problem, magnitudes.out),
        guard.prepare(problem, panel.moduli),
    )

    def run(call: Arguments, squares: Squares, room: Workspace) -> Verdict:
        least = _everything(call.out)
        for _ in magnitudes.panels(call, squares, (room.a, room.b, room.sums)):
            lower(room.sums, least)
        return decide(least)

    return run


def _multiplier(
    problem: Problem, panel: Panel
) -> Callable[[Arguments, Squares, Workspace, Verdict], None]:
    modular = _ByteGemm(problem, panel, for_guard=False)
    finish = recombine.prepare(problem, modular.out)

    def run(call: Arguments, squares: Squares, room: Workspace, verdict: Verdict) -> None:
        for corner in modular.panels(call, squares, (room.a, room.b, room.residues), verdict):
            finish(call, (room.residues, *squares), verdict, *corner)

    return run


class Emulation:
    """Stands in for a `TunedGemm`, and describes the native one."""

    def __init__(self, problem: Problem, config: TileConfig | None, most_moduli: int) -> None:
        # Its tiles are not timed: that would take seconds, for a kernel that seldom runs.
        self._native = TunedGemm(problem._replace(limited=True), config, deterministic=True)
        self.problem, self.choice, self.most_moduli = problem, self._native.choice, most_moduli
        self._a_norms, self._b_norms = (norms.prepare(problem, x) for x in (problem.a, problem.b))
        self._guard = functools.cache(functools.partial(_guard, problem))
        self._multiplier = functools.cache(functools.partial(_multiplier, problem))

    def run(self, call: Arguments) -> None:
        a_squares = self._a_norms(call.a.data)
        squares = (
            a_squares,
            a_squares if _is_symmetric(self.problem) else self._b_norms(call.b.data),
        )
        if not (found := emulation_panels.allocate(self.problem, self.most_moduli, call.out)):
            self._native.run(call._replace(limit=_everything(call.out)))
            return
        panel, room = found
        verdict = self._guard(panel)(call, squares, room)
        self._native.run(call._replace(limit=verdict.native))
        self._multiplier(panel)(call, squares, room, verdict)


def emulating(problem: Problem, config: TileConfig | None) -> TunedGemm | Emulation:
    """An `Emulation`, unless the product is too small to gain.

    Batch-invariant mode stays native, since every row has a say in the count of moduli.
    """
    # Asking of the largest sizes in the bucket first lets small products share a plan.
    m, n = (symbolic.bucket(keys.side_bucket, size) for size in (problem.m, problem.n))
    largest = keys.resized(
        symbolic.hint(problem), m, n, symbolic.bucket(next_power_of_2, problem.k)
    )
    fewest = moduli.FORMATS[problem.a.dtype].fewest
    if problem.k and not problem.invariant and cost_model.most_moduli(largest) >= fewest:
        problem = symbolic.specialized(problem)
        if (most := cost_model.most_moduli(problem)) >= fewest:
            return Emulation(problem, config, most)
    return TunedGemm(problem, config)
