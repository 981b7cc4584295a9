import pytest
import torch

import tritongemm as tg
from tests.integers import PACKED, as_a, draw
from tests.ops.binary_calls import check_conv, operands, spreading_terms
from tests.support import bytes_beside_result, ones, random, relaid, tensor
from tritongemm.formats.tensor import plain
from tritongemm.ops.common import unfused
from tritongemm.testing import reference


def small_layer(channels=40, filters=36):
    return operands(tg.uint2, (2, 5, 7, channels), tg.int1, (filters, 3, 3, channels))


def test_padding_is_zero_where_no_bit_means_zero():
    x = tg.pack(-ones(1, 3, 3, 5, dtype=torch.int8), tg.int1)
    got = tg.conv2d(x, x, padding=1)
    assert got.dtype == torch.int32
    assert got[0, :, :, 0].tolist() == [[20, 30, 20], [30, 45, 30], [20, 30, 20]]


def test_filters_are_not_flipped():
    x = tensor([1, 2, 3, 4, 5, 6], torch.uint8).view(1, 2, 3, 1)
    w = tensor([1, 10], torch.int8).view(1, 1, 2, 1)
    assert tg.conv2d(x, w)[0, :, :, 0].tolist() == [[21, 32], [54, 65]]


@pytest.mark.parametrize("out_dtype", [tg.int1, tg.uint2, tg.int4, tg.uint4, tg.int7], ids=str)
def test_a_packed_result_is_the_next_layers_input(out_dtype):
    x, w = small_layer()
    y = check_conv(x, w, out_dtype=out_dtype, **spreading_terms(x, w, out_dtype, padding=1))
    assert len(y.unpack().unique()) >= min(4, 2**out_dtype.bits)
    check_conv(y, as_a(draw(tg.int1, 5, 2, 2, 36), tg.int1), padding=1)


@pytest.mark.parametrize(
    "kind", [tg.int1, tg.uint2, tg.int4, tg.int5, torch.int8, torch.half], ids=str
)
@pytest.mark.parametrize("pool", [None, "max"])
def test_residuals(kind, pool):
    x, w = small_layer(filters=70)
    shape = (2, 5, 7, 70)
    residual = as_a(draw(kind, *shape), kind) if kind in PACKED else random(*shape, dtype=kind)
    got = check_conv(x, w, padding=1, residual=residual, residual_scale=-3, pool=pool)
    assert got.dtype == (torch.float32 if kind is torch.half else torch.int32)


POOLS = [
    {},
    {"pool_size": 3, "pool_stride": 2},
    {"pool_size": (3, 2), "pool_stride": (2, 1), "pool_padding": 1},
]


@pytest.mark.parametrize("out_dtype", [None, tg.uint2, tg.int4], ids=str)
@pytest.mark.parametrize("shape", POOLS, ids=["fused", "overlapping", "padded"])
@pytest.mark.parametrize("pool", ["max", "avg"])
@pytest.mark.sweep
def test_pools(pool, shape, out_dtype):
    x, w = small_layer()
    terms = spreading_terms(x, w, out_dtype or tg.int4, padding=1)
    activation = "relu" if pool == "avg" else None
    check_conv(x, w, pool=pool, activation=activation, out_dtype=out_dtype, **terms, **shape)


@pytest.mark.parametrize("shape", POOLS[::2], ids=["fused", "padded"])
def test_the_type_of_pooled_integers(shape):
    x, w = small_layer()
    assert (
        check_conv(x, w, pool="max", bias=tensor(-999, torch.int32), **shape).dtype == torch.int32
    )
    assert check_conv(x, w, pool="avg", **shape).dtype == torch.float32


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("corner", [(0, 0), (0, 1), (1, 0), (1, 1)], ids=str)
def test_a_maximum_keeps_nan(size, corner):
    x, residual = ones(1, 3, 3, 1, dtype=torch.int8), ones(1, 3, 3, 1)
    residual[0][corner] = torch.nan
    options = {"residual": residual, "pool": "max", "pool_size": size}
    assert tg.conv2d(x, x[:, :1, :1], **options).isnan().all()
    assert tg.conv2d(x, x[:, :1, :1], out_dtype=torch.int8, **options).item() == 0


@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.uint8], ids=str)
def test_other_results_with_a_scale_that_is_a_number(out_dtype):
    got = check_conv(*small_layer(), scale=0.3, activation="silu", out_dtype=out_dtype)
    assert got.dtype == out_dtype


@pytest.mark.parametrize("channels", [3, 4, 16])
def test_any_strides_and_alignment(channels):
    x, w = draw(torch.uint8, 2, 6, 5, channels), draw(torch.int8, 9, 3, 3, channels)
    check_conv(relaid(x, offset=1), relaid(w, offset=3), scale=relaid(random(9), step=2))
    residual = random(4, 1, 9).expand(2, 4, 3, 9)
    check_conv(relaid(x, order=[0, 3, 1, 2]), relaid(w, step=2), residual=residual)


def test_shared_bytes_with_gaps():
    data = random(1, 4, 8, 16, dtype=torch.uint8)[:, :, 1:5]
    x = tg.PackedTensor.from_bytes(data, tg.int1)
    check_conv(x, as_a(draw(tg.int1, 4, 3, 3, 128), tg.int1), padding=1)


