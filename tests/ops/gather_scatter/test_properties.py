"""Seeded random calls over all the index arguments together, in every loop that can run them."""

import contextlib
from random import Random

import pytest
import torch

import tritongemm as tg
from tests.ops.gather_scatter.calls import DRAWS, check, check_sort, draw_out
from tests.support import DEVICE, DTYPES, deterministic_algorithms, result_dtype

SIZES = [1, 2, 16, 17, 32, 40, 65] + ([] if DEVICE == "cpu" else [64, 128, 128, 200, 256, 515])
KERNELS = ("pointer", "wgmma", "mma_sync")


def any_config(rng, call):
    """None, or a tile of the fastest loop that takes the call."""
    shape = (64, rng.choice([32, 64]), 32)
    tiles = [tg.TileConfig(*shape, loop=loop, split_k=rng.choice([1, 1, 2])) for loop in KERNELS]
    legal = [None]
    for tile in tiles:
        with contextlib.suppress(ValueError):
            legal.append(tg.explain(**call, config=tile).config)
    return legal[-1] if rng.random() < 0.8 else None


def random_call(operation, seed):
    rng = Random(seed)
    dtype, wild = rng.choice([torch.float16, *DTYPES]), rng.random() < 0.3
    integers = dtype == torch.int8 and rng.random() < 0.5
    term_dtypes = [torch.int8, torch.int32] if integers else [torch.float16, *DTYPES[2:4], dtype]
    call = DRAWS[operation](rng, dtype, SIZES, term_dtypes, wild)
    out_dtypes = [result_dtype(dtype)] * 3 + DTYPES[:4]
    out_dtypes += [torch.int8, torch.int64] * (dtype == torch.int8)
    if operation is tg.gather_scatter_gemm:
        call |= draw_out(rng, call, rng.choice(out_dtypes))
    else:
        call["out_dtype"] = rng.choice(out_dtypes)
    if dtype == torch.float32:
        call["precision"] = rng.choice(["ieee", "tf32", "tf32x3"])
    with deterministic_algorithms() if rng.random() < 0.25 else contextlib.nullcontext():
        check(operation, **call, check_indices=not wild, config=any_config(rng, call))


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(60))
def test_random_gather_scatter(seed):
    random_call(tg.gather_scatter_gemm, seed)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(20))
def test_random_gather_k(seed):
    random_call(tg.gather_k_gemm, seed)


@pytest.mark.parametrize("seed", range(4))
def test_random_sort(seed):
    rng = Random(seed)
    groups, count = rng.choice([1, 8, 300]), rng.randint(1, 3000)
    check_sort(torch.randint(-1, groups + 1, (count,), device=DEVICE), groups)
