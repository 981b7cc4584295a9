"""Seeded random calls over shapes, strides, batches, epilogues, loops and splits."""

import dataclasses
from random import Random

import pytest
import torch

import tritongemm as tg
from tests.support import (
    DEVICE,
    DTYPES,
    any_layout,
    check_gemm,
    draw,
    poisoned,
    random,
    result_dtype,
)
from tritongemm.kernels.dispatch.candidates import is_legal
from tritongemm.ops.explain.lookup import problem_of

SIZES = [1, 2, 15, 16, 17, 40, 48, 64, 65] + ([] if DEVICE == "cpu" else [128, 200, 256, 515, 1024])


def broadcasting_to(rng, shape):
    return [size if rng.random() < 0.75 else 1 for size in shape[rng.randint(0, len(shape)) // 2 :]]


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(60 if DEVICE == "cpu" else 160))
def test_random_call(seed):
    rng = Random(seed)
    dtype = rng.choice(DTYPES)
    m, n, k = (rng.choice(SIZES) for _ in range(3))
    batch = rng.choice([[], [], [3], [2, 2]])
    a = draw(rng, [*broadcasting_to(rng, batch), m, k], dtype)
    b = draw(rng, [*broadcasting_to(rng, batch), k, n], dtype)
    batch = list(torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]))

    integers = dtype == torch.int8 and rng.random() < 0.5
    term_dtypes = [torch.int8, torch.int32] if integers else [*DTYPES[:4], torch.float32, dtype]
    targets = {"a_scale": [m, 1], "b_scale": [1, n], "bias": [1, n], "c": [m, n]}
    options = {
        name: draw(rng, broadcasting_to(rng, batch + target), rng.choice(term_dtypes))
        for name, target in targets.items()
        if rng.random() < 0.3
    }
    options["alpha"] = rng.choice([1, -3] if integers else [1, 0.01])
    options["beta"] = rng.choice([1, 0, -2] if "c" in options else [1, 0])
    options["activation"] = rng.choice(
        [None, "relu"] if integers else [None, None, "relu", "gelu", "silu"]
    )
    if dtype == torch.float32:
        options["precision"] = rng.choice(["ieee", "tf32", "tf32x3"])

    out_dtypes = [result_dtype(dtype)] * 2 + DTYPES[:4]
    if dtype == torch.int8:
        out_dtypes += [torch.int8, torch.uint8, torch.int16, torch.int64]
    out = poisoned([*batch, m, n], rng.choice(out_dtypes), **any_layout(rng, len(batch) + 2))
    if "c" in options and rng.random() < 0.4:
        options["c"] = out.copy_(random(*out.shape, dtype=out.dtype))

    problem = problem_of(a, b, precision=options.get("precision"))
    tile = tg.TileConfig(64, rng.choice([32, 64]), 32, split_k=rng.choice([1, 1, 1, 2, 3]))
    tiles = [
        dataclasses.replace(tile, loop=loop) for loop in ("pointer", "tma", "wgmma", "mma_sync")
    ]
    tiles.append(dataclasses.replace(tile, loop="wgmma", extra_n=16))
    check_gemm(
        a,
        b,
        out=out,
        config=rng.choice([None, *(t for t in tiles if is_legal(problem, t))]),
        **options,
    )
