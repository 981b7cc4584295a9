"""Calls of `syrk`, held to the reference."""

import torch

import tritongemm as tg
from tests.integers import as_a, draw
from tests.support import DEVICE, assert_surroundings_intact, random
from tritongemm.formats.tensor import plain
from tritongemm.testing import accuracy, reference


def matrix(dtype, *shape):
    if dtype.is_floating_point:
        return random(*shape, dtype=dtype)
    if getattr(dtype, "is_complex", False):
        return torch.randn(shape, dtype=dtype, device=DEVICE)
    return as_a(draw(dtype, *shape), dtype)


def filled(n, fill):
    ones = torch.ones(n, n, dtype=torch.bool, device=DEVICE)
    return {"both": ones, "lower": ones.tril(), "upper": ones.triu()}[fill]


def check_syrk(a, c=None, *, fill="both", out=None, out_dtype=None, config=None, **options):
    before = next((x.clone() for x in (c, out) if x is not None), None)
    got = tg.syrk(a, c, fill=fill, out=out, out_dtype=out_dtype, config=config, **options)
    assert out is None or got is out
    values, inside = plain(a), filled(got.shape[-1], fill)
    operands = values, values.mH.resolve_conj(), None if c is None else before
    exact = reference.gemm(*operands, **{k: x for k, x in options.items() if k != "precision"})
    wide = reference.widen(plain(got))
    # Outside the triangle the judge sees the exact product, which passes once it is in range.
    judged = wide.where(inside, exact)
    assert accuracy.judge(got.dtype, *operands, **options)(judged) <= 1
    kept = torch.zeros_like(wide) if before is None else before.to(plain(got).dtype)
    outside = [reference.widen(x).expand_as(wide)[..., ~inside] for x in (wide, kept)]
    torch.testing.assert_close(*outside, rtol=0, atol=0, equal_nan=True, check_dtype=False)
    if fill == "both" and c is None and not complex(options.get("alpha", 1)).imag:
        assert torch.equal(wide, wide.mH)
    if out is not None and out._base is not None:
        assert_surroundings_intact(out)
    return got
