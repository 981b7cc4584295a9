"""Emulated float32 keeps its error bound over the type's whole range, by exact arithmetic."""

from random import Random

import pytest
import torch

import tritongemm as tg
from tests.ops.dense.emulation.test_bound import check_bound, largest_error
from tests.support import DEVICE, any_layout, random, relaid, tensor
from tritongemm.core import moduli
from tritongemm.testing import accuracy

M, N, K = 7, 6, 120
F32 = torch.float32
LARGEST = torch.finfo(F32).max


def powers(spread, *shape):
    return torch.randint(-spread, spread + 1, shape, device=DEVICE).float().exp2()


def uniform(*shape):
    return torch.rand(shape, device=DEVICE)


def unbalanced(spread):
    d = powers(spread, K)
    return random(M, K) * d, random(K, N) / d[:, None]


def cancelling():
    a, b = random(M, K // 2), random(K // 2, N)
    return torch.cat([a, a], 1), torch.cat([b, -b * (1 + 2.0**-18)])


SUITED = {
    "near the largest": lambda: (random(M, K).tanh() * LARGEST, random(K, N).tanh() / K),
    "all subnormal": lambda: (random(M, K) * 2.0**-140, random(K, N) * 2.0**100),
    "the least subnormal": lambda: (random(M, K).sign() * 2.0**-149, random(K, N) * 2.0**120),
    "a subnormal result": lambda: (random(M, K) * 2.0**-70, random(K, N) * 2.0**-70),
    "lines over 2^55": lambda: (random(M, K) * powers(55, M, 1), random(K, N) * powers(55, N)),
    "normal": lambda: (random(M, K), random(K, N)),
    "cancelling": cancelling,
    "half zeros": lambda: (random(M, K).relu(), random(K, N)),
    "zero lines": lambda: (random(M, K) * tensor([[0], [1]] * 3 + [[1]]), random(K, N)),
    "a sample of K": lambda: (random(M, 2100), random(2100, N)),
}
ANY_PATH = {
    "entries over 2^8": lambda: [random(*s) * powers(8, *s) for s in ((M, K), (K, N))],
    "entries over 2^50": lambda: [random(*s) * powers(50, *s) for s in ((M, K), (K, N))],
    "a wild diagonal": lambda: unbalanced(40),
    "identity": lambda: (torch.eye(30, device=DEVICE), random(30, N) * powers(40, 30, N)),
    "one term": lambda: (random(M, 1), random(1, N)),
    "two terms": lambda: (random(M, 2), random(2, N)),
}


@pytest.mark.parametrize("kind", SUITED)
def test_data_that_is_emulated(kind, forced):
    check_bound(*SUITED[kind]())
    assert len(forced) == 1


@pytest.mark.parametrize("kind", ANY_PATH)
@pytest.mark.sweep
def test_data_that_may_not_be(kind, forced):
    check_bound(*ANY_PATH[kind]())


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.sweep
def test_random_scalings(seed, forced):
    rng = Random(seed)
    m, n, k = rng.randint(1, 12), rng.randint(1, 12), rng.randint(1, 400)
    entries, lines, inner = (rng.choice([0, 0, most // 4, most]) for most in (8, 44, 8))
    d = powers(inner, k)
    a = random(m, k) * powers(entries, m, k) * powers(lines, m, 1) * d
    b = random(k, n) * powers(entries, k, n) * powers(lines, n) / d[:, None]
    check_bound(*(relaid(x, **any_layout(rng, 2)) for x in (a, b)))


def test_more_moduli_as_the_scaling_worsens(forced):
    a, b = random(M, K), random(K, N)
    for bits in (0, 3, 5, 7, 12):
        d = tensor([2.0**bits, 1]).repeat(K // 2)
        check_bound(a * d, b / d[:, None])
    assert forced == sorted(forced)
    assert (forced[0], len(forced)) == (7, 4)
    assert forced[-1] > 7


@pytest.mark.parametrize("count", [7, 8, 9])
def test_the_largest_integers_have_exact_residues(count, unguarded):
    """One entry holds nearly all of each line's norm, and so becomes an integer near 2^bits."""
    unguarded(F32, count)
    a, b = (1 - uniform(2, 128, 1) ** 4 / 2) * random(2, 128, 1).sign()
    a, b = torch.cat([a, a * 2.0**-14], 1), torch.cat([b.T, torch.zeros_like(b.T)])
    assert torch.equal(tg.matmul(a, b, precision="emulated"), a[:, :1] * b[:1])


def test_a_sum_that_only_overflows_on_the_way_is_finite(forced):
    a = tensor([[LARGEST] * 32 + [-LARGEST] * 32, [LARGEST] * 64])
    got = tg.matmul(a, torch.ones(64, 1, device=DEVICE), precision="emulated")
    assert got.tolist() == [[0], [torch.inf]]


@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("operand", [0, 1])
def test_infinity_and_nan_take_the_native_kernel(value, operand, forced):
    a, b = operands = random(M, 2100), random(2100, N)
    operands[operand][(3, 130) if operand == 0 else (130, 3)] = value  # outside the guard's sample
    got, exact = tg.matmul(a, b, precision="emulated"), a.double() @ b.double()
    assert not forced
    torch.testing.assert_close(got.double(), exact, rtol=0, atol=1e-3, equal_nan=True)


def test_it_ignores_torchs_setting_for_tf32():
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        check_bound(random(M, 16), random(16, N))
    finally:
        torch.backends.cuda.matmul.fp32_precision = "none"


@pytest.mark.parametrize("draw", [random, uniform])
def test_it_errs_less_than_a_plain_sum(draw, forced):
    a, b = draw(24, 256), draw(256, 24)
    plain = sum(a[:, k, None] * b[k] for k in range(256))
    assert largest_error(check_bound(a, b), a, b) <= largest_error(plain, a, b)


@pytest.mark.gpu
@pytest.mark.parametrize("draw", [random, uniform])
@pytest.mark.parametrize("side", [4096, 8192])
def test_a_large_product_errs_less_than_cublas(side, draw, emulated):
    a, b = draw(side, side), draw(side, side)
    exact = a.double() @ b.double()
    ours, theirs = ((y - exact).abs().max() for y in (tg.matmul(a, b, precision="emulated"), a @ b))
    assert emulated == [moduli.FORMATS[F32].fewest]
    assert ours <= theirs


def test_complex64_and_its_gradients(forced):
    shapes = (30, 40), (40, 32)
    leaves = [torch.randn(s, dtype=torch.complex64, device=DEVICE).requires_grad_() for s in shapes]
    got, exact = tg.matmul(*leaves, precision="emulated"), leaves[0] @ leaves[1]
    assert accuracy.error_ratio(got.detach(), *(x.detach() for x in leaves)) <= 1
    grad = torch.randn_like(got)
    grads = (torch.autograd.grad(y, leaves, grad) for y in (got, exact))
    torch.testing.assert_close(*grads, rtol=0, atol=2e-5)
    assert len(forced) == 3
