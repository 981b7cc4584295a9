"""Gradients of the indexed operations, against finite differences and against the reference's."""

from random import Random

import pytest
import torch

import tritongemm as tg
from tests.ops.gather_scatter.calls import DRAWS, check, index, mathematical, operation_of
from tests.support import DEVICE, ones, random
from tritongemm.autotune import cost_model

DOUBLE = torch.float64
each_operation = pytest.mark.parametrize("operation", DRAWS, ids=lambda f: f.__name__)


def leaves(call):
    floats = {n: x for n, x in call.items() if torch.is_tensor(x) and x.is_floating_point()}
    return {name: x.detach().requires_grad_() for name, x in floats.items()}


def gradients(operation, call, grad):
    inputs = leaves(call)
    result = operation(**call | inputs)
    found = torch.autograd.grad(result, [*inputs.values()], grad, materialize_grads=True)
    return dict(zip(inputs, found, strict=True))


def exact_gradients(operation, call, grad):
    wide = mathematical(call) | {name: x.double() for name, x in leaves(call).items()}
    return gradients(operation_of(operation), wide, grad.double())


@pytest.mark.sweep
@each_operation
@pytest.mark.parametrize("seed", range(12))
def test_random_gradients_are_the_references(operation, seed):
    rng = Random(seed)
    call = DRAWS[operation](rng, DOUBLE, [1, 3, 8, 18], [DOUBLE], wild=seed % 4 == 0)
    call["check_indices"] = False
    grad = random(*operation(**call).shape, dtype=DOUBLE)
    found, exact = gradients(operation, call, grad), exact_gradients(operation, call, grad)
    torch.testing.assert_close(found, exact, rtol=1e-12, atol=1e-12)


def everything():
    """Each argument at once, with a repeat, a -1, an empty group and a row past the last."""
    return {
        "a": random(3, 2, dtype=DOUBLE),
        "b": random(3, 2, 3, dtype=DOUBLE),
        "c": random(3, 3, dtype=DOUBLE),
        "a_rows": index([2, -1, 2, 0, 1]),
        "b_cols": index([1, 1, 0]),
        "out_rows": index([0, 0, -1, 2, 1]),
        "out_cols": index([2, 0, 2]),
        "offsets": index([2, 2, 4]),
        "row_weights": random(5, dtype=DOUBLE),
        "bias": random(3, 3, dtype=DOUBLE),
        "alpha": 0.5,
        "beta": -2,
    }


def everything_along_k():
    return {
        "a": random(2, 3, dtype=DOUBLE),
        "b": random(4, 2, dtype=DOUBLE),
        "a_cols": index([2, -1, 2, 0, 1]),
        "b_rows": index([0, 0, 3, 3, 1]),
        "offsets": index([1, 1, 4]),
        "k_weights": random(5, dtype=DOUBLE),
    }


with_everything = pytest.mark.parametrize(
    ("operation", "make"),
    [(tg.gather_scatter_gemm, everything), (tg.gather_k_gemm, everything_along_k)],
    ids=["rows", "k"],
)


@pytest.mark.sweep
@with_everything
def test_finite_differences(operation, make):
    call = make()
    inputs = leaves(call)

    def function(*values):
        return operation(**call | dict(zip(inputs, values, strict=True)))

    assert torch.autograd.gradcheck(function, [*inputs.values()], fast_mode=True, nondet_tol=1e-13)


@with_everything
def test_second_derivatives_are_the_references(operation, make):
    call = make()

    def second(function):
        inputs = leaves(call)
        loss = function(**call | inputs).sin().sum()
        first = torch.autograd.grad(loss, [*inputs.values()], create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in first), [*inputs.values()])

    expected = second(operation_of(operation))
    torch.testing.assert_close(second(operation), expected, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("product", ["up", "up, held", "down"])
@pytest.mark.sweep
def test_an_expert_layers_gradients(dtype, product, monkeypatch, cold_cache):
    monkeypatch.setattr(cost_model, "materializing_pays", lambda *_: "held" in product)
    order, offsets = tg.sort_groups(torch.randint(4, (48, 2), device=DEVICE), 4)
    call = {"b": random(4, 64, 32, dtype=dtype).mT, "offsets": offsets}
    if product != "down":
        call |= {"a": random(48, 32, dtype=dtype), "a_rows": order // 2}
    else:
        call |= {"a": random(96, 32, dtype=dtype), "out_rows": order // 2, "out_shape": (48, 64)}
        call["row_weights"] = random(96, 2)[:, 0]
    grad = torch.randn_like(check(tg.gather_scatter_gemm, **call))
    found = gradients(tg.gather_scatter_gemm, call, grad)
    for name, exact in exact_gradients(tg.gather_scatter_gemm, call, grad).items():
        assert found[name].dtype == call[name].dtype
        assert (found[name] - exact).norm() <= 4 * torch.finfo(dtype).eps * exact.norm()
    assert found["b"].stride() == call["b"].stride()


def test_a_dropped_row_has_no_gradient_whatever_it_holds():
    call = {"a": ones(3, 2), "b": ones(2, 2), "row_weights": ones(3), "out_shape": (2, 2)}
    call["a"][1], call["out_rows"] = torch.nan, index([0, -1, 1])
    found = gradients(tg.gather_scatter_gemm, call, ones(2, 2))
    assert found["a"].tolist() == [[2, 2], [0, 0], [2, 2]]
    assert found["row_weights"].tolist() == [4, 0, 4]


def test_integer_operands_pass_gradients_to_their_weights():
    call = {"a": random(5, 8, dtype=torch.int8), "b": random(8, 3, dtype=torch.int8)}
    call |= {"a_rows": index([4, 4, 0]), "row_weights": random(3), "bias": random(3)}
    grad = random(3, 3)
    exact = exact_gradients(tg.gather_scatter_gemm, call, grad)
    found = gradients(tg.gather_scatter_gemm, call, grad)
    torch.testing.assert_close(found, exact, check_dtype=False, rtol=1e-5, atol=1e-5)


def test_the_gradient_of_a_sum_has_stride_0():
    a, b = ones(3, 2).requires_grad_(), ones(2, 4).requires_grad_()
    tg.gather_scatter_gemm(a, b, a_rows=index([2, 2, 0])).sum().backward()
    assert a.grad.tolist() == [[4, 4], [0, 0], [8, 8]]
    assert b.grad.unique().tolist() == [3]


def test_out_is_refused_with_gradients():
    with pytest.raises((RuntimeError, ValueError), match="out"):
        tg.gather_scatter_gemm(ones(2, 2).requires_grad_(), ones(2, 2), out=ones(2, 2))


def test_overwriting_a_saved_tensor_fails_the_backward():
    saved = ones(2, 2)
    loss = (ones(2, 2).requires_grad_() * saved).sum()
    tg.gather_scatter_gemm(ones(2, 2), ones(2, 2), out_rows=index([1, 0]), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
