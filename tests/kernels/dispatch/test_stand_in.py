"""A tile that stands in for another gives the same bits."""

import itertools
from concurrent.futures import wait
from random import Random

import pytest
import torch

import tritongemm as tg
from tests.kernel_cache import forget_kernels
from tests.support import problem_on, random
from tritongemm.bench.cases import Case
from tritongemm.core.tile_config import parse_tile
from tritongemm.kernels.dispatch import precompile
from tritongemm.kernels.dispatch.spaces import SELECTOR
from tritongemm.kernels.dispatch.whole_gemm import have_same_bits
from tritongemm.ops.explain.lookup import problem_of


@pytest.mark.parametrize(
    ("kind", "first", "second", "same"),
    [
        ("bf16", "wgmma 128x256x64 w8", "wgmma 64x128x128 swap", True),
        ("bf16", "wgmma 64x64x64 split 2", "wgmma 64x64x64", False),
        ("bf16", "wgmma 64x64x64 split 2", "wgmma 64x128x128 split 2", True),
        ("bf16", "wgmma 64x64x64 split 3", "wgmma 64x128x256 split 3", False),  # K is cut elsewhere
        ("bf16", "wgmma 64x16x64 split 4", "wgmma 64x64x64 split 4", False),  # by a second kernel
        ("bf16", "pointer 64x64x64", "pointer 16x64x64", False),
        ("int8", "pointer 64x64x64 split 2", "pointer 16x64x64", True),
    ],
)
def test_which_tiles_count_as_the_same(kind, first, second, same):
    problem = problem_on("sm_90", Case(kind, 64, 1024, 4096, "nt"))
    assert have_same_bits(problem, parse_tile(first), parse_tile(second)) == same


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        Case("bf16", 40, 1024, 8192, "nt"),
        Case("fp16", 300, 1024, 2048, "tn"),
        Case("tf32", 200, 1024, 1024, "nn"),
        Case("fp32", 1024, 1024, 512, "nn"),
        Case("fp64", 200, 300, 4000, "nt"),
        Case("int8", 100, 1024, 2048, "nt"),
    ],
    ids=str,
)
def test_tiles_that_count_as_the_same_are(case):
    a, b = case.operands("cuda")
    options = {"bias": random(case.n), "alpha": 0.3, "activation": "silu", **case.options}
    problem, tiles = problem_of(a, b, **options), tg.tile_configs(a, b, **options)
    pairs = [x for x in itertools.combinations(tiles[:40], 2) if have_same_bits(problem, *x)]
    assert pairs
    drawn = Random(0).sample(pairs, min(4, len(pairs)))
    results = {tile: tg.gemm(a, b, config=tile, **options) for pair in drawn for tile in pair}
    pairs = [x for x in pairs if results.keys() >= set(x)]
    assert [x for x in pairs if not torch.equal(*map(results.get, x))] == []


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case", [Case("bf16", 1000, 4096, 1024, "nt"), Case("fp64", 900, 900, 3000)], ids=str
)
def test_bits_stay_as_they_are_when_a_compile_ends(case, cold_cache, monkeypatch, tmp_path):
    forget_kernels(monkeypatch)
    monkeypatch.setenv("TRITONGEMM_BACKGROUND_COMPILE", "1")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    a, b = case.operands("cuda")
    first = tg.matmul(a, b)
    assert precompile._requested
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = tg.matmul(a, b)
    graph.replay()
    wait(precompile._requested.values())
    assert torch.equal(first, captured)
    assert torch.equal(first, tg.matmul(a, b))
    assert not SELECTOR.choose(problem_of(a, b)).to_time
