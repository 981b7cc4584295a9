"""Gates and users' activations in every kernel, with each of their ways to store."""

import pytest
import torch

import tritongemm as tg
from tests.activations import CLAMPED_SWIGLU, NOT_FOR_GLUON, SQUARED_RELU
from tests.ops.dense.test_gated import both_layouts, check
from tests.support import DEVICE, GPU, random
from tritongemm.core.tile_config import parse_tile
from tritongemm.testing import accuracy, reference

pytestmark = pytest.mark.gpu

hopper = pytest.mark.skipif(not GPU.wgmma, reason="needs sm_90")
BF16 = torch.bfloat16


def _weights(k, n, dtype, layout):
    return random(k, n, dtype=dtype) if layout == "n" else random(n, k, dtype=dtype).T


@hopper
@both_layouts
@pytest.mark.parametrize("layout", "nt")
@pytest.mark.parametrize(
    "tile",
    [
        "wgmma 128x256x64 w8 s4 cluster 2",
        "wgmma 128x192x64 w8 s4 cluster 1x2",
        "wgmma 128x320x64 w8 s3",
        "wgmma 192x128x64 w8 s4",
        "wgmma 64x64x128 w4 s4 split 2",
        "wgmma 128x128x64 w4 s4 teams 2",
        "tma 128x128x64 w8 s3",
        "pointer 128x256x64 w8 s3",
    ],
)
def test_16_bit_tiles(tile, layout, gated):
    a, b = random(3000, 264, dtype=BF16), _weights(264, 2 * 1040, BF16, layout)
    terms = {"bias": random(2080), "alpha": 0.1, "config": parse_tile(tile)}
    check(a, b, activation=CLAMPED_SWIGLU, gated=gated, **terms)


@hopper
@pytest.mark.parametrize("out_layout", [{}, {"offset": 1}], ids=["by TMA", "by store warps"])
@pytest.mark.parametrize(
    ("tile", "gated"),
    [
        ("wgmma 40x64x128 w4 s4 swap", "interleaved"),
        ("wgmma 104x256x64 w8 s4 swap", "interleaved"),
        ("wgmma 128x208x64 w8 s4", "interleaved"),
        ("wgmma 128x128x64 w8 s4", "halves"),
    ],
)
def test_swap_ab_and_narrow_widths(tile, gated, out_layout):
    a, b = random(333, 256, dtype=BF16), _weights(256, 2 * 528, BF16, "t")
    check(a, b, activation="silu", gated=gated, config=parse_tile(tile), layout=out_layout)


@hopper
def test_a_float32_result_of_halves_is_wider_than_a_swizzle():
    a, b = random(333, 256, dtype=BF16), _weights(256, 2 * 528, BF16, "t")
    terms = {"activation": "silu", "gated": "halves"}
    tile = parse_tile("wgmma 128x256x64 w8 s3")
    got = tg.gemm(a, b, **terms, out_dtype=torch.float32, config=tile)
    assert accuracy.error_ratio(got, a, b, **terms) <= 1


@both_layouts
@pytest.mark.parametrize("half", [100, 208])
@pytest.mark.parametrize(
    ("dtype", "precision"),
    [
        (BF16, None),
        (torch.float32, "ieee"),
        (torch.float32, "tf32"),
        (torch.float64, None),
        (torch.int8, None),
        (torch.uint8, None),
    ],
    ids=str,
)
def test_each_kernels_first_tile(dtype, precision, half, gated):
    a, b = random(700, 512, dtype=dtype), _weights(512, 2 * half, dtype, "t")
    options = {
        "activation": "silu",
        "gated": gated,
        "precision": precision,
        "bias": random(2 * half),
    }
    options["alpha"] = 0.1 if dtype.is_floating_point else 1e-5
    for tile in {each.loop: each for each in tg.tile_configs(a, b, **options)[::-1]}.values():
        check(a, b, config=tile, **options)


@both_layouts
@pytest.mark.parametrize("m", [5, 300])
@pytest.mark.parametrize("a_type", [None, tg.uint1, tg.int4], ids=str)
def test_each_path_of_packed_weights(a_type, m, gated):
    b = tg.pack(random(2 * 272, 1024, dtype=torch.int8) >> 4, tg.int4).T
    options = {"activation": SQUARED_RELU, "gated": gated, "alpha": 0.01, "bias": random(544)}
    if a_type:
        a = tg.pack(random(m, 1024, dtype=torch.bool), a_type)
    else:
        a = random(m, 1024, dtype=torch.float16)
        options |= {"b_scale": random(8, 544, dtype=torch.float16), "group_size": 128}
    tiles = tg.tile_configs(a, b, **options)[::-1]
    for tile in {(each.loop, each.path): each for each in tiles}.values():
        check(a, b, config=tile, **options)


@both_layouts
@pytest.mark.parametrize("m", [3, 200, 2100])
def test_gradients_with_the_chosen_tile(m, gated):
    a, w = (random(rows, 512, dtype=BF16).requires_grad_() for rows in (m, 2 * 1104))
    grad, options = random(m, 1104, dtype=BF16), {"activation": "silu", "gated": gated}
    wide = [x.detach().double().requires_grad_() for x in (a, w)]
    results = (
        tg.gemm(a, w.T, alpha=0.05, **options),
        reference.gemm(wide[0], wide[1].T, alpha=0.05, **options),
    )
    got, exact = (
        (y, *torch.autograd.grad(y, leaves, grad.to(y.dtype)))
        for y, leaves in zip(results, ((a, w), wide), strict=True)
    )
    assert (
        max(accuracy.layer_error_ratio(*pair, BF16) for pair in zip(got, exact, strict=True)) <= 1
    )


@both_layouts
@pytest.mark.parametrize("indexed", ["b_cols", "out_rows", "offsets"])
def test_gather_scatter(indexed, gated):
    a, b = random(900, 256, dtype=BF16), random(3, 640, 256, dtype=BF16).mT / 16
    named = {
        "b_cols": {"b": b[0], "b_cols": torch.randint(640, (480,), device=DEVICE)},
        "out_rows": {
            "b": b[0],
            "out_rows": torch.randint(99, (900,), device=DEVICE),
            "out_shape": (99, 320),
        },
        "offsets": {"b": b, "offsets": torch.tensor([131, 131, 850], device=DEVICE)},
    }[indexed] | {"a": a, "activation": "silu", "gated": gated}
    exact = reference.gather_scatter_gemm(**named)
    for tile in {each.loop: each for each in tg.tile_configs(**named)[::-1]}.values():
        got = tg.gather_scatter_gemm(**named, config=tile)
        assert accuracy.layer_error_ratio(got, exact, BF16) <= 1


@hopper
def test_an_activation_that_does_not_compile():
    x, tile = random(128, 128, dtype=BF16), parse_tile("wgmma 128x128x64 w8 s4")
    with pytest.raises(ValueError, match=r"_new_block.* must be elementwise"):
        tg.gemm(x, x.T, activation=NOT_FOR_GLUON, config=tile)
