"""Float activations times quantized weights."""

from random import Random

import pytest
import torch

import tritongemm as tg
from tests import support
from tests.integers import PACKED, draw
from tests.quantized import HALVES, by_group, check, weights
from tests.support import ones, random, relaid
from tritongemm.bench.cases import Case
from tritongemm.testing import accuracy, reference

PATHS = ["widen", "float"]


@pytest.mark.parametrize("dtype", [*PACKED, torch.int8], ids=str)
def test_every_type_of_weights(dtype):
    a, b = random(5, 100, dtype=torch.float16), weights(dtype, 19, 100)
    check(a, b)
    check(a, b, **by_group(100, 19, 64))


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("size", [32, 96, 128, 512])
@pytest.mark.parametrize("split_k", [1, 3])
@pytest.mark.sweep
def test_groups_need_not_line_up_with_steps(path, size, split_k):
    tile = tg.TileConfig(16, 32, 64, split_k=split_k, path=path)
    a, b = random(17, 330, dtype=torch.bfloat16), weights(tg.uint4, 40, 330)
    check(a, b, tile, **by_group(330, 40, size, torch.bfloat16))


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(40))
def test_any_call(seed):
    rng = Random(seed)
    m, n, k = rng.choice([1, 3, 20]), rng.choice([1, 8, 35]), rng.choice([0, 1, 33, 160])
    dtype, size = rng.choice([tg.int1, tg.int3, tg.uint4, torch.int8]), rng.choice([None, 32, 96])
    a_shape, b_shape = rng.choice([(k,), (m, k), (2, m, k)]), (n, k)
    term_shape = (-(-k // size), n) if size else rng.choice([(), (n,), (*a_shape[:-2], 1, n)])
    if not size and rng.random() < 0.4:
        b_shape, term_shape = rng.choice([((k,), ()), ((2, n, k), (2, 1, n))])
    b = weights(dtype, *b_shape)
    if dtype is torch.int8:
        b = relaid(b, **support.any_layout(rng, b.ndim))
    terms = {
        name: support.draw(rng, term_shape, rng.choice([*HALVES, torch.float32, torch.uint8]))
        for name in rng.choice([["b_zero"], ["b_scale"], ["b_scale", "b_zero"]])
    }
    if rng.random() < 0.5:
        terms |= {"alpha": 0.01, "bias": random(1), "activation": "gelu"}
    tile = rng.choice([None, tg.TileConfig(16, 16, 32, path=rng.choice(PATHS))])
    check(support.draw(rng, a_shape, rng.choice(HALVES)) / 64, b, tile, group_size=size, **terms)


@pytest.mark.parametrize("path", PATHS)
def test_zero_points_that_differ_between_matrices_of_one_row(path):
    zero = support.tensor([1, 2]).view(2, 1, 1)
    a, b = ones(2, 1, 4, dtype=torch.float16), ones(4, 1, dtype=torch.int8)
    result = tg.gemm(a, b, b_zero=zero, config=tg.TileConfig(16, 16, 32, path=path))
    assert result.flatten().tolist() == [0, -4]


def test_the_sum_is_scaled_before_it_can_overflow():
    a, b = 16 * ones(1, 64, dtype=torch.float16), 127 * ones(64, 1, dtype=torch.int8)
    assert tg.gemm(a, b, b_scale=ones(1) / 128).item() == 1016


def test_the_reference_dequantizes_by_group():
    b, terms = support.tensor([[3]] * 33), {"b_scale": support.tensor([[2], [10]])}
    terms |= {"b_zero": support.tensor([[1], [5]]), "group_size": 32}
    assert reference.gemm(ones(1, 33), b, **terms).item() == 32 * 4 - 20
    a = ones(1, 33, dtype=torch.float16)
    assert accuracy.error_ratio(support.tensor([[108.25]]), a, b, **terms) > 1


@pytest.mark.parametrize("dtype", [tg.uint4, torch.int8], ids=str)
@pytest.mark.parametrize("size", [None, 32])
def test_gradients_and_tangents(dtype, size):
    """Whole numbers and halves keep float16 exact."""
    b, shape = weights(tg.uint2, 3, 40).unpack(), (2 if size else 1, 3)
    given = b if dtype is torch.int8 else tg.pack(b.T, dtype).T
    shapes = {"a": (2, 4, 40), "a_scale": (4,), "b_scale": shape, "b_zero": shape, "bias": (3,)}
    values, tangents = (
        tuple(draw(tg.int2, *each).half() for each in shapes.values()) for _ in range(2)
    )
    grad = draw(tg.int2, 2, 4, 3).float()

    def derivatives(gemm, b):
        def function(*inputs):
            return gemm(**dict(zip(shapes, inputs, strict=True)), b=b, alpha=0.5, group_size=size)

        leaves = [x.clone().requires_grad_() for x in values]
        grads = torch.autograd.grad(function(*leaves), leaves, grad)
        return grads, torch.func.jvp(function, values, tangents)[1].half()

    torch.testing.assert_close(derivatives(tg.gemm, given), derivatives(reference.gemm, b))


def test_small_scales_do_not_flush_the_gradient():
    a, b = ones(1, 32, dtype=torch.float16).requires_grad_(), 127 * ones(32, 64, dtype=torch.int8)
    tg.gemm(a, b, b_scale=ones(1) * 2**-14).backward(ones(1, 64) * 2**-14)
    assert (a.grad == 127 * 2**-22).all()


def test_vmap():
    a, b = random(3, 40, dtype=torch.float16), weights(tg.int4, 5, 40)
    terms = by_group(40, 5, 32)
    assert torch.equal(torch.vmap(lambda x: tg.gemm(x, b, **terms))(a), tg.gemm(a, b, **terms))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_120"])
@pytest.mark.parametrize("m", [1, 255, 4096])
def test_only_many_rows_get_a_dequantized_copy(arch, m):
    a = torch.empty(m, 8192, dtype=torch.float16, device="meta")
    b = tg.pack(torch.empty(28672, 8192, dtype=torch.int8, device="meta"), tg.int4).T
    terms = {"b_scale": a.new_empty(64, 28672), "group_size": 128, "arch": arch}
    assert ("float" in {tile.path for tile in tg.tile_configs(a, b, **terms)}) == (m > 256)
    copy = "b (int4:t128), into aligned columns of float16: 469,762,048 bytes"
    plan = tg.explain(a, b, **terms)
    assert plan.copies == (copy,) * (plan.config.path == "float")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"a": ones(2, 64)}, TypeError, "a must be float16 or bfloat16"),
        ({"b": ones(64, 3, dtype=torch.uint8)}, TypeError, "b int8, float8 or packed"),
        ({"group_size": 40}, ValueError, "group_size is 40; it must be a positive multiple of 16"),
        ({"group_size": -1}, ValueError, "group_size is -1"),
        ({"group_size": 32.0}, TypeError, "group_size must be an int"),
        ({"group_size": 32}, ValueError, "group_size needs b_scale"),
        ({"group_size": 32, "b_scale": ones(3, 2)}, ValueError, r"b_scale .* must be \[2, 3\]"),
        ({"b_scale": ones(3), "b_zero": ones(1)}, ValueError, "b_zero .* must have b_scale's"),
        ({"b_zero": ones(2, 3)}, ValueError, r"b_zero has shape \[2, 3\]"),
        (
            {"b": ones(2, 64, 3, dtype=torch.int8), "group_size": 32, "b_scale": ones(2, 3)},
            ValueError,
            r"with group_size it must be \[K, N\]",
        ),
        ({"out_dtype": torch.int8}, TypeError, "out_dtype is torch.int8"),
        ({"config": tg.TileConfig(16, 16, 32, path="planes")}, ValueError, "widen or float"),
    ],
)
def test_errors(arguments, error, message):
    operands = {"a": ones(2, 64, dtype=torch.float16), "b": ones(64, 3, dtype=torch.int8)}
    with pytest.raises(error, match=message):
        tg.gemm(**operands | arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [tg.uint4, tg.int3, torch.int8], ids=str)
