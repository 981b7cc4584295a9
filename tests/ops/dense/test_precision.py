"""No step is narrower than its inputs and its result ask for, and no rounding has a bias."""

import pytest
import torch

import tritongemm as tg
from tests.integers import draw
from tests.support import DEVICE, GPU, ones, random, tensor
from tritongemm.core.tile_config import parse_tile
from tritongemm.testing import reference

FINE = 1 + 2**-40


def fine(*shape):
    return FINE * ones(*shape, dtype=torch.float64)


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.float32, torch.int8, torch.complex64], ids=str
)
def test_a_float64_c_is_updated_in_float64(dtype):
    zeros = torch.zeros(2, 2, dtype=dtype, device=DEVICE)
    c = fine(2, 2).to(torch.promote_types(dtype, torch.float64))
    assert (tg.gemm(zeros, zeros, c, out=c) == FINE).all()
    if not dtype.is_complex:
        rows = tensor([1, 1], torch.int32)
        assert (tg.gather_scatter_gemm(zeros, zeros, c, out_rows=rows, out=c) == FINE).all()


def test_a_float64_result_has_a_float64_epilogue():
    one = ones(1, 1)
    assert tg.gemm(one, one, alpha=0.1, out_dtype=torch.float64).item() == 0.1


def test_a_float64_term_has_a_float64_epilogue():
    one = ones(1, 1, dtype=torch.int8)
    assert tg.gemm(one, one, alpha=-1, bias=fine(1)).item() == 2**-40
    for dtype in (torch.int32, torch.uint8, tg.int3):  # float32 would round 2.5 to 2
        got = tg.gemm(one, one[0], b_scale=2.5 * fine(1), out_dtype=dtype)
        assert (got.unpack() if dtype == tg.int3 else got).item() == 3


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("pool", [{}, {"pool": "avg"}, {"pool": "avg", "pool_size": 1}], ids=str)
def test_a_convolution_with_a_float64_scale(pool, grad):
    x, scale = ones(1, 2, 2, 1, dtype=torch.int8), fine(1).requires_grad_(grad)
    assert (tg.conv2d(x, x[:, :1, :1], scale=scale, out_dtype=torch.float64, **pool) == FINE).all()


def test_the_gradient_of_a_float64_scale():
    a, scale = ones(1, 1, dtype=torch.int8), fine(1).requires_grad_()
    tg.gemm(a, a, a_scale=fine(1), b_scale=scale, out_dtype=torch.float64).backward()
    assert scale.grad.item() == FINE


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "tile"),
    [
        (torch.float16, "wgmma 128x256x64 w8 s3"),
        (torch.bfloat16, "wgmma 192x128x64 w8 s3"),
        (torch.int8, "wgmma 128x128x128 w4 s4 teams 2"),
        (torch.float16, "tma 128x256x64 w8 s3"),
        (torch.float16, "pointer 128x128x64 w8 s3 split 2"),
    ],
    ids=str,
)
def test_float64_terms_in_the_fast_kernels(dtype, tile):
    if not GPU.wgmma:
        pytest.skip("these tiles are Hopper's")
    a, b = (draw(tg.int3, rows, 256).to(dtype) for rows in (2100, 2304))
    exact = reference.gemm(a, b.T)
    terms = {"c": -exact, "a_scale": fine(2100), "out_dtype": torch.float32}
    assert torch.equal(tg.gemm(a, b.T, **terms, config=parse_tile(tile)), exact * 2**-40)


def test_tanimoto_in_float64():
    rows = tg.pack(torch.arange(10, device=DEVICE) < tensor([[7], [10]]), tg.uint1)
    assert tg.binary_scores(rows, rows, metric="tanimoto", out_dtype=torch.float64)[0, 1] == 0.7


def check_tf32_rounds(multiply):
    """Just above a tie, so that rounding goes up and truncation down. Every sum is exact."""
    signs = [draw(tg.int1, rows, 96).float() for rows in (300, 264)]
    a, b = (x * (1 + 2**-11 + 2**-20) for x in signs)
    exact = reference.gemm(signs[0], signs[1].T) * (1 + 2**-10)
    assert torch.equal(multiply(a, signs[1].T), exact)
    assert torch.equal(multiply(signs[0], b.T), exact)


