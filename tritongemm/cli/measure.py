"""Checks one case, and times it beside its peers."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from tritongemm import reference
from tritongemm.cli import cublas, timing
from tritongemm.cli.cases import Case
from tritongemm.hardware import gpu_of
from tritongemm.ops.dense import gemm, last_tile

Product = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

_CHECKED_ROWS = 256
_MAX_INPUT_SETS = 256


class Measurement(NamedTuple):
    case: Case
    tile: str
    error: float  # in allowances: above 1 is wrong
    microseconds: float
    peers: dict[str, float]  # microseconds; the first is eager torch

    @property
    def peer(self) -> str | None:
        return min(self.peers, key=self.peers.__getitem__, default=None)

    @property
    def ratio(self) -> float:
        """The fastest peer's time over ours."""
        return min(self.peers.values(), default=math.nan) / self.microseconds


def _peers(case: Case, bias: torch.Tensor | None) -> dict[str, Product]:
    aligned = case.n % 8 == case.k % 8 == 0 and (case.layout[0] == "n" or case.m % 8 == 0)
    if case.dtype == torch.int8:
        peers: dict[str, Product] = {}
        if case.batch == 1 and case.m > 16 and case.layout[0] == "n" and aligned:
            peers["torch._int_mm"] = torch._int_mm
        if case.batch == 1 and case.layout == "nt" and case.n % 4 == case.k % 4 == 0:
            peers["cublasGemmEx"] = cublas.int8_matmul
        return peers

    def eager(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return torch.matmul(a, b) if bias is None else F.gelu(F.linear(a, b.mT, bias))

    if bias is None and aligned:  # compiling would have nothing to fuse or to pad
        return {"torch": eager}
    torch.compiler.reset()  # past a few shapes it would give up and run eagerly
    return {"torch": eager, "torch.compile": torch.compile(eager, dynamic=False)}


@contextlib.contextmanager
def _torch_precision(precision: str | None) -> Iterator[None]:
    """torch has no TF32x3, which stands in for full float32 and is timed against that."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32" if precision == "tf32" else "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before


def input_sets(case: Case) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Enough operands that, taken in turns, none is still in L2."""
    input_bytes = case.batch * (case.m + case.n) * case.k * case.dtype.itemsize
    sets = math.ceil(3 * gpu_of(torch.device("cuda")).l2_bytes / input_bytes)
    return [case.operands("cuda") for _ in range(min(sets, _MAX_INPUT_SETS))]


def measure(case: Case, rounds: int = timing.ROUNDS) -> Measurement:
    inputs = input_sets(case)
    options: dict[str, Any] = {"precision": case.precision}
    if case.bias_gelu:
        options.update(bias=case.random(case.n, device="cuda"), activation="gelu")
    ours: Product = functools.partial(gemm, **options)

    contenders = {"ours": ours, **_peers(case, options.get("bias"))}
    calls = {name: [functools.partial(f, *x) for x in inputs] for name, f in contenders.items()}
    with _torch_precision(case.precision):
        times = (timing.race if case.graphed else timing.race_plain_calls)(calls, rounds)

    a, b = inputs[-1]
    rows = torch.linspace(0, case.m - 1, _CHECKED_ROWS, dtype=torch.float64).long().unique().cuda()
    error = reference.error_ratio(ours(a, b)[..., rows, :], a[..., rows, :], b, **options)
    return Measurement(case, str(last_tile(a, b, **options)), error, times.pop("ours"), times)
