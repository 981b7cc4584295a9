"""Operands, scales and checks for float8 and float4."""

import torch

import tritongemm as tg
from tests.support import DEVICE, any_layout, assert_surroundings_intact, poisoned, random, relaid
from tritongemm.formats.tensor import plain
from tritongemm.testing import accuracy, reference

E4M3, E5M2, E8M0 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu
FLOAT4_VALUES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def every_code(dtype):
    """Each of the type's values once, as a vector of it."""
    if dtype == tg.float4:
        values = torch.tensor(FLOAT4_VALUES, device=DEVICE)
        return torch.cat([values, -values])
    return torch.arange(256, device=DEVICE).to(torch.uint8).view(dtype)


def as_b(values, dtype):
    """b, for values of shape [..., N, K]."""
    if isinstance(dtype, tg.PackedDtype):
        return tg.pack(values, dtype, check_range=False).T
    return values.to(dtype).mT


def float_weights(dtype, *shape):
    return as_b(2 * random(*shape), dtype)


def scales(*shape, dtype=torch.float32):
    return (0.25 + 2 * torch.rand(shape, device=DEVICE)).to(dtype)


def anywhere(rng, x):
    return relaid(x, **any_layout(rng, x.ndim))


def groups(size, length):
    return -(-length // size)


def by_block(m, n, k, size=128, is_square=True, experts=()):
    columns = groups(size, n) if is_square else n
    of_a, of_b = scales(m, groups(size, k)), scales(*experts, groups(size, k), columns)
    return {"a_scale": of_a, "b_scale": of_b, "group_size": size}


def check(a, b, config=None, dtype=torch.float32, **terms):
    *outer, n = reference.gemm(plain(a), plain(b)).shape or (None,)
    out = poisoned((*outer, n // 2 if terms.get("gated") else n) if n is not None else (), dtype)
    tg.gemm(a, b, out=out, config=config, **terms)
    assert accuracy.error_ratio(out, plain(a), plain(b), **terms) <= 1
    assert_surroundings_intact(out)
    return out


def check_indexed(a, b, config=None, dtype=torch.float32, **terms):
    got = tg.gather_scatter_gemm(a, b, out_dtype=dtype, config=config, **terms)
    operation = reference.gather_scatter_gemm
    assert accuracy.error_ratio(got, plain(a), plain(b), operation=operation, **terms) <= 1


def assert_equal(got, expected):
    """NaN counts as equal to NaN."""
    torch.testing.assert_close(got.double(), expected.double(), rtol=0, atol=0, equal_nan=True)


def check_every_weight(dtype, half, config=None):
    """Each code lies at every place of a run of 32, with zeros around it."""
    codes = every_code(dtype).float()
    values = torch.zeros(len(codes), 32, 32, device=DEVICE)
    values.diagonal(0, 1, 2).copy_(codes[:, None])
    b = as_b(values.flatten(0, 1), dtype)
    got = tg.matmul(torch.ones(1, 32, dtype=half, device=DEVICE), b, config=config)
    assert_equal(got.view(-1, 32), codes[:, None].expand(-1, 32))


def check_every_scale(dtype, size, half, config=None):
    codes = every_code(dtype)[None]
    a = torch.eye(1, size, dtype=half, device=DEVICE)
    b = as_b(torch.ones(256, size, device=DEVICE), tg.float4)
    got = tg.gemm(a, b, b_scale=codes, group_size=size, out_dtype=torch.float32, config=config)
    is_finite = codes.float().isfinite()
    assert_equal(got[is_finite], codes.float()[is_finite])
    assert got[~is_finite].isnan().all()
