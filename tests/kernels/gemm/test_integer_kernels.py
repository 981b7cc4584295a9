"""Each loop on each path for packed operands, forced in turn."""

import dataclasses

import pytest
import torch

import tritongemm as tg
from tests.integers import INTEGERS, PACKED, check_epilogue, check_product, draw
from tests.support import GPU, random
from tritongemm.bench.cases import Case
from tritongemm.core.hardware import INTERPRETED
from tritongemm.core.tile_config import parse_tile
from tritongemm.kernels.dispatch.candidates import kernel_tiles
from tritongemm.ops.explain.lookup import problem_of

ROUTES = [
    "pointer 32x32x256 via planes",
    "pointer 32x32x256 via widen",
    "pointer 32x32x256 via int8",
]
if not INTERPRETED:
    ROUTES += [
        "mma_sync 32x32x512 via planes",
        "mma_sync 32x32x128 via int4",
        "mma_sync 32x32x128 via widen",
        "mma_sync 32x32x64 via int8",
    ]
if GPU.wgmma:
    ROUTES += ["wgmma 64x32x512 via planes", "wgmma 64x32x64 via int8"]
every_route = pytest.mark.parametrize("tile", list(map(parse_tile, ROUTES)), ids=str)


def is_packed(dtype):
    return not isinstance(dtype, torch.dtype)


def tile_for(tile, *types):
    """None if the tile's path cannot take these types. Plain operands have no path."""
    if tile.path == "int4" and not all(is_packed(t) and t.bits <= 4 for t in types):
        return None
    if any(map(is_packed, types)):
        return tile
    return dataclasses.replace(tile, path=None) if tile.path == "int8" else None


@pytest.mark.sweep
@every_route
@pytest.mark.parametrize("a_type", INTEGERS, ids=str)
@pytest.mark.sweep
def test_every_pair_of_types_at_ragged_sizes(tile, a_type):
    lengths, partners = (1, 7, 129, 1000), INTEGERS
    if INTERPRETED:  # each type still meets each path as a and as b, and each length
        index = INTEGERS.index(a_type)
        lengths, partners = [lengths[index % 4]], [INTEGERS[(5 * index + 7) % 16]]
    pairs = [(b_type, tile_for(tile, a_type, b_type)) for b_type in partners]
    if not (pairs := [(b_type, config) for b_type, config in pairs if config]):
        pytest.skip("the path takes no such pair")
    compiles_for_each_pair = (tile.loop, tile.path) == ("pointer", "widen")
    for i, (b_type, config) in enumerate(pairs):
        for k in [lengths[i % len(lengths)]] if compiles_for_each_pair else lengths:
            check_product(a_type, b_type, 19, 20 if INTERPRETED else 44, k, config=config)


@every_route
@pytest.mark.sweep
def test_batches_and_split_k(tile):
    split = dataclasses.replace(tile, split_k=3)
    check_product(tg.int2, tg.int4, 5, 36, 1100, a_batch=(2, 1), b_batch=(2,), config=split)


@every_route
@pytest.mark.parametrize("out_dtype", [tg.int1, tg.uint3, tg.int4, torch.int16], ids=str)
@pytest.mark.sweep
def test_narrow_results(tile, out_dtype):
    x, w = draw(tg.int2, 2, 35, 200), draw(tg.int1, 77, 200)
    terms = {"b_scale": random(77) / 4, "bias": random(77)}
    check_epilogue(x, tg.int2, w, tg.int1, config=tile, out_dtype=out_dtype, **terms)


@pytest.mark.gpu
@pytest.mark.parametrize("sides", ["16x128", "32x64", "128x128"])
def test_packed_results_however_the_warps_share_a_tile(sides):
    x, w = draw(tg.uint2, 150, 700), draw(tg.int1, 333, 700)
    tile = parse_tile(f"mma_sync {sides}x512 via planes")
    check_epilogue(x, tg.uint2, w, tg.int1, config=tile, out_dtype=tg.uint3, alpha=1 / 16)


@pytest.mark.gpu
@every_route
def test_sums_that_fit_int32_though_those_of_the_codes_do_not(tile):
    for a_type, b_type, k in [(tg.int7, tg.int7, 2**20), (torch.uint8, tg.int7, 2**19)]:
        if config := tile_for(tile, a_type, b_type):
            x, w = draw(a_type, 2, k) // 64, draw(b_type, 4, k) // 16 - 59
            check_epilogue(x, a_type, w, b_type, config=config)
    check_product(tg.int4, tg.uint4, 2, 4, 2**19, config=tile)


def tiles_of(kind, loop, path):
    problem = problem_of(*Case(kind, 4096, 4096, 65536, "nt").operands("meta"), arch="native")
    return [(kind, tile) for tile in kernel_tiles(problem, loop, path) if tile.split_k == 1]


EVERY_TILE = []
if not INTERPRETED:
    for route in [("w2a2", "planes"), ("w4a4", "int4"), ("int4", "widen"), ("w4a8", "widen")]:
        EVERY_TILE += tiles_of(route[0], "mma_sync", route[1])
    EVERY_TILE += tiles_of("uint8", "mma_sync", None) + tiles_of("w4a4", "pointer", "widen")
if GPU.wgmma:
    EVERY_TILE += tiles_of("w2a2", "wgmma", "planes") + tiles_of("uint1", "wgmma", "planes")
    EVERY_TILE += tiles_of("uint8", "wgmma", None)


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "tile"), EVERY_TILE, ids=str)
def test_every_tile_over_several_waves(kind, tile):
    sizes = 19 * tile.height - 3, 15 * tile.width - 16, 11 * tile.block_k - 16
    check_product(*Case(kind, *sizes).dtypes, *sizes, config=tile)


@pytest.mark.gpu
@pytest.mark.skipif(not GPU.wgmma, reason="needs sm_90")
@pytest.mark.parametrize(
    ("text", "out_dtype"),
    [
        *(("128x256x1024 w8 s4", dtype) for dtype in (*PACKED[::3], torch.int32, torch.float64)),
        ("192x192x1024 w8 s4", tg.int2),
        ("256x128x512 w8 s4", tg.uint4),
        ("256x64x256 w4 s4", torch.int8),
        ("64x256x256 w4 s2", torch.int32),
    ],
    ids=str,
)
def test_odd_rows_and_packed_results_over_several_waves(text, out_dtype):
    x, w = draw(tg.int2, 2500, 5000), draw(tg.int1, 4001, 5000)
    tile = parse_tile(f"wgmma {text}")
    check_epilogue(x, tg.int2, w, tg.int1, config=tile, out_dtype=out_dtype, alpha=1 / 32)


@pytest.mark.parametrize("out_dtype", [tg.int1, tg.int4], ids=str)
def test_plain_operands_give_packed_results_in_every_kernel(out_dtype):
    x, w = draw(torch.int8, 70, 48), draw(torch.int8, 45, 48)
    for loop in {text.split()[0] for text in ROUTES}:
        tile = tg.TileConfig(64, 32, 64, loop=loop)
        check_epilogue(x, x.dtype, w, w.dtype, config=tile, out_dtype=out_dtype, alpha=2.0**-13)
