"""The two Gluon loops for quantized weights."""

import dataclasses
from random import Random

import pytest
import torch

import tritongemm as tg
from tests import support
from tests.integers import PACKED
from tests.quantized import HALVES, by_group, check, weights
from tests.support import DEVICE, GPU, random, relaid
from tritongemm.formats.tensor import plain
from tritongemm.kernels.dispatch.candidates import kernel_tiles
from tritongemm.ops.common import unfused
from tritongemm.ops.explain.lookup import problem_of

pytestmark = pytest.mark.gpu

KERNELS = ["weights", "weights_tma"] if GPU.wgmma else ["weights"]
WEIGHTS = [*PACKED, torch.int8]


def tiles_of(loop, a, b, **terms):
    return list(kernel_tiles(problem_of(a, b, **terms), loop, "widen"))


@pytest.mark.parametrize("half", HALVES, ids=str)
@pytest.mark.parametrize("dtype", WEIGHTS, ids=str)
def test_each_weight_is_rounded_once(dtype, half):
    """An identity matrix hands the decoded weights back."""
    a, b = torch.eye(256, dtype=half, device=DEVICE), weights(dtype, 64, 256)
    zero_type = torch.int8 if dtype is torch.int8 or dtype.signed else torch.uint8
    terms = by_group(256, 64, 64, half)
    terms["b_zero"] = torch.arange(256, device=DEVICE).view(4, 64).to(zero_type)
    got = tg.gemm(a, b, **terms, config=tg.TileConfig(16, 64, 128, loop=KERNELS[-1]))
    assert torch.equal(got, unfused.dequantized(plain(b), torch.float32, **terms).to(half))


@pytest.mark.parametrize("part", range(4))
@pytest.mark.parametrize("loop", KERNELS)
def test_every_tile_with_more_work_than_programs(loop, part):
    a, b = random(300, 1200, dtype=torch.float16), weights(tg.int4, 20_000, 1200)
    terms = {"b_scale": random(10, 20_000, dtype=torch.float16), "group_size": 128}
    tiles = tiles_of(loop, a, b, **terms)[part::4]
    assert tiles
    for tile in tiles:
        check(a, b, tile, **terms)


@pytest.mark.parametrize("seed", range(48))
def test_any_call(seed):
    rng = Random(seed)
    m, n = rng.choice([1, 8, 9, 33, 200]), rng.choice([1, 48, 77, 528])
    dtype, half = (
        rng.choice([tg.int4, tg.uint4, torch.int8, rng.choice(PACKED)]),
        rng.choice(HALVES),
    )
    k = rng.choice([16, 400, 2064]) + (0 if dtype is torch.int8 else rng.choice([0, 3]))
    size, batch = rng.choice([None, None, 32, 64, 128, 384, 2048]), rng.choice([(), (), (3,)])
    own = () if size else rng.choice([(), batch])
    a, b = support.draw(rng, (*batch, m, k), half) / 64, weights(dtype, *own, n, k)
    shape = (-(-k // size), n) if size else rng.choice([(), (n,), (*own, 1, n)])
    kinds = {
        "b_scale": [half, half, torch.float32, torch.float64],
        "b_zero": [torch.uint8, torch.int8, half],
    }
    names = rng.choice([["b_zero"], ["b_scale"], ["b_scale", "b_zero"], ["b_scale", "b_zero"]])
    terms = {name: support.draw(rng, shape, rng.choice(kinds[name])) for name in names}
    terms |= rng.choice(
        [
            {},
            {"bias": random(n), "activation": "silu"},
            {"a_scale": random(m), "c": relaid(random(*batch, m, n)), "alpha": 0.5, "beta": 2},
        ]
    )
    tile = rng.choice(tiles_of(rng.choice(KERNELS), a, b, group_size=size, **terms))
    tile = dataclasses.replace(tile, split_k=rng.choice([1, 1, 3]))
    check(a, b, tile, group_size=size, **terms)


@pytest.mark.parametrize("loop", KERNELS)
def test_later_calls_read_their_own_terms(loop):
    a, b = random(4, 512, dtype=torch.float16), weights(tg.uint4, 128, 512)
    for terms in [by_group(512, 128, 128) for _ in range(3)]:
        check(a, b, tg.TileConfig(16, 64, 256, loop=loop), **terms)


@pytest.mark.parametrize("loop", KERNELS)
@pytest.mark.parametrize("splits", [2, 3, 8])
@pytest.mark.parametrize(("batch", "m", "k"), [((), 1, 4096), ((), 40, 600), ((3,), 13, 2064)])
def test_k_splits_that_a_cluster_sums(batch, m, k, splits, loop):
    """With a K of 600, the last splits are empty."""
    a, b = support.draw(Random(0), (*batch, m, k), torch.float16) / 8, weights(tg.uint4, 200, k)
    terms = {**by_group(k, 200, 128), "bias": random(200), "activation": "relu"}
    for height, width, warps in [(16, 64, 4), (16, 128, 4), (32, 128, 8)]:
        tile = tg.TileConfig(height, width, 256, loop=loop, num_warps=warps, split_k=splits)
        check(a, b, tile, **terms)