@pytest.mark.parametrize("m", [9, 700])
def test_each_route(dtype, m):
    a, b = random(m, 1000, dtype=torch.float16), weights(dtype, 520, 1000)
    terms = by_group(1000, 520, 128)
    routes = {(tile.loop, tile.path): tile for tile in reversed(tg.tile_configs(a, b, **terms))}
    portable = [tg.TileConfig(64, 64, 64, loop="pointer", path=path) for path in PATHS]
    for tile in (*routes.values(), *portable):
        check(a, b, tile, **terms)


def test_explain_names_the_copy_of_unaligned_scales():
    a, b = Case("int4-fp16", 1, 50257, 768, "nt").operands("meta")
    plan = tg.explain(a, b, b_scale=a.new_empty(6, 50257), group_size=128, arch="sm_90")
    assert plan.kernel.startswith("weights")
    assert plan.copies == ("b_scale, into aligned rows: 603,084 bytes",)


@pytest.mark.parametrize("group_size", [32, 96, 192, 2048])
@pytest.mark.parametrize("loop", ["weights", "weights_tma"])
@pytest.mark.parametrize("blocks", [(1, 1, 1), (8, 512, 2048), (48, 96, 192)])
def test_a_bad_tile_is_answered_with_a_legal_one(group_size, loop, blocks):
    a, b = Case("int4-fp16", 16, 512, 6144, "nt").operands("meta")
    terms = {"b_scale": a.new_empty(6144 // group_size, 512), "group_size": group_size}
    with pytest.raises(ValueError, match="nearest legal tile") as refusal:
        tg.explain(a, b, **terms, arch="sm_90", config=tg.TileConfig(*blocks, loop=loop))
    nearest = eval(str(refusal.value).splitlines()[-1], vars(tg))
    assert tg.explain(a, b, **terms, arch="sm_90", config=nearest).config == nearest
