from random import Random

import pytest
import torch
import triton

import tritongemm as tg
from tests.kernel_cache import forget_kernels
from tests.support import DEVICE, forget_plans, random
from tritongemm.ops.common import plan_cache


def test_it_plans_every_count_and_leaves_the_model_alone(monkeypatch):
    model = torch.nn.Sequential(tg.nn.Linear(40, 48), tg.nn.QuantLinear(48, 56)).to(DEVICE).half()
    for module in model.modules():
        module.register_forward_pre_hook(lambda *_: pytest.fail("a hook ran"))
    forget_plans()
    tg.nn.warm_up(model, 16, backward=True)
    assert all(parameter.grad is None for parameter in model.parameters())
    monkeypatch.setattr(plan_cache, "_trace", None)
    with torch.no_grad():
        for layer in model:
            for shape in [(1, 1), (3,), (2, 7), (1, 16)]:
                layer.forward(random(*shape, layer.in_features).half())


@pytest.mark.parametrize(
    ("model", "tokens", "error", "message"),
    [
        (lambda: None, 4, TypeError, "model must be"),
        (lambda: tg.nn.Linear(4, 4), 4.0, TypeError, "tokens must be"),
        (lambda: tg.nn.Linear(4, 4), 0, ValueError, "at least 1"),
        (lambda: torch.nn.Linear(4, 4), 4, ValueError, "replace_linears"),
        (lambda: torch.nn.Sequential(tg.nn.Linear(4, 4, device="meta")), 4, ValueError, "'0'"),
    ],
)
def test_bad_arguments(model, tokens, error, message):
    with pytest.raises(error, match=message):
        tg.nn.warm_up(model(), tokens)


@pytest.mark.gpu
def test_nothing_compiles_afterwards(cold_cache, monkeypatch):
    linear = torch.nn.Linear(1024, 1024, device="cuda", dtype=torch.bfloat16)
    model = torch.nn.Sequential(
        tg.nn.Linear.from_linear(linear),
        tg.nn.QuantLinear.from_linear(linear),
        tg.nn.QuantLinear.from_linear(linear, torch.int8, activation_dtype=torch.int8),
    )
    forget_kernels(monkeypatch)
    tg.nn.warm_up(model, 300, backward=True)
    needed = []
    monkeypatch.setattr(
        triton.knobs.compilation, "listener", lambda src, **_: needed.append(src.name)
    )
    for rows in Random(0).sample(range(1, 301), 60):
        x = random(1, rows, 1024, dtype=torch.bfloat16)
        with torch.no_grad():
            model(x)
        model(x.requires_grad_()).square().sum().backward()
    assert needed == []
