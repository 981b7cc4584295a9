"""`gather_scatter_gemm` with an activation or a gate, and its gradients."""

import pytest
import torch

import tritongemm as tg
from tests.activations import CLAMPED_SWIGLU, SQUARED_RELU, in_torch
from tests.support import DEVICE, deterministic_algorithms, random
from tritongemm.testing import reference

FORMS = [
    {"activation": "silu", "gated": "halves"},
    {"activation": CLAMPED_SWIGLU, "gated": "interleaved"},
    {"activation": SQUARED_RELU},
]


def _index(*values):
    return torch.tensor(values, device=DEVICE)


def _placements(n):
    grouped = {"a_rows": _index(2, 0, -1, 3, 3, 1), "offsets": _index(2, 2, 5)}
    scattered = {"out_rows": _index(1, 1, 0, -1, 4, 2), "row_weights": random(6).double()}
    return [
        grouped,
        grouped | scattered | {"c": random(5, n).double(), "beta": 0.5},
        {"b_cols": torch.randperm(12, device=DEVICE), "c": random(4, n).double()},
        grouped | {"out_cols": torch.arange(n, device=DEVICE) // 2, "out_shape": (6, 7)},
    ]


def _results(function, named):
    floats = [x for x in named.values() if isinstance(x, torch.Tensor) and x.is_floating_point()]
    result = function(
        **named
        | {name: x.requires_grad_() for name, x in named.items() if any(x is y for y in floats)}
    )
    return result, torch.autograd.grad(result.sin().sum(), floats)


def _check(form, placement, function=tg.gather_scatter_gemm):
    named = _placements(6 if "gated" in form else 12)[placement]
    groups = (3,) * ("offsets" in named)
    shapes = {"a": (4, 5), "b": (*groups, 5, 12), "bias": (*groups, 12)}
    named |= {name: random(*shape, dtype=torch.float64) for name, shape in shapes.items()}
    expected = _results(reference.gather_scatter_gemm, named | in_torch(form))
    torch.testing.assert_close(_results(function, named | form), expected)


@pytest.mark.parametrize("placement", range(4))
@pytest.mark.parametrize("form", FORMS, ids=["halves", "interleaved", "no gate"])
def test_results_and_gradients(form, placement):
    _check(form, placement)


def test_a_materialized_product():
    with deterministic_algorithms():
        _check(FORMS[0], 1)


@pytest.mark.each_torch
def test_compiled():
    _check(FORMS[1], 1, torch.compile(tg.gather_scatter_gemm, fullgraph=True, backend="aot_eager"))


def test_int8_gives_floats():
    a, b, rows = random(4, 32, dtype=torch.int8), random(32, 8, dtype=torch.int8), _index(3, 0)
    exact = reference.gather_scatter_gemm(a, b, a_rows=rows, gated="halves")
    torch.testing.assert_close(
        tg.gather_scatter_gemm(a, b, a_rows=rows, gated="halves"), exact.float()
    )
