"""Clusters that share loads of B, and teams that take tiles in turn."""

import dataclasses

import pytest
import torch

import tritongemm as tg
from tests.integers import check_epilogue, draw
from tests.support import (
    DEVICE,
    GPU,
    bytes_beside_result,
    check_chain,
    check_gemm,
    poisoned,
    random,
    relaid,
)
from tritongemm.bench.cases import LAYOUTS, Case
from tritongemm.core.tile_config import parse_tile

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPU.wgmma, reason="needs sm_90")]


def forms(*texts):
    return pytest.mark.parametrize("tile", [parse_tile(f"wgmma {t}") for t in texts], ids=str)


every_form = forms(
    "128x192x64 w8 s3 cluster 2",
    "128x128x64 s5 teams 2",
    "64x64x128 s3 teams 2 cluster 2",
    "112x128x64 w8 s5 cluster 2x2 swap",
    "80x64x64 s3 cluster 1x4 swap",
)


@every_form
@pytest.mark.parametrize("layout", LAYOUTS)
def test_batches_whose_last_cluster_is_half_empty(tile, layout):
    m = 9 * tile.height - 8
    a, b = Case("fp16", m, 1000, 328, layout, batch=7).operands(DEVICE)
    check_gemm(a, b, random(7, m, 1000), config=tile, a_scale=random(m), bias=random(7, 1, 1000))


@every_form
@pytest.mark.parametrize(("m", "n", "k"), [(8, 8, 8), (8, 40_000, 64), (30_000, 136, 72)])
def test_too_little_work_for_a_partner_or_a_whole_pipeline(tile, m, n, k):
    check_gemm(*Case("fp16", m, n, k, "nt").operands(DEVICE), config=tile)


@every_form
def test_split_k(tile):
    a, b = Case("fp16", 1100, 2000, 8 * tile.block_k - 8, "nt").operands(DEVICE)
    check_gemm(a, b, config=dataclasses.replace(tile, split_k=3), bias=random(2000))


@every_form
@pytest.mark.parametrize("n", [2000, 2003], ids=["stored", "drained"])
def test_several_launch_chunks_update_each_element_once(tile, n, cold_cache, monkeypatch):
    monkeypatch.setattr("tritongemm.kernels.gemm.tiling.CHUNK_BYTES", 2**21)
    c = relaid(random(7, 1100, n, dtype=torch.float16))
    check_gemm(*Case("fp16", 1100, n, 1008, "nt", batch=7).operands(DEVICE), c, out=c, config=tile)


@forms("128x320x32 w8 s7 cluster 2", "256x160x64 w8 s3")
@pytest.mark.parametrize("layout", ["nn", "tt"])
def test_the_largest_accumulators(tile, layout):
    a, b = Case("bf16", 3000, 4000, 520, layout).operands(DEVICE)
    out = poisoned((3000, 4000), torch.float32)
    check_gemm(a, b, out=out, config=tile, bias=random(4000), activation="silu", alpha=0.125)


@forms("128x192x1024 w8 s4 cluster 2", "128x128x512 s5 teams 2 cluster 2")
@pytest.mark.parametrize("out_dtype", [tg.uint2, tg.int4, torch.int32], ids=str)
def test_several_passes_to_packed_and_odd_results(tile, out_dtype):
    x, w = draw(tg.int2, 2400, 2500), draw(tg.int1, 3001, 2500)
    check_epilogue(x, tg.int2, w, tg.int1, config=tile, out_dtype=out_dtype, alpha=1 / 32)


@every_form
def test_a_chain_of_dependent_launches_sees_each_result(tile):
    check_chain(random(2048, 2048, dtype=torch.float16), tile)


@pytest.mark.parametrize(
    ("kind", "m", "text"),
    [
        ("bf16", 3, "8x64x128 s4 split 7 swap"),
        ("bf16", 250, "136x128x64 w8 s4 split 3 cluster 2 swap"),
        ("bf16", 100, "128x104x64 w8 s5 split 2 cluster 2x2"),
        ("int8", 300, "256x112x128 w8 s4 split 4"),
    ],
)
def test_a_cluster_sums_its_k_splits_with_no_workspace(kind, m, text):
    tile, n = parse_tile(f"wgmma {text}"), 328
    a, b = Case(kind, m, n, 9 * tile.block_k - 16, "nt", batch=2).operands(DEVICE)
    options = {"bias": random(n), "activation": "relu", "config": tile, "out_dtype": torch.float32}
    first = check_gemm(a, b, **options)
    assert bytes_beside_result(lambda: tg.gemm(a, b, **options)) == 0
    assert torch.equal(tg.gemm(a, b, **options), first)
