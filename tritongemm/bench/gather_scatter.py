"""Checks one gather-scatter case, and measures its time and memory beside torch's."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from tritongemm.bench import timing
from tritongemm.bench.gather_scatter_cases import GatherScatterCase, Workload
from tritongemm.bench.measurement import Measurement, count_input_sets, peak_bytes
from tritongemm.ops.explain.api import explain
from tritongemm.runtime.torch_internals import keeping_saved_tensors
from tritongemm.testing import accuracy, reference

Form = Callable[..., torch.Tensor]


def _ours(work: Workload, operation: Form | None = None) -> Form:
    """As a function of the values. The reference takes no `unique`."""
    others = {k: x for k, x in work.others.items() if not operation or k != "unique"}
    return lambda *values: (operation or work.operation)(
        **dict(zip(work.values, values, strict=True)), **others
    )


def _forms(work: Workload) -> dict[str, Form]:
    compiled = {
        f"compiled {name}": torch.compile(form, dynamic=False) for name, form in work.forms.items()
    }
    return {"ours": _ours(work), **work.forms, **compiled}


def _backward(form: Form, values: Any, grad: torch.Tensor) -> Callable[[], Any]:
    leaves = [value.detach().requires_grad_() for value in values]
    result = functools.cache(lambda: form(*leaves))  # late: a backward runs on its forward's stream
    return lambda: torch.autograd.grad(result(), leaves, grad, retain_graph=True)


def _error(work: Workload) -> float:
    arguments = {name: x for name, x in work.arguments.items() if name != "unique"}
    exact = getattr(reference, work.operation.__name__)
    judge = accuracy.judge(work.values["a"].dtype, operation=exact, **arguments)
    return judge(_ours(work)(*work.values.values()))


def _gradient_error(work: Workload, grad: torch.Tensor) -> float:
    """The allowance is two roundings of each gradient's largest element."""
    exact, values = _ours(work, reference.gather_scatter_gemm), work.values.values()
    wanted = _backward(exact, [value.double() for value in values], grad.double())()
    pairs = zip(_backward(_ours(work), values, grad)(), wanted, strict=True)
    worst = torch.stack([(got - right).abs().max() / right.abs().max() for got, right in pairs])
    return worst.max().nan_to_num(math.inf).item() / torch.finfo(grad.dtype).eps


def measure_gather_scatter(case: GatherScatterCase, rounds: int = timing.ROUNDS) -> Measurement:
    torch.compiler.reset()
    first = case.draw()
    sets = count_input_sets(first.values["a"].nbytes + first.values["b"].nbytes)
    calls: dict[str, list[Callable[[], object]]] = {}
    grad = torch.randn_like(_ours(first)(*first.values.values())) if case.backward else None
    for work in (first, *(case.draw() for _ in range(sets - 1))):
        for name, form in _forms(work).items():
            values = work.values.values()
            call = (
                functools.partial(form, *values) if grad is None else _backward(form, values, grad)
            )
            calls.setdefault(name, []).append(call)

    with keeping_saved_tensors():
        times = timing.time_in_graphs(calls, rounds)
    memory = {name: peak_bytes(each[0]) for name, each in calls.items()}
    error = _error(first) if grad is None else _gradient_error(first, grad)
    tile = "" if case.backward else str(explain(**first.arguments).config)
    ours, eager = times.pop("ours"), min(first.forms, key=times.__getitem__)
    return Measurement(case, tile, error, ours, {eager: times[eager], **times}, memory)
