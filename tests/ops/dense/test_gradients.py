import pytest
import torch

import tritongemm as tg
from tests.support import ones, random
from tritongemm.kernels.dispatch import whole_gemm
from tritongemm.testing import reference


def assert_same_gradients(inputs, **options):
    inputs = {
        name: random(*shape, dtype=torch.float64).requires_grad_() for name, shape in inputs.items()
    }
    got, expected = tg.gemm(**inputs, **options), reference.gemm(**inputs, **options)
    weights = torch.randn_like(expected)
    ours, exact = (torch.autograd.grad(y, list(inputs.values()), weights) for y in (got, expected))
    torch.testing.assert_close(ours, exact, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((3,), (3,)),
        ((3,), (2, 3, 4)),
        ((2, 4, 3), (3,)),
        ((2, 4, 3), (3, 5)),
        ((2, 1, 4, 3), (2, 3, 5)),
    ],
    ids=str,
)
def test_product(a, b):
    assert_same_gradients({"a": a, "b": b}, alpha=0.5)


@pytest.mark.parametrize("activation", [None, "gelu"])
def test_epilogue(activation):
    shapes = {
        "a": (2, 4, 3),
        "b": (3, 5),
        "c": (4, 5),
        "a_scale": (4,),
        "b_scale": (),
        "bias": (5,),
    }
    assert_same_gradients(shapes, alpha=0.5, beta=2, activation=activation)


def test_a_summed_loss_delivers_a_broadcast_gradient():
    a = ones(4, 3, dtype=torch.float16).requires_grad_()
    tg.matmul(a, ones(3, 5, dtype=torch.float16), out_dtype=torch.float32).sum().backward()
    assert a.grad.dtype == torch.float16
    assert (a.grad == 5).all()


def test_scales_of_an_integer_product():
    scale = ones(5).requires_grad_()
    tg.gemm(
        ones(4, 3, dtype=torch.int8), ones(3, 5, dtype=torch.int8), b_scale=scale
    ).sum().backward()
    assert (scale.grad == 12).all()


def test_overwriting_a_saved_tensor_makes_backward_raise():
    x, saved = ones(2, 2).requires_grad_(), ones(2, 2)
    loss = (x * saved).sum()
    tg.matmul(ones(2, 2), ones(2, 2), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inside_a_compiled_function():
    def layer(gemm, x, w):
        return gemm(2 * x, w, bias=w[0], alpha=0.5, activation="silu").square().sum()

    compiled = torch.compile(layer, backend="aot_eager", dynamic=False)
    w = random(16, 8, dtype=torch.float64).requires_grad_()
    for m in range(1, 12):  # more shapes than Dynamo is willing to compile
        x = random(m, 16, dtype=torch.float64)
        got, expected = compiled(tg.gemm, x, w), layer(reference.gemm, x, w)
        torch.testing.assert_close(got, expected)
        torch.testing.assert_close(*(torch.autograd.grad(y, w) for y in (got, expected)))


@pytest.mark.parametrize("multiply", [tg.matmul, tg.gemm, tg.gather_scatter_gemm, tg.gather_k_gemm])
def test_a_call_that_records_gradients_is_prepared_once(cold_cache, monkeypatch, multiply):
    ran, prepare = [], whole_gemm.prepare
    monkeypatch.setattr(whole_gemm, "prepare", lambda p, t: ran.append(t) or prepare(p, t))
    multiply(ones(2, 3).requires_grad_(), ones(3, 4))
    assert len(ran) == 1
