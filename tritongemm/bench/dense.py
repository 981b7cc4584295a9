"""Checks one dense case, and times it beside torch and cuBLAS."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from tritongemm.bench import cublas, timing
from tritongemm.bench.cases import Case, random
from tritongemm.bench.measurement import Measurement, input_sets, judge_rows, peak_bytes
from tritongemm.core.invariance import batch_invariant
from tritongemm.formats.tensor import plain
from tritongemm.ops.common.tensor_info import Operand
from tritongemm.ops.common.type_rules import is_integer_operand
from tritongemm.ops.dense.api import gemm, matmul
from tritongemm.ops.explain.api import explain
from tritongemm.runtime import torch_internals
from tritongemm.testing import accuracy

Peer = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def _peers(case: Case, bias: torch.Tensor | None) -> dict[str, Peer]:
    aligned = case.n % 8 == case.k % 8 == 0 and (case.layout[0] == "n" or case.m % 8 == 0)
    if is_integer_operand(case.dtype):
        peers: dict[str, Peer] = {}
        if (
            torch_internals.int8_matmul
            and not case.is_packed
            and case.batch == 1
            and case.m > 16
            and case.layout[0] == "n"
            and aligned
        ):
            peers["torch._int_mm"] = torch_internals.int8_matmul
        if case.batch == 1 and case.layout == "nt" and case.n % 4 == case.k % 4 == 0:
            peers["cublasGemmEx"] = cublas.int8_matmul
        return peers

    def eager(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return torch.matmul(a, b) if bias is None else F.gelu(F.linear(a, b.mT, bias))

    pads = not (aligned or case.eager_peer or case.dtype == torch.float64)
    if bias is None and not pads:  # compiling would gain nothing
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


def _as_int8(operand: Operand) -> torch.Tensor:
    """The peers have no other integer type. For uint8 they get the same bits."""
    return plain(operand).view(torch.int8)


def measure(case: Case, rounds: int = timing.ROUNDS) -> Measurement:
    with batch_invariant() if case.invariant else contextlib.nullcontext():
        return _measure_update(case, rounds) if case.updates else _measure(case, rounds)


def _measure_update(case: Case, rounds: int) -> Measurement:
    inputs = input_sets(case)
    c = inputs[0][0].new_empty(case.m, case.n).normal_()
    ours = functools.partial(gemm, c=c, out=c, alpha=-1)
    calls = {
        name: [functools.partial(update, *x) for x in inputs]
        for name, update in (("ours", ours), ("torch", functools.partial(c.addmm_, alpha=-1)))
    }
    judge = accuracy.judge(c.dtype, *inputs[-1], c.clone(), alpha=-1)
    error, peaks = judge(calls["ours"][-1]()), {name: peak_bytes(calls[name][0]) for name in calls}
    times, plan = timing.time_in_graphs(calls, rounds), explain(*inputs[-1], c, out=c, alpha=-1)
    return Measurement(case, str(plan.config), error, times.pop("ours"), times, peaks)


def _measure(case: Case, rounds: int) -> Measurement:
    inputs = input_sets(case)
    options: dict[str, Any] = {"precision": case.precision}
    if case.bias_gelu:
        options.update(bias=random(case.dtype, case.n, device="cuda"), activation="gelu")
    operation: Callable[..., Operand] = gemm if case.bias_gelu else matmul
    ours = functools.partial(operation, out_dtype=case.out_type and case.out_dtype, **options)

    integers = is_integer_operand(case.dtype)
    theirs = [(_as_int8(a), _as_int8(b)) for a, b in inputs] if integers else inputs
    calls: dict[str, timing.Calls] = {"ours": [functools.partial(ours, *x) for x in inputs]}
    for name, peer in _peers(case, options.get("bias")).items():
        calls[name] = [functools.partial(peer, *x) for x in theirs]
    with _torch_precision(case.precision):
        times = (timing.time_in_graphs if case.graphed else timing.time_plain_calls)(calls, rounds)

    got = ours(*inputs[-1])
    error = judge_rows(got.dtype, *inputs[-1], **options)(got)
    plan = explain(*inputs[-1], out_dtype=case.out_dtype, **options)
    tile = f"{'int8, or ' * bool(plan.most_moduli)}{plan.config}"
    return Measurement(case, tile, error, times.pop("ours"), times)
