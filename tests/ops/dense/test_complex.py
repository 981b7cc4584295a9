"""Complex products, which run on the real kernels."""

import random as pyrandom

import numpy as np
import pytest
import torch

import tritongemm as tg
from tests.support import (
    DEVICE,
    any_layout,
    bytes_beside_result,
    check_gemm,
    poisoned,
    relaid,
)
from tritongemm.testing import accuracy, reference

C64, C128 = torch.complex64, torch.complex128


def normal(*shape, dtype=C128):
    return torch.randn(shape, dtype=dtype, device=DEVICE)


SHAPES = [
    ((5, 7), (7, 6)),
    ((7,), (7,)),
    ((7,), (2, 7, 6)),
    ((2, 5, 7), (7,)),
    ((2, 7), (7, 30)),
    ((2, 1, 5, 7), (3, 7, 4)),
    ((5, 0), (0, 6)),
    ((0, 7), (7, 6)),
    ((5, 7), (0, 7, 6)),
]


@pytest.mark.parametrize("dtype", [C64, C128], ids=str)
@pytest.mark.parametrize(("a", "b"), SHAPES, ids=str)
def test_matmul(a, b, dtype):
    a, b = normal(*a, dtype=dtype), normal(*b, dtype=dtype)
    got = tg.matmul(a, b)
    assert got.dtype == dtype
    assert got.is_contiguous()
    assert accuracy.error_ratio(got, a, b) <= 1


@pytest.mark.parametrize("scalar", [complex, np.complex64, np.complex128])
def test_by_hand(scalar):
    a, b, c = (torch.tensor([[x]], device=DEVICE) for x in (1 + 2j, 3 - 1j, 2j))
    assert tg.matmul(a, b).item() == 5 + 5j
    assert tg.matmul(a.conj(), b).item() == 1 - 7j
    assert tg.gemm(a, b.mH, c, alpha=scalar(1j), beta=scalar(1 + 1j)).item() == -9 + 3j


@pytest.mark.parametrize("seed", range(24))
def test_any_views_and_terms(seed):
    rng = pyrandom.Random(seed)
    dtype, (a, b) = rng.choice([C64, C128]), rng.choice(SHAPES[:6])

    def view(*shape, dtype=dtype):
        x = relaid(normal(*shape, dtype=dtype), **any_layout(rng, len(shape)))
        if shape and rng.random() < 0.2:
            x = x[:1].expand(shape)
        return rng.choice([x, x.conj(), x._neg_view()])

    a, b = view(*a), view(*b)
    shape, types = (a @ b).shape, [C64, C128, torch.float16, torch.float64]
    sizes = {"a_scale": a.shape[-2:-1], "b_scale": (), "bias": b.shape[1:][-1:], "c": shape}
    terms = {name: view(*s, dtype=rng.choice(types)) for name, s in sizes.items()}
    terms |= {"alpha": rng.choice([2, 0.5 - 2j]), "beta": rng.choice([-1.5, 1j])}
    terms = {name: term for name, term in terms.items() if seed % 3 and rng.random() < 0.5}
    if "c" not in terms:
        terms.pop("beta", None)
    out = poisoned(shape, rng.choice([C64, C128]), **any_layout(rng, len(shape)))
    check_gemm(a, b, out=out, **terms)


def test_out_may_be_c_or_a_conjugated_view():
    a, b, c = normal(5, 7), normal(7, 6), normal(5, 6)
    expected = c - 1j * (a @ b)
    torch.testing.assert_close(tg.gemm(a, b, c, alpha=-1j, out=c), expected)
    tg.matmul(a, b, out=c.conj())
    torch.testing.assert_close(c, (a @ b).conj())


def test_a_beta_of_0_never_reads_c():
    a, b = normal(5, 7), normal(7, 6)
    torch.testing.assert_close(tg.gemm(a, b, normal(5, 6) * torch.nan, beta=0j), a @ b)


def test_a_small_imaginary_part_keeps_its_own_accuracy():
    a, b = (torch.complex(x.real, x.imag * 1e-30) for x in (normal(5, 70), normal(70, 6)))
    exact = a.real @ b.imag + a.imag @ b.real
    torch.testing.assert_close(tg.matmul(a, b).imag, exact, rtol=0, atol=1e-43)


