"""Convolutions and searches in each loop, on each path, forced in turn."""

import pytest
import torch

import tritongemm as tg
from tests.integers import as_a, draw
from tests.ops.binary_calls import (
    bits,
    check_conv,
    check_range,
    check_scores,
    check_search,
    operands,
    spreading_terms,
)
from tests.support import GPU
from tritongemm.core.hardware import INTERPRETED
from tritongemm.core.tile_config import parse_tile
from tritongemm.kernels.topk import top_k


def routes(portable, warp_level, hopper):
    texts = portable + warp_level * (not INTERPRETED) + hopper * GPU.wgmma
    return pytest.mark.parametrize("tile", list(map(parse_tile, texts)), ids=str)


every_packed_route = routes(
    ["pointer 64x32x128 via planes", "pointer 64x32x32 via widen", "pointer 64x32x128 via int8"],
    [
        "mma_sync 64x64x512 via planes",
        "mma_sync 32x32x128 via int4",
        "mma_sync 32x32x64 via widen",
        "mma_sync 32x32x64 via int8",
    ],
    ["wgmma 128x64x512 w8 via planes", "wgmma 64x96x256 via planes", "wgmma 64x32x64 via int8"],
)


@every_packed_route
@pytest.mark.parametrize("x_type", [tg.int1, tg.int3], ids=str)
@pytest.mark.sweep
def test_signed_pixels_at_the_borders(tile, x_type):
    x, w = operands(x_type, (2, 6, 5, 140), tg.int1, (37, 3, 2, 140))
    check_conv(x, w, stride=(2, 1), padding=(2, 1), config=tile)


@every_packed_route
@pytest.mark.sweep
def test_the_whole_epilogue(tile):
    x, w = operands(tg.uint2, (3, 7, 7, 96), tg.int1, (70, 3, 3, 96))
    residual = as_a(draw(tg.uint2, 3, 7, 7, 70), tg.uint2)
    options = {"residual": residual, "residual_scale": -0.5, "activation": "relu", "pool": "max"}
    terms = spreading_terms(x, w, padding=1)
    check_conv(x, w, out_dtype=tg.uint2, config=tile, **options, **terms)


@routes(["pointer 32x32x128 via planes"], ["mma_sync 32x32x512 via planes"], [])
def test_filters_of_several_planes(tile):
    x, w = operands(tg.int2, (1, 5, 5, 33), tg.int3, (9, 2, 2, 33))
    check_conv(x, w, padding=1, pool="avg", config=tile)


@routes(["pointer 64x32x32"], ["mma_sync 128x64x64 s2"], [])
@pytest.mark.parametrize("channels", [1, 3, 4, 7, 12])
def test_bytes_in_few_channels(tile, channels):
    x, w = operands(torch.uint8, (2, 11, 9, channels), torch.int8, (20, 5, 5, channels))
    check_conv(x, w, stride=2, padding=2, config=tile)


@routes(["pointer 64x32x32"], [], [f"wgmma 128x32x{line} w8 s4" for line in (32, 64, 128)])
def test_unsigned_bytes_in_lines_of_each_length(tile):
    x, w = operands(torch.uint8, (2, 11, 9, 48), torch.int8, (20, 3, 3, 48))
    check_conv(x, w, padding=1, config=tile)


@routes(
    ["pointer 16x128x128 via planes", "pointer 16x256x128 via widen"],
    ["mma_sync 16x128x1024 s2 via planes", "mma_sync 64x128x512 via planes"],
    ["wgmma 64x256x1024 via planes", "wgmma 192x128x512 w8 via planes"],
)
@pytest.mark.parametrize("metric", ["hamming", "tanimoto"])
def test_searches(tile, metric, monkeypatch, cold_cache):
    monkeypatch.setattr(top_k, "_BLOCK_ROWS", (128, 128))
    queries, database = (
        bits(3 if INTERPRETED else 301, 200),
        bits(777 if INTERPRETED else 40004, 200),
    )
    check_search(queries, database, 3, metric, tile)
    check_scores(queries, database, metric, tile)
    check_range(queries, database, 85 if metric == "hamming" else 0.4, metric, config=tile)


def test_scores_with_split_k():
    check_scores(bits(5, 600), bits(9, 600), "tanimoto", parse_tile("pointer 16x16x128 split 2"))


def every_tile(a, b, **arguments):
    tiles = [] if INTERPRETED else tg.tile_configs(a, b, arch="native", **arguments)
    return pytest.mark.parametrize("tile", tiles, ids=str)


def blank(dtype, *shape):
    return tg.pack(torch.empty(shape, dtype=torch.int8, device="meta"), dtype)


@pytest.mark.gpu
@every_tile(blank(tg.uint2, 41, 29, 30, 256), blank(tg.int1, 250, 3, 3, 256), of=tg.conv2d)
def test_every_convolution_tile_over_several_waves(tile):
    x, w = operands(tg.uint2, (41, 29, 30, 256), tg.int1, (250, 3, 3, 256))
    check_conv(x, w, out_dtype=tg.uint2, config=tile, **spreading_terms(x, w, padding=1))


@pytest.mark.gpu
@every_tile(blank(tg.uint1, 300, 1000), blank(tg.uint1, 70001, 1000), of=tg.binary_topk, k=10)
def test_every_search_tile_over_several_waves(tile):
    check_search(bits(300, 1000), bits(70001, 1000), 10, config=tile)


@pytest.mark.gpu
@every_tile(
    blank(tg.uint1, 300, 1000), blank(tg.uint1, 70001, 1000), of=tg.binary_range, threshold=1
)
def test_every_range_tile_over_several_waves(tile):
    check_range(bits(300, 1000), bits(70001, 1000), 470, mask=bits(70001), config=tile)
