"""The `moe` suite: whole bfloat16 layers of experts, and a dense gated MLP."""

import functools
import gc
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F

from tritongemm.bench import timing
from tritongemm.bench.measurement import Measurement
from tritongemm.ops.dense.api import gemm, matmul
from tritongemm.ops.moe.api import moe
from tritongemm.testing import accuracy, reference

Tensor = torch.Tensor
Form = Callable[..., Tensor]

_DECODING_ROUTINGS = 8  # in turn, so that the experts that are hit are not in L2


class MoeCase(NamedTuple):
    tokens: int
    top: int
    experts: int  # with one, it is a dense MLP
    hidden: int
    inner: int
    skewed: bool = False
    mode: Literal["forward", "with backward", "without a graph"] = "forward"

    def __str__(self) -> str:
        routing = f"{self.top} of {self.experts}" if self.experts > 1 else "dense"
        return (
            f"{self.tokens} tokens, {routing}, {self.hidden}x{self.inner}"
            + ", skewed" * self.skewed
        )

    @property
    def operations(self) -> int:
        passes = 3 if self.mode == "with backward" else 1
        return passes * 6 * self.tokens * self.top * self.hidden * self.inner

    def weights(self) -> list[Tensor]:
        shapes = (2 * self.inner, self.hidden), (self.hidden, self.inner)
        return [_normal(self.experts, *shape).mul_(shape[1] ** -0.5) for shape in shapes]

    def routing(self) -> list[Tensor]:
        """Skewed, an expert's chance is inversely proportional to its rank."""
        ranks = 1 + torch.randperm(self.experts, device="cuda")
        noise = -torch.empty(self.tokens, self.experts, device="cuda").exponential_().log()
        scores, ids = (noise - self.skewed * ranks.log()).topk(self.top)
        return [ids, scores.softmax(-1).bfloat16()]


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def _swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def _grouped_mm(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    top, experts = ids.shape[1], torch.arange(len(down), device=x.device)
    sorted_ids, order = ids.flatten().sort()
    offsets = torch.searchsorted(sorted_ids, experts, right=True, out_int32=True)
    hidden = _swiglu(F.grouped_mm(x[order // top], gate_up.mT, offs=offsets))
    rows = F.grouped_mm(hidden, down.mT, offs=offsets)
    inverse = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=x.device))
    return (rows[inverse].view(len(x), top, -1) * weights[..., None]).sum(1)


def _our_mlp(x: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    return matmul(gemm(x, gate_up.T, activation="silu", gated="halves"), down.T)


def _mlp(x: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    return _swiglu(x @ gate_up.T) @ down.T


def forms(case: MoeCase) -> dict[str, Form]:
    name, ours, theirs = (
        ("grouped_mm", moe, _grouped_mm) if case.experts > 1 else ("torch", _our_mlp, _mlp)
    )
    return {"ours": ours, name: theirs, f"compiled {name}": torch.compile(theirs, dynamic=False)}


def input_sets(case: MoeCase) -> list[list[Tensor]]:
    x, weights = _normal(case.tokens, case.hidden), case.weights()
    if case.experts == 1:
        sets = [[x, *(each[0] for each in weights)]]
    else:
        count = _DECODING_ROUTINGS if case.tokens <= 64 else 1
        sets = [[x, *weights, *case.routing()] for _ in range(count)]
    return sets


def _leaves(inputs: Sequence[Tensor]) -> list[Tensor]:
    return [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]


def run(form: Form, inputs: Sequence[Tensor], grad: Tensor | None) -> Sequence[Tensor]:
    """The result, and with `grad` the gradient of each float input."""
    if grad is None:
        return [form(*inputs)]
    result = form(*(leaves := _leaves(inputs)))
    floats = [x for x in leaves if x.requires_grad]
    return [result, *torch.autograd.grad(result, floats, grad.to(result.dtype))]


def _error(case: MoeCase, ours: Form, inputs: Sequence[Tensor], grad: Tensor | None) -> float:
    wide = [x.double() if x.is_floating_point() else x for x in inputs]
    exact = run(reference.moe if case.experts > 1 else _mlp, wide, grad)
    pairs = zip(run(ours, inputs, grad), exact, strict=True)
    return max(accuracy.layer_error_ratio(got, right, torch.bfloat16) for got, right in pairs)


def _kept_bytes(form: Form, inputs: Sequence[Tensor]) -> int:
    """What stays allocated for backward, beside the inputs and the result."""
    before = torch.cuda.memory_allocated()
    result = form(*_leaves(inputs))
    return torch.cuda.memory_allocated() - before - result.nbytes


def measure_moe(case: MoeCase, rounds: int = timing.ROUNDS) -> Measurement:
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()  # which no capture can do
    sets, named = input_sets(case), forms(case)
    grad = _normal(case.tokens, case.hidden) if case.mode == "with backward" else None
    calls: dict[str, Any] = {
        name: [functools.partial(run, form, inputs, grad) for inputs in sets]
        for name, form in named.items()
    }
    if case.mode == "without a graph":
        times = timing.time_plain_calls({name: 10 * each for name, each in calls.items()}, rounds)
    else:
        times = timing.time_in_graphs(calls, rounds)
    kept = None if grad is None else {name: _kept_bytes(x, sets[0]) for name, x in named.items()}
    error = _error(case, named["ours"], sets[0], grad)
    return Measurement(case, "", error, times.pop("ours"), times, kept)


_SMALL_EXPERTS = (8, 128, 2048, 768)
_LAYERS = [
    MoeCase(*sizes, skewed=skewed)
    for sizes in (
        (8192, *_SMALL_EXPERTS),
        (16384, 4, 32, 2880, 2880),
        (4096, 2, 8, 4096, 14336),
        (24576, 8, 128, 1536, 256),
    )
    for skewed in (False, True)
]
_DECODING = [MoeCase(tokens, *_SMALL_EXPERTS) for tokens in (1, 16, 64)]
_DENSE = MoeCase(8192, 1, 1, 4096, 14336)

MOE_SUITE = {
    "layers, forward": _LAYERS,
    "layers, with backward": [case._replace(mode="with backward") for case in _LAYERS],
    "decoding, in a graph": _DECODING,
    "decoding, without a graph": [case._replace(mode="without a graph") for case in _DECODING],
    "dense MLP, forward": [_DENSE],
    "dense MLP, with backward": [_DENSE._replace(mode="with backward")],
}
