"""float8 by float8, and 16-bit activations by float8 or float4 weights."""

import itertools
from random import Random

import pytest
import torch

import tritongemm as tg
from tests.minifloats import (
    E4M3,
    E5M2,
    E8M0,
    anywhere,
    assert_equal,
    by_block,
    check,
    check_every_scale,
    check_every_weight,
    every_code,
    float_weights,
    groups,
    scales,
)
from tests.quantized import HALVES
from tests.support import ones, random
from tritongemm.formats.tensor import plain
from tritongemm.testing import reference


@pytest.mark.parametrize(("left", "right"), [*itertools.product((E4M3, E5M2), repeat=2)], ids=str)
def test_every_pair_of_codes_multiplies_exactly(left, right):
    a, b = every_code(left)[:, None], every_code(right)[None]
    assert_equal(tg.matmul(a, b, out_dtype=torch.float32), a.float() * b.float())


@pytest.mark.parametrize("half", HALVES, ids=str)
@pytest.mark.parametrize("dtype", [E4M3, E5M2, tg.float4], ids=str)
def test_every_weight_decodes_exactly(dtype, half):
    check_every_weight(dtype, half)


@pytest.mark.parametrize("half", HALVES, ids=str)
@pytest.mark.parametrize(("dtype", "size"), [(E8M0, 32), (E4M3, 16)], ids=str)
def test_every_scale_decodes_exactly(dtype, size, half):
    check_every_scale(dtype, size, half)


def test_the_default_result_is_bfloat16():
    a = ones(2, 3).to(E4M3)
    got = tg.matmul(a, a.T)
    assert (got.dtype, got.tolist()) == (torch.bfloat16, [[3, 3], [3, 3]])


@pytest.mark.parametrize("is_square", [True, False])
def test_block_scales_with_ragged_edges(is_square):
    a, b = random(70, 300).to(E4M3), float_weights(E4M3, 200, 300)
    check(a, b, **by_block(70, 200, 300, 128, is_square))


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(40))
def test_any_float8_call(seed):
    rng = Random(seed)
    m, n, k = rng.choice([1, 9, 130]), rng.choice([2, 48, 270]), rng.choice([0, 1, 144, 400])
    batch, size = rng.choice([(), (), (2,)]), rng.choice([None, None, 32, 96, 128, 256])
    a = anywhere(rng, random(*batch, m, k).to(rng.choice([E4M3, E5M2])))
    b = anywhere(rng, random(*(() if size else rng.choice([(), batch])), k, n).to(E4M3))
    shapes = {"a_scale": rng.choice([(), (m,), (*batch, m, 1)]), "b_scale": rng.choice([(), (n,)])}
    if size:
        shapes["a_scale"] = (*rng.choice([(), batch]), m, groups(size, k))
        shapes["b_scale"] = (groups(size, k), rng.choice([n, groups(size, n)]))
    names = rng.choice([["a_scale"], ["b_scale"], [*shapes], [*shapes]])
    kinds = [torch.float32, torch.float32, torch.float16, torch.float64, E8M0]
    terms = {x: anywhere(rng, scales(*shapes[x], dtype=rng.choice(kinds))) for x in names}
    terms |= rng.choice(
        [{}, {"bias": random(n), "activation": "silu", "gated": "halves"}, {"precision": "fast"}]
    )
    check(a, b, dtype=rng.choice([torch.float32, torch.bfloat16]), group_size=size, **terms)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(40))
def test_any_call_with_float_weights(seed):
    rng = Random(seed)
    m, n, k = rng.choice([1, 9, 70, 300]), rng.choice([1, 48, 270]), rng.choice([16, 77, 400])
    half, size = rng.choice(HALVES), rng.choice([None, 16, 16, 32, 48, 128])
    b = float_weights(rng.choice([E4M3, E5M2, tg.float4, tg.float4]), n, k)
    shape = (groups(size, k), rng.choice([n, groups(size, n)])) if size else (n,)
    scale = scales(*shape, dtype=rng.choice([half, torch.float32, E4M3, E5M2, E8M0]))
    a = anywhere(rng, random(m, k, dtype=half))
    check(a, b, dtype=half, b_scale=anywhere(rng, scale), group_size=size, alpha=0.5)


def test_mxfp4_and_nvfp4_as_checkpoints_hold_them():
    x, data = random(3, 64, dtype=torch.bfloat16), random(5, 32, dtype=torch.uint8)
    w = tg.PackedTensor.from_bytes(data, tg.float4)
    powers = (120 + random(5, 2, dtype=torch.uint8) % 9).view(E8M0)
    check(x, w.T, b_scale=powers.T, group_size=32)
    check(x, w.T, b_scale=scales(5, 4, dtype=E4M3).T, group_size=16, alpha=0.01)


def test_small_scales_of_float8_weights_are_not_flushed_in_float16():
    b, scale = ones(256, 2).to(E4M3), torch.full_like(ones(2, 1), 2.0**-40)
    a = ones(1, 256, dtype=torch.float16)
    got = tg.gemm(a, b, b_scale=scale, group_size=128, out_dtype=torch.float32)
    assert got.tolist() == [[2.0**-32] * 2]


A, B = ones(3, 256).to(E4M3), ones(256, 200).to(E4M3)


