"""Symmetric products in each kernel, and the scheduler's walk over a triangle."""

import pytest
import torch
import triton
import triton.language as tl

import tritongemm as tg
from tests.ops.syrk.calls import check_syrk, matrix
from tests.support import DEVICE, GPU, poisoned, relaid
from tritongemm.core import triangle
from tritongemm.core.hardware import INTERPRETED
from tritongemm.core.tile_config import parse_tile
from tritongemm.device import scheduler

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


@triton.jit(do_not_specialize=("down", "across", "group", "height", "width"))
def list_places(places, down, across, group, height, width):
    work = tl.program_id(0)
    row, column = scheduler._place_in_triangle((down, across, group), height, width, work)
    tl.store(places + 2 * work, row)
    tl.store(places + 2 * work + 1, column)


@pytest.mark.parametrize(
    ("side", "height", "width", "group"),
    [(1, 64, 8, 1), (1000, 128, 272, 3), (900, 192, 40, 2), (640, 64, 64, 10), (769, 64, 256, 4)],
)
def test_each_tile_of_a_triangle_comes_once(side, height, width, group):
    down, across = triton.cdiv(side, height), triton.cdiv(side, width)
    count = triangle.count_tiles(height, width, side)
    places = torch.empty(count, 2, dtype=torch.int32, device=DEVICE)
    list_places[(count,)](places, down, across, group, height, width)
    reaching = [[i, j] for i in range(down) for j in range(across) if j * width < (i + 1) * height]
    assert sorted(places.tolist()) == reaching


@pytest.mark.parametrize("dtype", [BF16, F32, torch.int8, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("out_dtype", [F16, F32, F64], ids=str)
def test_hoppers_model_offers_only_legal_tiles(dtype, out_dtype):
    options = {"of": tg.syrk, "arch": "sm_90", "out_dtype": out_dtype}
    options["precision"] = "tf32" if dtype == F32 else None
    for shape in ((4096, 4096), (768, 32768), (1001, 512), (3, 600, 9000)):
        a = torch.empty(shape, dtype=dtype, device="meta")
        tiles = tg.tile_configs(a, **options)
        assert tiles[0].loop == "wgmma"
        assert all(tg.explain(a, config=tile, **options).config == tile for tile in tiles)


def kernels(portable, warp_level, hopper):
    rows = portable + warp_level * (not INTERPRETED) + hopper * GPU.wgmma
    return pytest.mark.parametrize(
        ("dtype", "tile"), [(x, parse_tile(y)) for x, y in rows], ids=str
    )


every_kernel = kernels(
    [
        (F16, "pointer 32x64x32"),
        (F32, "pointer 64x16x32 split 2"),
        (tg.int3, "pointer 32x32x128 via planes"),
        *[(F16, "tma 64x64x32 s2")] * GPU.tma,
    ],
    [(F32, "mma_sync 64x128x16 s2"), (tg.int1, "mma_sync 64x64x512 via planes")],
    [
        (BF16, "wgmma 128x256x64 w8 s4 cluster 2"),
        (BF16, "wgmma 192x192x64 w8 s4 cluster 1x2"),
        (BF16, "wgmma 128x272x64 w8 s4"),
        (F16, "wgmma 64x48x64 s4 cluster 2x2"),
        (F16, "wgmma 128x128x64 w8 s4 split 2"),
        (torch.int8, "wgmma 128x144x128 w8 s3"),
        (torch.float8_e4m3fn, "wgmma 128x128x128 w8 s4"),
        (tg.int2, "wgmma 128x128x1024 w8 s4 via planes"),
        (F64, "mma_sync 64x128x16 s4"),
    ],
)
SIDE, DEPTH = (88, 80) if INTERPRETED else (2504, 400)  # on a GPU, two raster groups and some waves


@every_kernel
def test_both_halves(dtype, tile):
    check_syrk(matrix(dtype, 2, SIDE // (2 if tile.split_k > 1 else 1), DEPTH), config=tile)


@every_kernel
@pytest.mark.parametrize("fill", triangle.FILLS)
@pytest.mark.sweep
def test_in_place(dtype, tile, fill):
    a = matrix(dtype, SIDE, DEPTH)
    c = relaid(matrix(F16, SIDE, SIDE) * 9, pitch_multiple=64).to(tg.syrk(a[:1]).dtype)
    check_syrk(a, c, alpha=-1, beta=2, fill=fill, out=c, config=tile)


@every_kernel
@pytest.mark.sweep
def test_a_result_whose_rows_are_not_aligned(dtype, tile):
    a = matrix(dtype, SIDE - 5, DEPTH)
    check_syrk(a, out=poisoned((SIDE - 5, SIDE - 5), tg.syrk(a[:1]).dtype), config=tile)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "precision"),
    [(BF16, None), (F32, "tf32"), (F32, "tf32x3"), (torch.complex64, "tf32"), (F64, None)],
)
@pytest.mark.parametrize(("n", "k"), [(3000, 1000), (200, 100_000)])
def test_the_tuned_tile_for_a_transposed_operand(n, k, dtype, precision):
    check_syrk(matrix(dtype, k, n).mH, precision=precision)


@pytest.mark.gpu
def test_several_launches_share_a_large_triangle():
    x = matrix(tg.int2, 16000, 24000).unpack()
    got = tg.syrk(x.bfloat16(), out_dtype=F32)  # whose sums are exact
    assert torch.equal(got, got.T)
    assert torch.equal(got[::7], (x[::7].double() @ x.double().T).float())
