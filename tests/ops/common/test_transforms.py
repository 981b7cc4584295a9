"""Autocast, inference mode, vmap, forward mode and higher derivatives."""

import functools
import itertools

import pytest
import torch
from torch.autograd import forward_ad

import tritongemm as tg
from tests.support import DEVICE, ones, random, tensor
from tritongemm.device.epilogue.activations import ACTIVATIONS
from tritongemm.testing import accuracy, reference

TERMS = {"a": (3, 4), "b": (4, 2), "c": (3, 2), "a_scale": (3,), "b_scale": (2,), "bias": (2,)}


def doubles(*shape):
    return random(*shape, dtype=torch.float64)


def by_position(gemm, names, **options):
    return lambda *values: gemm(**dict(zip(names, values, strict=True)), **options)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("multiply", [tg.matmul, tg.gemm, tg.gather_scatter_gemm, tg.gather_k_gemm])
def test_autocast_narrows_operands_and_not_their_gradients(multiply, dtype):
    a, b = random(3, 4).requires_grad_(), random(4, 5, dtype=torch.float16)
    with torch.autocast(DEVICE, dtype):
        result = multiply(a, b)
    assert result.dtype == dtype
    assert accuracy.error_ratio(result.detach(), a.detach().to(dtype), b.to(dtype)) <= 1
    assert torch.autograd.grad(result.sum(), a)[0].dtype == torch.float32


def test_what_autocast_leaves_alone():
    a = ones(2, 2)
    with torch.autocast(DEVICE, torch.float16):
        assert tg.matmul(a.double(), a.double()).dtype == torch.float64
        assert tg.matmul(a.char(), a.char()).dtype == torch.int32
        assert tg.matmul(a, a, precision="ieee").dtype == torch.float32
        assert (tg.matmul(a * 2**20, a, out=ones(2, 2)) == 2**21).all()


@pytest.mark.each_torch
def test_inference_mode():
    w = ones(2, 2).requires_grad_()
    with torch.inference_mode():
        x, out = ones(2, 2), ones(2, 2)
        tg.matmul(tg.matmul(x, w), w, out=out)
        tg.gather_scatter_gemm(x, w, out, out=out)
    assert (out == 6).all()


@pytest.mark.parametrize(
    ("a", "b"), list(itertools.product([(4,), (3, 4), (2, 3, 4)], [(4,), (4, 5), (2, 1, 4, 5)]))
)
def test_vmap_of_matmul(a, b):
    for axes in [(0, None), (None, -1), (-1, 0)]:
        given = [
            doubles(*shape) if axis is None else doubles(6, *shape).movedim(0, axis)
            for shape, axis in zip((a, b), axes, strict=True)
        ]
        got, expected = (torch.vmap(f, axes)(*given) for f in (tg.matmul, torch.matmul))
        torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("mapped", TERMS)
def test_vmap_over_each_term(mapped):
    given = [doubles(*(5,) * (name == mapped), *shape) for name, shape in TERMS.items()]
    axes = tuple(0 if name == mapped else None for name in TERMS)
    got, expected = (
        torch.vmap(by_position(gemm, TERMS, activation="relu"), axes)(*given)
        for gemm in (tg.gemm, reference.gemm)
    )
    torch.testing.assert_close(got, expected)


@pytest.mark.each_torch
def test_nested_vmaps_record_gradients():
    a, b = doubles(2, 3, 4).requires_grad_(), doubles(5, 4).requires_grad_()

    def gradients(matmul):
        products = torch.vmap(torch.vmap(matmul, (0, None)), (None, 0))(a, b)
        return torch.autograd.grad(products.square().sum(), (a, b))

    torch.testing.assert_close(gradients(tg.matmul), gradients(torch.matmul))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: torch.vmap(torch.func.grad(f, 1), (0, None)),
        lambda f: torch.func.hessian(f, (0, 1)),
        lambda f: lambda *x: torch.autograd.functional.hessian(f, x, vectorize=True),
    ],
    ids=["gradient of each sample", "forward over reverse", "batched backward"],
)
@pytest.mark.each_torch
def test_torch_func(transform):
    x, w = doubles(2, 3), doubles(3, 2)
    got, expected = (
        transform(lambda x, w, matmul=matmul: matmul(x, w).sin().sum())(x, w)
        for matmul in (tg.matmul, torch.matmul)
    )
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
def test_tangents_and_second_derivatives_of_every_epilogue(activation):
    values, tangents = ([doubles(*shape) for shape in TERMS.values()] for _ in range(2))

    def derivatives(gemm):
        function = by_position(gemm, TERMS, alpha=0.5, beta=2, activation=activation)
        with forward_ad.dual_level():
            result = function(*map(forward_ad.make_dual, values, tangents))
            tangent = forward_ad.unpack_dual(result).tangent
        leaves = [x.clone().requires_grad_() for x in values]
        first = torch.autograd.grad(function(*leaves).square().sum(), leaves, create_graph=True)
        return tangent, first, torch.autograd.grad(first, leaves, tangents)

    torch.testing.assert_close(derivatives(tg.gemm), derivatives(reference.gemm))


def test_a_gather_scatter_gemm_has_gradients_and_refuses_tangents():
    a = ones(2, 2)
    multiply = functools.partial(tg.gather_scatter_gemm, b=a, a_rows=tensor([1, 1], torch.int64))
    assert torch.func.grad(lambda x: multiply(x).sum())(a).tolist() == [[0, 0], [4, 4]]
    with pytest.raises(NotImplementedError, match="reverse-mode gradients only"):
        torch.func.jvp(multiply, (a,), (a,))


def test_what_backward_does_not_need_may_be_overwritten():
    x, w, residual = ones(2, 3), ones(4, 3).requires_grad_(), ones(2, 4).requires_grad_().clone()
    result = tg.gemm(x, w.T, residual)
    residual += 1
    result += 1
    (grad,) = torch.autograd.grad(result.sum(), w)
    assert (grad == 2).all()
    assert grad.is_contiguous()


def test_a_wide_bias_sums_its_gradient_wide():
    bias, a = ones(1).requires_grad_(), ones(3, 1, dtype=torch.float16)
    tg.gemm(a, a[:1], bias=bias).backward(60000 * a)
    assert bias.grad.item() == 180000
