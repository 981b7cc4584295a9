"""Emulated products keep float64's error bound, by exact arithmetic."""

from random import Random

import pytest
import torch

import tritongemm as tg
from tests.support import DEVICE, any_layout, deterministic_algorithms, random, relaid, tensor
from tritongemm.core import moduli
from tritongemm.kernels.emulation import guard
from tritongemm.runtime.recording import in_torch
from tritongemm.testing import accuracy

M, N, K = 7, 6, 120
FEWEST = moduli.FORMATS[torch.float64].fewest
LARGEST = torch.finfo(torch.float64).max


def normal(*shape):
    return random(*shape, dtype=torch.float64)


def powers(spread, *shape):
    return torch.randint(-spread, spread + 1, shape, device=DEVICE).double().exp2()


def check_bound(a, b):
    got = tg.matmul(a, b, precision="emulated")
    assert accuracy.bound_ratios(got, a, b).max() <= 1
    return got


def cancelling():
    a, b = normal(M, K // 2), normal(K // 2, N)
    return torch.cat([a, a], 1), torch.cat([b, -b * (1 + 2.0**-45)])


def with_zero_lines():
    a, b = normal(M, K), normal(K, N)
    a[2], b[:, 4] = 0, 0
    return a, b


def unbalanced(spread):
    d = powers(spread, K)
    return normal(M, K) * d, normal(K, N) / d[:, None]


def with_subnormals():
    return normal(M, K).where(normal(M, K) > 0, normal(M, K) * 2.0**-1060), normal(K, N)


SUITED = {
    "normal": lambda: (normal(M, K), normal(K, N)),
    "lines over 2^200": lambda: (normal(M, K) * powers(200, M, 1), normal(K, N) * powers(200, N)),
    "the least norms": lambda: (normal(M, K) * 2.0**-452, normal(K, N) * 2.0**-452),
    "the greatest norms": lambda: (normal(M, K) * 2.0**446, normal(K, N) * 2.0**446),
    "norms in several parts": lambda: (normal(M, 1030), normal(1030, N)),
    "cancelling": cancelling,
    "zero lines": with_zero_lines,
    "some subnormals": with_subnormals,
}
ANY_PATH = {
    "entries over 2^20": lambda: [normal(*s) * powers(20, *s) for s in ((M, 1500), (1500, N))],
    "entries over 2^200": lambda: [normal(*s) * powers(200, *s) for s in ((M, K), (K, N))],
    "a wild diagonal": lambda: unbalanced(200),
    "identity": lambda: (torch.eye(30, device=DEVICE).double(), normal(30, N) * powers(40, 30, N)),
    "triangular": lambda: (normal(20, 20).tril(), normal(20, 20).triu()),
    "all subnormal": lambda: (normal(M, K) * 2.0**-1060, normal(K, N) * 2.0**100),
    "a subnormal result": lambda: (normal(M, K) * 2.0**-530, normal(K, N) * 2.0**-530),
    "near overflow": lambda: (normal(M, K).tanh() * LARGEST, normal(K, N).tanh() / K),
    "one term": lambda: (normal(M, 1), normal(1, N)),
}


@pytest.mark.parametrize("kind", SUITED)
@pytest.mark.sweep
def test_data_that_is_emulated(kind, forced):
    check_bound(*SUITED[kind]())
    assert len(forced) == 1


@pytest.mark.parametrize("kind", ANY_PATH)
@pytest.mark.sweep
def test_data_that_may_not_be(kind, forced):
    check_bound(*ANY_PATH[kind]())


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.sweep
def test_random_scalings(seed, forced):
    rng = Random(seed)
    m, n, k = rng.randint(1, 12), rng.randint(1, 12), rng.randint(1, 400)
    entries, lines, inner = (rng.choice([0, 0, most // 4, most]) for most in (12, 300, 8))
    d = powers(inner, k)
    a = normal(m, k) * powers(entries, m, k) * powers(lines, m, 1) * d
    b = normal(k, n) * powers(entries, k, n) * powers(lines, n) / d[:, None]
    check_bound(*(relaid(x, **any_layout(rng, 2)) for x in (a, b)))


@pytest.mark.sweep
def test_more_moduli_as_the_scaling_worsens(forced):
    a, b = normal(M, K), normal(K, N)
    for bits in range(12):
        # Each line's norm comes from a half of K where the other operand is small.
        d = torch.tensor([2.0**bits, 1], device=DEVICE).repeat(K // 2)
        check_bound(a * d, b / d[:, None])
    assert forced == sorted(forced)
    assert forced[0] == FEWEST
    assert len(set(forced)) >= 3
    assert len(forced) < 12


@pytest.mark.parametrize("count", range(15, 19))
@pytest.mark.sweep
def test_each_count_of_moduli_gives_nearly_exact_sums(count, forced, unguarded):
    unguarded(torch.float64, count)
    a, b = cancelling()
    error = accuracy.bound_ratios(check_bound(a, b), a, b).max()
    assert forced == [count]
    assert 0 < error < 2.0 ** (50 - moduli.basis(count).bits)


def test_the_guard_rounds_down_and_samples_all_along_k(forced, monkeypatch):
    seen, k = [], 4096
    prepare = guard.prepare

    def watched(*arguments):
        decide = prepare(*arguments)
        return lambda least: (in_torch(seen.append, least), decide(least))[1]

    monkeypatch.setattr(guard, "prepare", watched)
    a = torch.zeros(1, k, dtype=torch.float64, device=DEVICE)
    a[:, k // 2 :] = -100.9 / 128  # its unit is 64, so magnitudes count in 2^-7
    tg.matmul(a, -a.T, precision="emulated")
    assert seen == [k // 4 * 100**2]


def test_the_guard_is_needed(unguarded):
    unguarded(torch.float64, 18)
    a, b = unbalanced(40)
    assert accuracy.bound_ratios(tg.matmul(a, b, precision="emulated"), a, b).min() > 1


def test_roundings_that_all_fall_one_way_come_near_the_bound(forced):
    ratios, large = [], (1 - 2.0**-6) / 8
    for small in (2.0**-7, 2.0**-8):
        a = tensor([[large, small + 0.49 * 2.0**-54] * 64], torch.float64)
        b = tensor([[small + 0.49 * 2.0**-54], [large]] * 64, torch.float64)
        ratios.append(accuracy.bound_ratios(check_bound(a, b), a, b).item())
    assert forced == [14, 15]
    assert ratios[0] > 1 / 6  # 6 * 2^-54, of about 32 * 2^-54


@pytest.mark.parametrize("sign", [1, -1])
def test_parallel_lines_that_nearly_reach_their_units(sign, forced):
    a = normal(1, 64).sign() * (1 - 2.0**-40) / 8
    check_bound(a, sign * a.T)
    assert forced == [FEWEST]


@pytest.mark.parametrize("dtype", moduli.FORMATS, ids=str)
def test_a_matrix_by_its_transpose_is_exactly_symmetric(dtype, forced):
    x = (normal(40, K) * powers(9, 40, 1)).to(dtype)
    got = tg.matmul(x, x.T, precision="emulated")
    assert torch.equal(got, got.T)
    assert torch.equal(got, tg.syrk(x, precision="emulated"))
    assert len(forced) == 2


def test_integers_multiply_exactly(forced):
    a, b = (random(*shape, dtype=torch.int8).double() for shape in ((M, K), (K, N)))
    b[:, 0], b[:2, 0] = 0, torch.stack([a[0, 1], -a[0, 0]])
    b[2:, 0] = torch.stack([a[0, 3::2], -a[0, 2::2]], 1).flatten()
    got = tg.matmul(a, b, precision="emulated")
    assert forced
    assert got[0, 0] == 0
    assert torch.equal(got, a @ b)


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
@pytest.mark.parametrize("operand", [0, 1])
def test_infinity_and_nan_take_the_native_kernel(value, operand, forced):
    operands = normal(M, K), normal(K, N)
    operands[operand][3, 5] = value
    got = tg.matmul(*operands, precision="emulated")
    assert not forced
    with deterministic_algorithms():  # as the native kernel's tile is chosen
        torch.testing.assert_close(got, tg.matmul(*operands), rtol=0, atol=0, equal_nan=True)


def largest_error(got, a, b):
    return (accuracy.bound_ratios(got, a, b) * (a.abs() @ b.abs()).cpu()).max()


def test_normal_data_errs_no_more_than_twice_a_plain_sum(forced):
    a, b = normal(24, 256), normal(256, 24)  # norms near a power of two waste the most bits
    plain = (a[:, :, None] * b).cpu().cumsum(1)[:, -1]
    assert largest_error(check_bound(a, b), a, b) <= 2 * largest_error(plain, a, b)


@pytest.mark.gpu
@pytest.mark.parametrize("k", [1024, 4096])
def test_normal_data_errs_no_more_than_twice_the_native_kernel(k, forced):
    a, b = normal(2048, k), normal(k, 2048)
    ours, native = (
        largest_error(tg.matmul(a, b, precision=name)[::128, ::128], a[::128], b[:, ::128])
        for name in ("emulated", "ieee")
    )
    assert forced == [FEWEST]
    assert ours <= 2 * native


@pytest.mark.gpu
def test_a_k_that_would_overflow_int32(forced):
    k = 2**17 + 300
    a, b = normal(2, k), normal(k, 2)
    a[0], b[:, 0] = 0.7, 0.9  # the same residues throughout, so nothing cancels
    check_bound(a, b)
    assert forced
