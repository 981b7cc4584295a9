"""The Gluon kernels on float8 and float4, with their tiles forced."""

import pytest
import torch

import tritongemm as tg
from tests.minifloats import (
    E4M3,
    E5M2,
    E8M0,
    by_block,
    check,
    check_every_scale,
    check_every_weight,
    check_indexed,
    float_weights,
    groups,
    scales,
)
from tests.quantized import HALVES, weights
from tests.support import DEVICE, GPU, random, tensor
from tritongemm.core.tile_config import parse_tile
from tritongemm.kernels.dispatch.candidates import kernel_tiles
from tritongemm.ops.explain.lookup import problem_of
from tritongemm.testing import reference

pytestmark = pytest.mark.gpu
on_hopper = pytest.mark.skipif(not GPU.wgmma, reason="needs sm_90")

WEIGHT_KERNELS = ["weights", "weights_tma"] if GPU.wgmma else ["weights"]
TILES = [
    "128x256x128 w8 s4 cluster 2",
    "128x192x128 w8 s2",
    "256x128x128 w8 s3 cluster 1x2",
    "192x128x128 w8 s4",
    "128x128x128 w4 s4 teams 2",
    "128x128x256 w8 s2 split 2",
    "208x128x128 w8 s3 swap",
    "48x64x256 w4 s4 swap",
    "16x64x256 w4 s4 split 3 swap",
]


def scaled(kind, m, n, k, experts=()):
    if kind in ("rows", "fast"):
        precision = "fast" if kind == "fast" else None
        return {"a_scale": scales(m), "b_scale": scales(*experts, n), "precision": precision}
    size, is_square = {"blocks": (128, True), "lines": (128, False), "small": (96, True)}[kind]
    return by_block(m, n, k, size, is_square, experts)


@on_hopper
@pytest.mark.parametrize("kind", ["rows", "fast", "blocks", "lines", "small"])
@pytest.mark.parametrize("tile", TILES)
def test_each_shape_of_tile_with_ragged_edges(tile, kind):
    for m, n, k in ((2100, 2200, 1168), (150, 136, 400)):
        a, b = random(m, k).to(E4M3), float_weights(E5M2, n, k)
        check(a, b, parse_tile(f"wgmma {tile}"), torch.bfloat16, **scaled(kind, m, n, k))


@on_hopper
@pytest.mark.parametrize(
    ("n", "gated"), [(1024, "halves"), (544, "halves"), (544, "interleaved"), (1001, None)]
)
def test_block_scales_follow_gates_and_store_warps(n, gated):
    a, b, terms = random(300, 512).to(E4M3), float_weights(E4M3, n, 512), by_block(300, n, 512)
    tile = parse_tile("wgmma 128x256x128 w8 s3")
    check(a, b, tile, **terms, alpha=0.05, activation="silu", gated=gated)


@on_hopper
def test_every_tile_gives_the_same_bits():
    a, b, terms = random(300, 640).to(E4M3), float_weights(E4M3, 400, 640), by_block(300, 400, 640)
    unsplit = [parse_tile(f"wgmma {tile}") for tile in TILES if "split" not in tile]
    first, *others = (tg.gemm(a, b, **terms, config=x, out_dtype=torch.bfloat16) for x in unsplit)
    assert all(torch.equal(first, other) for other in others)


@on_hopper
@pytest.mark.parametrize("k", [512, 4096, 32768])
@pytest.mark.parametrize("loop", ["wgmma", "pointer"])
def test_sums_are_as_accurate_as_torchs(loop, k):
    a, b, one = random(256, k).to(E4M3), float_weights(E4M3, 256, k), tensor(1.0)
    exact = reference.gemm(a, b)
    ours = tg.matmul(a, b, out_dtype=torch.float32, config=parse_tile(f"{loop} 128x128x128 w8"))
    theirs = torch._scaled_mm(a, b, one, one, out_dtype=torch.float32)
    assert (ours - exact).norm() <= 1.1 * (theirs - exact).norm()


def grouped(rows, m):
    ends = tensor([0, 5, 5, 45, 110, 250, 700, m - 3], torch.int32)
    return {"offsets": ends, "a_rows": torch.randint(-1, rows, (m,), device=DEVICE)}


@on_hopper
@pytest.mark.parametrize("kind", ["rows", "blocks", "small"])
@pytest.mark.parametrize("tile", ["128x256x128 w8 s4", "64x128x256 w4 s3"])
@pytest.mark.parametrize("gathers", [True, False])
def test_groups(tile, kind, gathers):
    m, n, k = 3000, 2064, 656
    terms = grouped(m, m) | scaled(kind, m, n, k, (8,))
    terms["a_rows"] = terms["a_rows"] if gathers else None
    a, b = random(m, k).to(E4M3), float_weights(E4M3, 8, n, k)
    check_indexed(a, b, parse_tile(f"wgmma {tile}"), torch.bfloat16, **terms)


@pytest.mark.parametrize("half", HALVES, ids=str)
@pytest.mark.parametrize("loop", WEIGHT_KERNELS)
def test_every_code_decodes_exactly_in_registers(loop, half):
    tile = tg.TileConfig(16, 64, 128, loop=loop)
    for dtype in (E4M3, E5M2, tg.float4):
        check_every_weight(dtype, half, tile)
    for dtype, size in ((E8M0, 32), (E4M3, 16), (E5M2, 64)):
        check_every_scale(dtype, size, half, tile)


@pytest.mark.parametrize(
    ("dtype", "size", "scale_dtype"),
    [
        (tg.float4, 32, E8M0),
        (tg.float4, 16, E4M3),
        (E4M3, 128, torch.float32),
        (tg.uint4, 16, torch.bfloat16),
    ],
    ids=str,
)
@pytest.mark.parametrize("tile", ["16x64x256 w4 s3", "128x128x128 w8 s3"])
@pytest.mark.parametrize("loop", WEIGHT_KERNELS)
def test_each_format_of_weights(loop, tile, dtype, size, scale_dtype):
    m, n, k = 150, 1040, 1168
    b = (float_weights if dtype.is_floating_point else weights)(dtype, n, k)
    terms = {"b_scale": scales(groups(size, k), n, dtype=scale_dtype), "group_size": size}
    if dtype == tg.uint4:
        terms["b_zero"] = torch.randint(16, (groups(size, k), n), device=DEVICE).byte()
    check(random(m, k, dtype=torch.bfloat16), b, parse_tile(f"{loop} {tile}"), **terms)


@pytest.mark.parametrize("gathers", [True, False])
@pytest.mark.parametrize("loop", WEIGHT_KERNELS)
def test_every_tile_for_groups_of_weights(loop, gathers):
    m, n, k = 1300, 4112, 416
    a, b = random(m, k, dtype=torch.bfloat16), float_weights(tg.float4, 8, n, k)
    terms = grouped(m, m) | {"b_scale": scales(8, k // 32, n, dtype=E8M0), "group_size": 32}
    terms["a_rows" if gathers else "out_rows"] = terms.pop("a_rows")
    terms |= {} if gathers else {"out_shape": (m, n)}
    tiles = list(kernel_tiles(problem_of(a, b, **terms), loop, "widen"))
    assert tiles
    for tile in tiles:
        check_indexed(a, b, tile, torch.bfloat16, **terms)
