"""Convolutions and searches, held to the reference."""

import torch

import tritongemm as tg
from tests.integers import as_a, draw
from tests.support import DEVICE
from tritongemm.formats.tensor import PackedTensor, content_of, plain
from tritongemm.testing import accuracy, reference


def operands(x_type, x_shape, w_type, w_shape):
    return as_a(draw(x_type, *x_shape), x_type), as_a(draw(w_type, *w_shape), w_type)


def check_conv(x, w, *, out_dtype=None, config=None, **options):
    got = tg.conv2d(x, w, out_dtype=out_dtype, config=config, **options)
    if options.get("residual") is not None:
        options["residual"] = plain(options["residual"])
    assert accuracy.judge_conv2d(got.dtype, plain(x), plain(w), **options)(plain(got)) <= 1
    if isinstance(got, PackedTensor):  # the next layer reads its sums, and the bits past its rows
        again = tg.pack(got.unpack(), got.dtype)
        assert all(map(torch.equal, content_of(got), content_of(again)))
    return got


def spreading_terms(x, w, out_dtype=tg.uint2, **geometry):
    """A scale of either sign and a bias, which spread the results over a packed type's range."""
    product = reference.conv2d(plain(x), plain(w), **geometry).flatten(0, 2)
    scale = torch.randn(w.shape[0], device=DEVICE).sign() * (out_dtype.max - out_dtype.min) / 3
    scale = scale / product.std(0, correction=0).clamp(min=1)
    bias = (out_dtype.max + out_dtype.min) / 2 - scale * product.mean(0)
    return {"scale": scale.float(), "bias": bias.float(), **geometry}


def bits(*shape, density=0.5):
    return torch.rand(shape, device=DEVICE) < density


def check_search(queries, database, k, metric="hamming", config=None):
    packed = tg.pack(queries, tg.uint1), tg.pack(database, tg.uint1)
    got = tg.binary_topk(*packed, k, metric=metric, config=config)
    torch.testing.assert_close(
        got, reference.binary_topk(queries, database, k, metric), rtol=0, atol=0
    )
    return got


def check_scores(a, b, metric="hamming", config=None):
    got = tg.binary_scores(tg.pack(a, tg.uint1), tg.pack(b, tg.uint1), metric=metric, config=config)
    torch.testing.assert_close(got, reference.binary_scores(a, b, metric), rtol=0, atol=0)


def check_range(queries, database, threshold, metric="hamming", mask=None, config=None):
    packed = tg.pack(queries, tg.uint1), tg.pack(database, tg.uint1)
    got = tg.binary_range(*packed, threshold, metric=metric, mask=mask, config=config)
    expected = reference.binary_range(queries, database, float(threshold), metric, mask)
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
    return got