@pytest.mark.parametrize("dtype", [tg.int1, torch.int8], ids=str)
@pytest.mark.parametrize(
    ("x_shape", "filters", "shape"),
    [
        ((0, 4, 4, 8), 3, (0, 2, 2, 3)),
        ((2, 4, 4, 8), 0, (2, 2, 2, 0)),
        ((2, 4, 4, 0), 3, (2, 2, 2, 3)),
        ((2, 0, 4, 8), 3, (2, 1, 2, 3)),
    ],
    ids=["images", "filters", "channels", "rows"],
)
def test_nothing_to_multiply_leaves_the_bias(x_shape, filters, shape, dtype):
    x, w = operands(dtype, x_shape, dtype, (filters, 1, 3, x_shape[3]))
    padding, bias = (0 if x_shape[1] else 1, 1), random(filters)
    got = tg.conv2d(x, w, padding=padding, bias=bias, pool="max")
    assert torch.equal(got, bias.expand(shape))


def test_the_terms_have_gradients():
    x, w = small_layer()
    terms = [random(36).requires_grad_(), random(36).requires_grad_()]
    terms.append(random(2, 3, 5, 36).requires_grad_())
    scale, bias, residual = terms
    options = {"residual_scale": 0.5, "activation": "relu", "pool": "max"}
    got = check_conv(x, w, scale=scale, bias=bias, residual=residual, **options)
    values = (scale * reference.conv2d(plain(x), plain(w)) + bias + 0.5 * residual).relu()
    expected, grad = unfused.pool2d(values, "max").float(), random(*got.shape)
    torch.testing.assert_close(
        torch.autograd.grad(got, terms, grad), torch.autograd.grad(expected, terms, grad)
    )
    _, tangent = torch.func.jvp(lambda b: tg.conv2d(x, w, bias=b), (bias.detach(),), (ones(36),))
    assert (tangent == 1).all()


def test_meta_tensors_give_the_shape():
    x = tg.pack(torch.empty(8, 56, 56, 96, dtype=torch.int8, device="meta"), tg.uint2)
    w = torch.empty(64, 3, 3, 96, dtype=torch.int8, device="meta")
    got = tg.conv2d(x, w, stride=2, padding=1, pool="max", out_dtype=tg.int3)
    assert (got.shape, got.dtype, got.device.type) == ((8, 14, 14, 64), tg.int3, "meta")


def test_explain_and_tile_configs():
    x, w = small_layer()
    options = {"of": tg.conv2d, "padding": 1, "pool": "max"}
    plan = tg.explain(x, w, **options)
    assert plan.config in tg.tile_configs(x, w, **options)
    assert "convolution" in repr(plan)
    with pytest.raises(ValueError, match="of must be conv2d"):
        tg.explain(x, w, of=print)


def bytes_of(*shape):
    return ones(*shape, dtype=torch.int8)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": ones(1, 4, 4, 8)}, TypeError, "x is torch.float32; it must be int8"),
        ({"w": [[1]]}, TypeError, "w must be a torch.Tensor"),
        ({"w": None}, TypeError, "w must be a torch.Tensor"),
        ({"x": bytes_of(1, 8, 4, 4)}, ValueError, "with the channels last"),
        ({"x": bytes_of(4, 4, 8)}, ValueError, r"must be \[N, H, W, C\]"),
        ({"x": tg.pack(bytes_of(1, 4, 8, 4), tg.int2).T}, ValueError, "x must be packed along"),
        ({"w": bytes_of(2, 5, 1, 8)}, ValueError, r"filter is \[5, 1\], and must fit"),
        ({"w": bytes_of(2, 0, 1, 8)}, ValueError, "at least one tap"),
        ({"stride": 0}, ValueError, "stride is 0"),
        ({"stride": 1.0}, TypeError, "stride must be an int or a pair"),
        ({"padding": "same"}, TypeError, "padding must be an int or a pair"),
        ({"padding": (1, -1)}, ValueError, r"padding is \(1, -1\)"),
        ({"scale": ones(3)}, ValueError, r"scale has shape \[3\]"),
        ({"scale": 2**31}, ValueError, "scale is 2147483648"),
        ({"bias": ones(2, dtype=torch.complex64)}, TypeError, "bias is torch.complex64"),
        ({"bias": torch.ones(2, device="meta")}, ValueError, "bias is on meta"),
        ({"residual": ones(1, 1, 1, 2), "pool": "max"}, ValueError, "before any pool"),
        ({"residual_scale": ones(1)}, TypeError, "residual_scale must be a real number"),
        ({"pool": "min"}, ValueError, "pool must be one of"),
        ({"pool": "max", "pool_size": 3}, ValueError, r"pool_size is \[3, 3\], and must fit"),
        ({"pool": "max", "pool_padding": 2}, ValueError, "may be half of pool_size"),
        ({"activation": "tanh"}, ValueError, "activation must be one of"),
        ({"out_dtype": torch.bool}, TypeError, "out_dtype is torch.bool"),
        ({"config": tg.TileConfig(32, 32, 32, split_k=2)}, ValueError, "split_k is 2"),
        ({"padding": 30000}, ValueError, r"fewer than 2\^29"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        tg.conv2d(**{"x": bytes_of(1, 4, 4, 8), "w": bytes_of(2, 3, 3, 8), **changes})


@pytest.mark.gpu
def test_no_unfolded_copy_is_made():
    x, w = operands(tg.uint2, (16, 56, 56, 256), tg.int1, (256, 3, 3, 256))
    extra = bytes_beside_result(lambda: tg.conv2d(x, w, padding=1))
    assert extra <= 4 * 16 * 56 * 56  # a sum for each window