@pytest.mark.parametrize(("a", "b"), [SHAPES[i] for i in (1, 2, 4, 5)], ids=str)
def test_gradients(a, b):
    a, b = normal(*a), normal(*b)
    terms = {"c": normal(*(a @ b).shape), "a_scale": normal(), "bias": normal(dtype=torch.float64)}
    terms["b_scale"] = normal(*b.shape[1:][-1:], dtype=torch.float64)
    leaves = [x.requires_grad_() for x in (a, b, *terms.values())]
    results = [f(a.conj(), b, alpha=2 - 1j, beta=3j, **terms) for f in (tg.gemm, reference.gemm)]
    grad = torch.randn_like(results[1])
    ours, exact = (torch.autograd.grad(y.mul_(2), leaves, grad) for y in results)
    torch.testing.assert_close(ours, exact, rtol=1e-12, atol=1e-12)


@pytest.mark.sweep
def test_second_and_forward_derivatives():
    leaves = normal(2, 3).requires_grad_(), normal(3, 2).requires_grad_()

    def product(a, b):
        return tg.gemm(a, b, alpha=1 + 2j)

    assert torch.autograd.gradcheck(product, leaves, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(product, leaves, fast_mode=True)


@pytest.mark.sweep
def test_compile_and_vmap():
    def layer(gemm, a, b, c):
        return gemm(a, b.mH, c, alpha=2j, beta=1 - 1j).abs().sum()

    leaves = [normal(*shape).requires_grad_() for shape in ((5, 7), (6, 7), (5, 6))]
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    losses = compiled(tg.gemm, *leaves), layer(reference.gemm, *leaves)
    torch.testing.assert_close(*((y, *torch.autograd.grad(y, leaves)) for y in losses))
    a, b = normal(3, 5, 7), normal(7, 6)
    torch.testing.assert_close(torch.vmap(tg.matmul, (0, None))(a, b), a @ b)


def test_explain_gives_the_real_product():
    a, b = (torch.empty(shape, dtype=C128, device="meta") for shape in ((512, 100), (100, 300)))
    plan = tg.explain(a, b, alpha=1j, arch="sm_90")
    assert str(plan).startswith("complex128, as float64 512x600x200")
    assert len(plan.copies) == 1


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"b": normal(5, 6).real}, TypeError, "a is torch.complex128 and b is torch.float64"),
        ({"b": normal(5, 6, dtype=C64)}, TypeError, "must be the same one of"),
        ({"out_dtype": torch.float64, "out": None}, TypeError, "can give complex64, complex128$"),
        ({"activation": "relu"}, ValueError, "complex operands take none"),
        ({"precision": "tf32"}, ValueError, "precision is 'tf32'"),
        ({"alpha": "1j"}, TypeError, "alpha must be a"),
        ({"bias": normal(4, 6)}, ValueError, "bias has shape"),
        ({"config": tg.TileConfig(8, 64, 32)}, ValueError, "block_m is 8"),
    ],
)
def test_bad_arguments(changes, error, message):
    out = torch.zeros(4, 6, dtype=C128, device=DEVICE)
    with pytest.raises(error, match=message):
        tg.gemm(**{"a": normal(4, 5), "b": normal(5, 6), "out": out} | changes)
    assert not out.any()


def test_out_may_not_be_an_operand():
    a = normal(4, 4)
    with pytest.raises(ValueError, match="out shares memory with a"):
        tg.matmul(a, normal(4, 4), out=a)


@pytest.mark.gpu
def test_only_the_smaller_operand_is_copied():
    weight, x = normal(2048, 2048), normal(2, 2048)
    for a, b in ((weight, x.T), (x, weight.T)):
        assert bytes_beside_result(lambda a=a, b=b: tg.matmul(a, b)) < weight.nbytes / 8


@pytest.mark.gpu
def test_a_captured_product():
    a, b, graph = normal(50, 70), normal(70, 60), torch.cuda.CUDAGraph()
    tg.gemm(a, b, alpha=1j)
    with torch.cuda.graph(graph):
        got = tg.gemm(a, b, alpha=1j)
    a.normal_()
    graph.replay()
    assert accuracy.error_ratio(got, a, b, alpha=1j) <= 1


@pytest.mark.gpu
def test_an_update_in_place_needs_no_second_result():
    a, b, whole = (
        torch.randn(shape, dtype=torch.complex128, device=DEVICE)
        for shape in ((1024, 16), (16, 1024), (1030, 1040))
    )
    c = whole[6:, 16:]
    expected = c - a @ b
    torch.testing.assert_close(tg.gemm(a, b, c, alpha=-1, out=c), expected)
    assert bytes_beside_result(lambda: tg.gemm(a, b, c, alpha=-1, out=c)) < -c.nbytes * 3 // 4
