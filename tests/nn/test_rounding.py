"""How `from_linear` chooses scales, zero points and values."""

import pytest
import torch

import tritongemm as tg
from tests.integers import values_of
from tests.support import DEVICE, random
from tritongemm.formats.tensor import plain
from tritongemm.nn import QuantLinear, rounding

SEARCHED = [tg.int2, tg.uint2, tg.int4, tg.uint4, tg.int7]


def rounded(weight, dtype, **options):
    linear = torch.nn.Linear(*weight.T.shape, False, "meta")
    linear.weight = torch.nn.Parameter(weight)
    return QuantLinear.from_linear(linear, dtype, **options)


def by_largest_magnitude(weight, most):
    groups = weight.unflatten(1, (-1, 128))
    scale = groups.abs().amax(2, keepdim=True) / most
    return ((groups / scale).round() * scale).flatten(1)


@pytest.mark.parametrize("dtype", [*SEARCHED, torch.int8], ids=str)
@pytest.mark.parametrize("size", [None, 96])
def test_each_weight_is_the_nearest_on_its_grid(dtype, size):
    weight = random(12, 160)
    weight[0], weight[1], weight[2, 7] = 0, weight[1].abs(), -40
    layer = rounded(given := weight.clone(), dtype, group_size=size)
    scale, zero = (
        x.T.repeat_interleave(size or 160, 1)[:, :160, None].float()
        for x in (layer.scale, 0 * layer.scale if layer.zero is None else layer.zero)
    )
    grid = (torch.tensor(values_of(dtype), device=DEVICE) - zero) * scale
    error = (layer.dequantize() - weight).abs()
    assert (error <= (grid - weight[..., None]).abs().amin(2) + 2**-16).all()
    assert (error <= 2.5 * scale[..., 0].abs()).all()  # nothing is clipped by much
    assert torch.equal(given, weight)


@pytest.mark.parametrize("dtype", SEARCHED, ids=str)
def test_every_level_is_used_and_the_error_falls(dtype):
    layer = rounded(weight := random(64, 512), dtype)
    assert plain(layer.qweight).unique().tolist() == sorted(values_of(dtype))
    simple = by_largest_magnitude(weight, 2 ** (dtype.bits - 1) - 1)
    assert (layer.dequantize() - weight).norm() < (1 - 2.0**-dtype.bits) * (simple - weight).norm()


@pytest.mark.parametrize(("sign", "zero"), [(1, 0), (-1, 15)])
def test_a_zero_point_follows_its_group(sign, zero):
    weight = sign * (torch.arange(128.0, device=DEVICE) % 16)[None] / 4
    layer = rounded(weight, tg.uint4)
    assert (layer.zero.item(), layer.scale.item()) == (zero, 0.25)
    assert torch.equal(layer.dequantize(), weight)


def test_the_spare_level_goes_to_the_larger_side():
    levels = torch.arange(-8.0, 8, device=DEVICE)
    layer = rounded(weight := torch.stack([levels, -levels]), tg.int4)
    assert layer.scale.tolist() == [[1, -1]]
    assert torch.equal(layer.dequantize(), weight)


def test_a_column_that_stands_out_is_kept_closer():
    weight = random(256, 128)
    weight[:, 5] *= 1.5
    error = (rounded(weight, tg.uint4).dequantize() - weight).square().mean(0)
    assert error[5] < error.median() / 2


@pytest.mark.parametrize("size", [2.0**-100, 2.0**100])
def test_the_values_do_not_depend_on_the_magnitude(size):
    weight = random(8, 256)
    usual, scaled = rounded(weight, tg.uint4), rounded(weight * size, tg.uint4)
    assert torch.equal(scaled.dequantize(), usual.dequantize() * size)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(tg.uint4, {}), (tg.float4, {"group_size": 16, "scale_dtype": torch.float8_e4m3fn})],
    ids=str,
)
def test_pieces_give_the_values_of_the_whole(monkeypatch, dtype, options):
    whole = rounded(weight := random(9, 128), dtype, **options)
    monkeypatch.setitem(rounding._AT_ONCE, DEVICE, 256)
    torch.testing.assert_close(rounded(weight, dtype, **options).dequantize(), whole.dequantize())


@pytest.mark.parametrize("dtype", [tg.int4, tg.uint4, torch.int8, tg.float4], ids=str)
def test_the_largest_float16_stays_finite(dtype):
    weight = torch.tensor([[65504, -24000, 0]], dtype=torch.float16, device=DEVICE)
    assert rounded(weight, dtype).dequantize()[0, 0].item() == pytest.approx(65504, rel=0.01)


def test_one_bit_keeps_signs_and_mean_magnitudes():
    weight = torch.tensor([[1.0, -3] * 16 + [-5]], device=DEVICE)
    assert rounded(weight, tg.int1, group_size=32).dequantize().tolist() == [[2, -2] * 16 + [-5]]
