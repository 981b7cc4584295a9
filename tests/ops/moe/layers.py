"""Random layers of experts, and their check against a float64 loop."""

import torch

import tritongemm as tg
from tests.activations import in_torch
from tests.support import DEVICE, random
from tritongemm.testing import accuracy, reference


def layer(tokens=9, top=2, experts=4, hidden=24, inner=16, dtype=torch.float32, **form):
    wide = inner * (2 if form.get("gated", "halves") else 1)
    tensors = {
        "x": random(tokens, hidden, dtype=dtype),
        "gate_up": random(experts, wide, hidden, dtype=dtype) / max(1, hidden) ** 0.5,
        "down": random(experts, hidden, inner, dtype=dtype) / max(1, inner) ** 0.5,
        "ids": torch.randint(max(1, experts), (tokens, top), device=DEVICE),
        "weights": random(tokens, top, dtype=torch.promote_types(dtype, torch.float32)),
    }
    if form.get("biases"):
        tensors["gate_up_bias"] = random(experts, wide, dtype=dtype)
        tensors["down_bias"] = random(experts, hidden, dtype=dtype)
    if form.get("transposed"):
        tensors |= {name: tensors[name].mT.contiguous().mT for name in ("gate_up", "down")}
    return tensors


def with_gradients(function, tensors, grad, wanted=None, **options):
    """The result, and then the gradient of each float tensor, or of those that are `wanted`."""
    wanted = wanted or [name for name, x in tensors.items() if x.is_floating_point()]
    leaves = {name: tensors[name].detach().requires_grad_() for name in wanted}
    result = function(**tensors | leaves, **options)
    if not result.requires_grad:
        return [result, *map(torch.zeros_like, leaves.values())]
    grads = torch.autograd.grad(
        result, [*leaves.values()], grad.to(result.dtype), materialize_grads=True
    )
    return [result, *grads]


def check(tensors, function=tg.moe, wanted=None, config=None, **options):
    dtype, grad = tensors["x"].dtype, random(*tensors["x"].shape, dtype=tensors["x"].dtype)
    got = with_gradients(function, tensors, grad, wanted, config=config, **options)
    wide = {name: x.double() if x.is_floating_point() else x for name, x in tensors.items()}
    exact = with_gradients(reference.moe, wide, grad, wanted, **in_torch(options))
    assert got[0].dtype == dtype
    for ours, right in zip(got, exact, strict=True):
        assert accuracy.layer_error_ratio(ours, right, dtype) <= 1
    with torch.no_grad():
        result = function(**tensors, config=config, **options)
    assert accuracy.layer_error_ratio(result, exact[0], dtype) <= 1
    return got
