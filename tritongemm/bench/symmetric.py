"""The `syrk` suite: Gram matrices, and Muon's Newton-Schulz steps, beside torch's full products."""

import functools
from typing import Any, NamedTuple

import torch

from tritongemm.bench import timing
from tritongemm.bench.cases import TYPES, random
from tritongemm.bench.measurement import Measurement, count_input_sets, judge_rows
from tritongemm.ops.dense.api import gemm
from tritongemm.ops.explain.api import explain
from tritongemm.ops.syrk.api import syrk
from tritongemm.testing import accuracy

Tensor = torch.Tensor

_CHECKED_EVERY = 17  # rows. A prime, so that they fall on every row of a tile
_STEPS = 5
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315  # Muon's polynomial


class Gram(NamedTuple):
    type: str
    n: int
    k: int
    transposed: bool = False

    def __str__(self) -> str:
        return f"{self.type} {self.n}x{self.k}{', transposed' * self.transposed}"

    @property
    def operations(self) -> int:
        return self.n * (self.n + 1) * self.k


class NewtonSchulz(NamedTuple):
    rows: int
    columns: int

    def __str__(self) -> str:
        return f"{_STEPS} Newton-Schulz steps, bf16 {self.rows}x{self.columns}"

    @property
    def operations(self) -> int:
        return _STEPS * self.rows**2 * (3 * self.columns + self.rows)


SYRK_SUITE: dict[str, list[Any]] = {
    "syrk": [Gram(kind, side, side) for kind in ("bf16", "fp64") for side in (4096, 8192)],
    "syrk, other shapes": [
        Gram("bf16", 2048, 2048),
        Gram("bf16", 5120, 1280),
        Gram("bf16", 3072, 16384, transposed=True),
        Gram("fp32", 4096, 4096),
        Gram("fp64", 8192, 256),
        Gram("fp64", 512, 2**16, transposed=True),
    ],
    "Muon": [NewtonSchulz(4096, 4096), NewtonSchulz(4096, 14336)],
}


def _inputs(dtype: torch.dtype, rows: int, columns: int) -> list[Any]:
    count = count_input_sets(rows * columns * dtype.itemsize)
    return [random(dtype, rows, columns, device="cuda") for _ in range(count)]


def _gram_error(got: Tensor, a: Tensor) -> float:
    """The usual allowance suits sums that cancel. On the diagonal, the error grows with K."""
    squares, k = a.double().square().sum(1), a.shape[1]
    summed = torch.promote_types(a.dtype, torch.float32)
    # Roundings to nearest add up as a random walk. A tensor core truncates 16-bit products' sums.
    roundings = k**0.5 if a.dtype == summed else k / 2
    allowed = (roundings * torch.finfo(summed).eps + torch.finfo(a.dtype).eps / 2) * squares
    of_diagonal = ((got.diagonal() - squares).abs() / allowed).nan_to_num(torch.inf).max().item()
    rows = torch.arange(len(a), device=a.device) % _CHECKED_EVERY == 0
    return max(of_diagonal, judge_rows(a.dtype, a[rows], a[~rows].T)(got[rows][:, ~rows]))


def measure_gram(case: Gram, rounds: int = timing.ROUNDS) -> Measurement:
    dtype, _ = TYPES[case.type]
    if case.transposed:
        inputs = [a.T for a in _inputs(dtype, case.k, case.n)]
    else:
        inputs = _inputs(dtype, case.n, case.k)
    calls = {
        "ours": [functools.partial(syrk, a) for a in inputs],
        "torch": [functools.partial(torch.matmul, a, a.T) for a in inputs],
    }
    times, got = timing.time_in_graphs(calls, rounds), syrk(a := inputs[-1])
    error = _gram_error(got, a) if torch.equal(got, got.T) else float("inf")
    return Measurement(case, str(explain(a, of=syrk).config), error, times.pop("ours"), times)


def _our_step(x: Tensor) -> Tensor:
    gram = syrk(x)
    return gemm(syrk(gram, gram, alpha=_QUINTIC, beta=_CUBIC), x, x, beta=_LINEAR)


def _torch_step(x: Tensor) -> Tensor:
    gram = x @ x.T
    update = torch.addmm(gram, gram, gram, alpha=_QUINTIC, beta=_CUBIC)
    return torch.addmm(x, update, x, beta=_LINEAR)


def _unfused_step(x: Tensor) -> Tensor:
    gram = x @ x.T
    return _LINEAR * x + (_CUBIC * gram + _QUINTIC * (gram @ gram)) @ x


def _steps(step: Any, x: Tensor) -> Tensor:
    for _ in range(_STEPS):
        x = step(x)
    return x


def measure_newton_schulz(case: NewtonSchulz, rounds: int = timing.ROUNDS) -> Measurement:
    inputs = [x / x.norm() for x in _inputs(torch.bfloat16, *case)]
    torch.compiler.reset()
    steps = {
        "ours": _our_step,
        "torch": _torch_step,
        "torch.compile": torch.compile(_torch_step, dynamic=False),
        "torch.compile, no addmm": torch.compile(_unfused_step, dynamic=False),
    }
    calls = {
        name: [functools.partial(_steps, step, x) for x in inputs] for name, step in steps.items()
    }
    times, x = timing.time_in_graphs(calls, rounds), calls["ours"][0]()
    # The steps amplify rounding, so this checks one. By now all of its terms are of a size.
    error = accuracy.layer_error_ratio(_our_step(x), _torch_step(x.double()), x.dtype)
    return Measurement(case, str(explain(x, of=syrk).config), error, times.pop("ours"), times)