@pytest.mark.parametrize(
    ("a", "options", "error", "message"),
    [
        (A, {"a_scale": ones(3, 16), "group_size": 16}, ValueError, "multiple of 32"),
        (A, {"a_scale": ones(3, 1), "group_size": 128}, ValueError, r"must be \[3, 2\]"),
        (A, {"a_scale": ones(2, 3, 2), "group_size": 128}, ValueError, "must broadcast"),
        (A, {"b_scale": ones(2, 1), "group_size": 128}, ValueError, r"\[2, 200\] or.*\[2, 2\]"),
        (A, {"b_scale": ones(2, 2), "group_size": 128.0}, TypeError, "must be an int"),
        (A, {"group_size": 128}, ValueError, "needs b_scale"),
        (A, {"b_zero": ones(200)}, ValueError, "b_zero is for weight-only"),
        (A, {"precision": "tf32"}, ValueError, "'fast'"),
        (A, {"out_dtype": torch.int8}, TypeError, "out_dtype is torch.int8"),
        (A.float(), {}, TypeError, "a is torch.float32 and b is torch.float8_e4m3fn"),
        (A.half(), {"precision": "fast"}, ValueError, "precision is 'fast'"),
    ],
)
def test_bad_arguments(a, options, error, message):
    tg.gemm(A, B, b_scale=ones(2, 2), group_size=128)  # a known call must not hide a fault
    with pytest.raises(error, match=message):
        tg.gemm(a, B, **options)


def assert_gradients_match(a, b, wanted, **terms):
    given = {"a": a, "b": b, **terms}
    exact = {name: plain(x).double() if hasattr(x, "dtype") else x for name, x in given.items()}
    if "a_scale" in terms and terms.get("group_size"):
        each = exact.pop("a_scale").requires_grad_()
        leaves = {"a_scale": each, "a": exact["a"].requires_grad_()}
        exact["a"] = exact["a"] * each.repeat_interleave(terms["group_size"], -1)[:, : a.shape[1]]
    else:
        leaves = {}
    leaves = [leaves[name] if name in leaves else exact[name].requires_grad_() for name in wanted]
    ours = [given[name].requires_grad_() for name in wanted]
    y = tg.gemm(**given, out_dtype=torch.float32)
    grad = random(*y.shape)
    right = torch.autograd.grad(reference.gemm(**exact), leaves, grad.double())
    for got, expected in zip(torch.autograd.grad(y, ours, grad), right, strict=True):
        allowed = max(2e-3, torch.finfo(got.dtype).eps)
        assert (got.double() - expected).abs().max() <= allowed * expected.abs().max()


@pytest.mark.parametrize(
    "wanted", [["a_scale"], ["b_scale"], ["a", "b", "a_scale", "b_scale", "bias"]]
)
@pytest.mark.parametrize("size", [None, 32])
def test_gradients_of_float8_operands_and_their_scales(size, wanted):
    a, b = random(5, 70).to(E4M3), random(70, 40).to(E4M3)
    terms = by_block(5, 40, 70, size) if size else {"a_scale": scales(5), "b_scale": scales(40)}
    assert_gradients_match(a, b, wanted, bias=random(40), **terms)


@pytest.mark.parametrize(
    ("dtype", "shape", "wanted"),
    [(tg.float4, (3, 40), []), (E4M3, (3, 2), ["b"]), (E4M3, (40,), ["b"])],
    ids=str,
)
def test_gradients_pass_through_float_weights(dtype, shape, wanted):
    a, b = random(5, 70, dtype=torch.float16), float_weights(dtype, 40, 70)
    size = 32 if len(shape) == 2 else None
    assert_gradients_match(a, b, ["a", "b_scale", *wanted], b_scale=scales(*shape), group_size=size)


def test_vmap_and_compile_take_block_scales():
    a, b = random(2, 5, 70).to(E4M3), float_weights(E4M3, 40, 70)
    a_scale, b_scale = scales(2, 5, 3), scales(3, 2)

    def multiply(a, a_scale):
        return tg.gemm(a, b, a_scale=a_scale, b_scale=b_scale, group_size=32)

    expected = multiply(a, a_scale)
    assert torch.equal(torch.vmap(multiply)(a, a_scale), expected)
    compiled = torch.compile(multiply, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(a, a_scale), expected)


def test_a_repeated_call_reads_its_own_scales():
    a, b = ones(2, 4, 32).to(E4M3), ones(32, 3).to(E4M3)
    for factor in (1, 2, 3):
        got = tg.gemm(a, b, a_scale=factor * ones(2, 4, 1), b_scale=ones(3) / 2, bias=ones(3))
        assert torch.equal(got, (16 * factor + ones(2, 4, 3)).bfloat16())


def test_a_row_keeps_its_bits_in_batch_invariant_mode():
    a, b, terms = random(200, 512).to(E4M3), float_weights(E4M3, 256, 512), by_block(200, 256, 512)
    with tg.batch_invariant():
        whole = tg.gemm(a, b, **terms, out_dtype=torch.float32)
        terms["a_scale"] = terms["a_scale"][150:153]
        assert torch.equal(tg.gemm(a[150:153], b, **terms, out_dtype=torch.float32), whole[150:153])
