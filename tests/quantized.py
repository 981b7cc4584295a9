"""Operands and checks for weight-only GEMMs."""

import torch

import tritongemm as tg
from tests.integers import draw
from tests.support import DEVICE, assert_surroundings_intact, poisoned, random, relaid
from tritongemm.formats.tensor import plain
from tritongemm.testing import accuracy, reference

HALVES = [torch.float16, torch.bfloat16]


def weights(dtype, *shape):
    """b, for values of shape [..., N, K]."""
    values = draw(dtype, *shape)
    if dtype is torch.int8:
        return values.mT if values.ndim > 1 else values
    return tg.pack(values, dtype).T


def check(a, b, config=None, **terms):
    out = poisoned(reference.gemm(a, plain(b)).shape, a.dtype)
    tg.gemm(a, b, out=out, config=config, **terms)
    assert accuracy.error_ratio(out, a, plain(b), **terms) <= 1
    assert_surroundings_intact(out)


def by_group(k, n, size, dtype=torch.float16):
    shape = (-(-k // size), n)
    zero = torch.randint(-3, 12, shape, dtype=torch.int8, device=DEVICE)
    scale = random(*shape, dtype=dtype)
    return {"b_scale": relaid(scale), "b_zero": relaid(zero), "group_size": size}
