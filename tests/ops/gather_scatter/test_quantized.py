"""Gather-scatter GEMMs with quantized operands, whose scales follow their indices."""

from random import Random

import pytest
import torch

import tritongemm as tg
from tests.integers import draw
from tests.minifloats import (
    E4M3,
    E5M2,
    E8M0,
    anywhere,
    by_block,
    check_indexed,
    float_weights,
    groups,
    scales,
)
from tests.quantized import HALVES, weights
from tests.support import DEVICE, ones, random, tensor
from tritongemm.formats.tensor import plain
from tritongemm.testing import reference

KINDS = ["rows", "blocks", "weights", "weights by group", "integers"]


def index(count, limit):
    return torch.randint(-1, limit, (count,), device=DEVICE)


def operands(rng, kind, experts, rows, n, k):
    """a, b and their scales."""
    by_line = {
        "a_scale": scales(*rng.choice([(), (rows,), (rows, 1)])),
        "b_scale": scales(*rng.choice([(), (*experts, n), (*experts, 1, n)])),
    }
    if kind in ("rows", "blocks"):
        a, b = random(rows, k).to(rng.choice([E4M3, E5M2])), float_weights(E4M3, *experts, n, k)
        by_group = by_block(rows, n, k, rng.choice([32, 128]), rng.random() < 0.6, experts)
        return a, b, by_line if kind == "rows" else by_group
    if kind == "integers":
        left = rng.choice([torch.int8, torch.uint8, tg.uint2, tg.int4])
        a = draw(left, rows, k)
        a = a if isinstance(left, torch.dtype) else tg.pack(a, left)
        return a, weights(rng.choice([torch.int8, tg.int1, tg.int4]), *experts, n, k), by_line
    a = random(rows, k, dtype=rng.choice(HALVES))
    dtype = rng.choice([tg.float4, E4M3, tg.uint4, tg.int3, torch.int8])
    b = (float_weights if dtype.is_floating_point else weights)(dtype, *experts, n, k)
    terms = by_line
    if kind == "weights by group":
        size, scale_dtype = rng.choice([16, 32, 128]), rng.choice([a.dtype, torch.float32, E8M0])
        scale = scales(*experts, groups(size, k), n, dtype=scale_dtype)
        terms = {"a_scale": by_line["a_scale"], "b_scale": scale, "group_size": size}
    if dtype == tg.uint4:
        terms["b_zero"] = torch.randint(16, terms["b_scale"].shape, device=DEVICE).byte()
    return a, b, terms


def check_a_call(rng, kind):
    experts, rows, m = rng.choice([(), (3,), (3,)]), 21, rng.choice([5, 90])
    n, k = rng.choice([32, 160]), rng.choice([40, 272])
    a, b, terms = operands(rng, kind, experts, rows, n, k)
    terms = {name: anywhere(rng, x) if torch.is_tensor(x) else x for name, x in terms.items()}
    if rng.random() < 0.8:
        terms["a_rows"] = index(m, rows)
    else:
        m = rows
    if experts:
        terms["offsets"] = tensor([m // 3, m // 3, m - 1], torch.int32)
    if rng.random() < 0.25:
        terms["b_cols"] = index(18, n)
    terms |= rng.choice(
        [
            {},
            {"activation": "silu", "gated": rng.choice(["halves", "interleaved"])},
            {
                "out_rows": index(m, 7),
                "row_weights": random(m),
                "out_shape": (7, len(terms.get("b_cols", range(n)))),
            },
        ]
    )
    got = tg.gather_scatter_gemm(a, b, out_dtype=torch.float32, **terms)
    gate = {name: terms.pop(name) for name in ("activation", "gated") if name in terms}
    check_indexed(a, b, **terms)
    if gate:
        plainly = tg.gather_scatter_gemm(a, b, out_dtype=torch.float32, **terms)
        expected = reference.activated(plainly, **gate)
        assert (got - expected).abs().max() <= 2e-3 * expected.abs().max()


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind(kind):
    check_a_call(Random(kind), kind)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(60))
def test_any_call(seed):
    check_a_call(Random(seed), KINDS[seed // 3 % len(KINDS)])


def test_an_expert_without_rows_is_not_read():
    b, scale = ones(3, 8, 64).to(E4M3), ones(3, 2, 8)
    b[1], scale[1] = torch.nan, torch.nan
    offsets, a = tensor([2, 2, 4], torch.int32), ones(4, 64, dtype=torch.float16)
    assert (
        tg.gather_scatter_gemm(a, b.mT, b_scale=scale, group_size=32, offsets=offsets) == 64
    ).all()


def test_a_row_of_minus_one_has_no_scale_to_read():
    scale = tensor([[torch.nan], [2], [torch.nan]])[1:2]
    a, rows = ones(1, 32).to(E4M3), tensor([-1, 0], torch.int64)
    for size in (None, 32):
        got = tg.gather_scatter_gemm(a, a.T, a_rows=rows, a_scale=scale, group_size=size)
        assert got.tolist() == [[0], [64]]


@pytest.mark.parametrize("kind", KINDS)
def test_gradients_reach_activations_scales_and_routing_weights(kind):
    a, b, terms = operands(Random(1), kind, (2,), 6, 32, 64)
    terms |= {"a_rows": index(9, 6), "offsets": tensor([4, 9], torch.int32), "bias": random(2, 32)}
    terms |= {"row_weights": random(9)}
    leaves = [x for x in (a, *terms.values()) if torch.is_tensor(x) and x.is_floating_point()]
    leaves = [x.requires_grad_() for x in leaves if x.itemsize > 1]
    grad = random(9, 32)
    got = torch.autograd.grad(
        tg.gather_scatter_gemm(a, b, **terms, out_dtype=torch.float32), leaves, grad
    )
    exact = reference.gather_scatter_gemm(plain(a), plain(b), **terms)
    for ours, right in zip(got, torch.autograd.grad(exact, leaves, grad.double()), strict=True):
        assert (ours - right).abs().max() <= max(
            1e-4, torch.finfo(ours.dtype).eps
        ) * right.abs().max()


def test_it_compiles():
    a, b = random(6, 64, dtype=torch.float16), float_weights(tg.float4, 2, 8, 64)
    terms = {"b_scale": scales(2, 2, 8), "group_size": 32, "offsets": tensor([4, 6], torch.int32)}
    compiled = torch.compile(tg.gather_scatter_gemm, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(a, b, **terms), tg.gather_scatter_gemm(a, b, **terms))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"b_scale": ones(2, 8), "group_size": 32}, r"must be \[2, 2, 8\]"),
        ({"b_scale": ones(3, 8)}, r"b_scale has shape \[3, 8\]"),
        ({"a_scale": ones(2), "a_rows": tensor([0, 1], torch.int32)}, "a_scale has shape"),
    ],
)
def test_bad_scales(options, message):
    a, b = ones(4, 64).to(E4M3), ones(2, 64, 8).to(E4M3)
    with pytest.raises(ValueError, match=message):
        tg.gather_scatter_gemm(a, b, offsets=tensor([1, 2], torch.int32), **options)


def test_joined_rows_take_one_scale_for_all():
    a, b, table = ones(4, 32).to(E4M3), ones(64, 1).to(E4M3), tensor([[0, 3]], torch.int32)
    assert tg.gather_scatter_gemm(a, b, a_rows=table, a_scale=tensor(0.5)).item() == 32
    with pytest.raises(ValueError, match="a_rows joins rows"):
        tg.gather_scatter_gemm(a, b, a_rows=table, a_scale=ones(4))
