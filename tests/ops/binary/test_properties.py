"""Seeded random convolutions and searches, over geometry, types, epilogues and tiles."""

from random import Random

import pytest
import torch

import tritongemm as tg
from tests.integers import INTEGERS, PACKED, as_a, draw
from tests.ops.binary_calls import (
    bits,
    check_conv,
    check_scores,
    check_search,
    operands,
    spreading_terms,
)
from tests.support import DEVICE
from tritongemm.formats.tensor import plain
from tritongemm.testing import reference


def any_tile(rng, operation, *operands, **options):
    return rng.choice([None, *tg.tile_configs(*operands, of=operation, **options)[:8]])


def any_epilogue(rng, x, w, geometry):
    out_dtype, shape = rng.choice(PACKED), reference.conv2d(plain(x), plain(w), **geometry).shape
    options = spreading_terms(x, w, out_dtype, **geometry)
    options |= {"out_dtype": rng.choice([out_dtype, out_dtype, None, torch.float16])}
    options |= {"activation": rng.choice([None, "relu"])}
    if rng.random() < 0.4:
        kind = rng.choice(INTEGERS)
        options |= {"residual": as_a(draw(kind, *shape), kind), "residual_scale": 0.25}
    if min(shape[1:3]) >= (size := rng.choice([2, 2, 3])):
        options |= {"pool": rng.choice([None, "max", "avg"]), "pool_size": size}
    return options


@pytest.mark.parametrize("seed", range(16))
def test_random_convolution(seed):
    rng = Random(seed)
    size, stride = [rng.randint(1, 4) for _ in "yx"], [rng.randint(1, 3) for _ in "yx"]
    padding = [rng.randint(0, side) for side in size]
    image = [
        max(1, side - 2 * pad) + rng.randint(0, 5 if DEVICE == "cpu" else 30)
        for side, pad in zip(size, padding, strict=True)
    ]
    channels, filters = rng.choice([1, 3, 8, 20, 33, 96, 130]), rng.choice([1, 7, 32, 40])
    x_shape, w_shape = (rng.randint(1, 3), *image, channels), (filters, *size, channels)
    # Each run of 16 seeds has every type on both sides, and pairs them anew.
    x_type, w_type = INTEGERS[seed % 16], INTEGERS[(7 * seed + 5 + seed // 16) % 16]
    x, w = operands(x_type, x_shape, w_type, w_shape)
    options = {"stride": stride, "padding": padding}
    if rng.random() < 0.5:
        options = any_epilogue(rng, x, w, options)
    check_conv(x, w, config=any_tile(rng, tg.conv2d, x, w, **options), **options)


@pytest.mark.parametrize("seed", range(10))
def test_random_search(seed):
    rng = Random(seed)
    length, density = rng.choice([3, 16, 100, 1100]), rng.choice([0.05, 0.5])
    queries = bits(rng.randint(1, 3 if DEVICE == "cpu" else 300), length, density=density)
    database = bits(rng.choice([1, 31, 33, 400, 700]), length, density=density)
    k, metric = rng.choice([1, 3, 10, 40]), ["hamming", "tanimoto"][seed % 2]
    packed = tg.pack(queries, tg.uint1), tg.pack(database, tg.uint1)
    tile = any_tile(rng, tg.binary_topk, *packed, k=k, metric=metric)
    check_search(queries, database, k, metric, tile)
    check_scores(queries, database, metric)