TF32_TILES = ["pointer 128x128x32 w8"]
if GPU.wgmma:
    TF32_TILES += ["pointer 16x64x32", "wgmma 128x256x32 w8", "wgmma 128x128x32 w8 s2"]
    TF32_TILES += ["wgmma 64x32x64 s4", "wgmma 64x64x32 s2"]
DENSE_TILES = ["tma 128x128x32 w8", "wgmma 128x192x32 w8 cluster 2", "wgmma 64x64x32 split 3"]


@pytest.mark.parametrize("tile", TF32_TILES + DENSE_TILES * GPU.wgmma)
def test_tf32_rounds_to_nearest(tile):
    check_tf32_rounds(lambda a, b: tg.matmul(a, b, precision="tf32", config=parse_tile(tile)))


@pytest.mark.parametrize("tile", TF32_TILES)
@pytest.mark.parametrize("gathered", [["a_rows"], ["b_cols"], ["a_rows", "b_cols"]], ids=str)
def test_gathered_tf32_rounds_to_nearest(tile, gathered):
    indices = {"a_rows": torch.arange(300), "b_cols": torch.arange(264)}
    options = {name: indices[name].to(DEVICE) for name in gathered}
    options |= {"precision": "tf32", "config": parse_tile(tile)}
    check_tf32_rounds(lambda a, b: tg.gather_scatter_gemm(a, b, **options))


@pytest.mark.gpu
def test_tf32_has_no_bias_on_positive_data():
    a, b = torch.rand(2, 1024, 512, device=DEVICE)
    errors = tg.matmul(a, b.T, precision="tf32") / reference.gemm(a, b.T) - 1
    assert errors.mean().abs() < 2**-16  # truncation gives about 2^-10.6


def test_tf32_keeps_inf_and_nan():
    nan = tensor([0x7FFFFFFF], torch.int32).view(torch.float32)
    got = tg.matmul(torch.cat([nan, tensor([-torch.inf])])[:, None], ones(1, 1), precision="tf32")
    assert str(got.tolist()) == "[[nan], [-inf]]"


WEIGHTS_TILES = [None, "pointer 64x64x64 via float"]
WEIGHTS_TILES += ["weights 16x64x128", "weights_tma 16x64x128 split 2"] * GPU.wgmma


@pytest.mark.parametrize("tile", WEIGHTS_TILES)
@pytest.mark.parametrize(("dtype", "zero"), [(torch.float32, False), (torch.bfloat16, True)])
def test_group_scales_beyond_float16(dtype, zero, tile):
    """Column by column they are tiny, ordinary, huge and zero."""
    a, values = ones(3, 256, dtype=torch.float16), draw(tg.uint4, 40, 256)
    scale = ((random(8, 40).abs() + 1) * tensor([1e-8, 1, 1e6, 0]).repeat(10)).to(dtype)
    terms = {"b_scale": scale, "group_size": 32}
    terms |= {"b_zero": torch.full_like(scale, 200, dtype=torch.uint8)} if zero else {}
    b, config = tg.pack(values, tg.uint4).T, tile and parse_tile(tile)
    got = tg.gemm(a, b, **terms, out_dtype=torch.float32, config=config)
    exact = reference.gemm(a, values.T, **terms)
    torch.testing.assert_close(got.double(), exact, rtol=2**-10, atol=0)


@pytest.mark.parametrize("group_size", [None, 32])
def test_tiny_scales_in_backward(group_size):
    a, b = ones(1, 32, dtype=torch.float16).requires_grad_(), ones(32, 4, dtype=torch.int8)
    y = tg.gemm(a, b, b_scale=1e-8 * ones(1, 4), group_size=group_size)
    y.backward(10_000 * torch.ones_like(y))
    assert a.grad[0].tolist() == pytest.approx([4e-4] * 32, rel=2**-9)
