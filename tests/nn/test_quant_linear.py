import copy
import io

import pytest
import torch
import torch.nn.functional as F

import tritongemm as tg
from tests.support import DEVICE, ones, random
from tritongemm.formats.tensor import plain
from tritongemm.nn import QuantLinear
from tritongemm.ops.common import unfused
from tritongemm.testing import accuracy

KINDS = [
    {"weight_dtype": tg.int4},
    {"weight_dtype": tg.uint3, "group_size": 32},
    {"weight_dtype": torch.int8, "group_size": None},
    {"weight_dtype": torch.int8, "activation_dtype": torch.int8},
    {"weight_dtype": tg.int4, "activation_dtype": torch.int8},
    {"weight_dtype": tg.int4, "activation_dtype": tg.int4},
]
every_kind = pytest.mark.parametrize("kind", KINDS, ids=lambda x: " ".join(map(str, x.values())))


def linear(k=160, n=12, dtype=torch.float16):
    return torch.nn.Linear(k, n, device=DEVICE, dtype=dtype)


def weights_of(layer):
    terms = layer.scale, layer.zero, layer.group_size
    return unfused.dequantized(plain(layer.qweight).T, torch.float64, *terms).T


@pytest.mark.parametrize(
    ("bits", "values", "scales"),
    [
        (8, [[127, -64, 0], [0, 0, 0]], [2, 0]),
        (4, [[7, -4, 0], [0, 0, 0]], [254 / 7, 0]),
        (1, [[1, -1, 1], [1, 1, 1]], [127.5, 0]),
    ],
)
def test_rows_are_quantized_by_their_own_scales(bits, values, scales):
    x = torch.tensor([[254, -128, 0.5], [0, 0, 0]], dtype=torch.bfloat16, device=DEVICE)
    got, got_scales = tg.quantize(x.T.contiguous().T, {8: torch.int8, 4: tg.int4, 1: tg.int1}[bits])
    assert plain(got).tolist() == values
    assert got_scales.flatten().tolist() == pytest.approx(scales)


@every_kind
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_results_and_gradients(kind, dtype):
    """Inputs that 4 bits hold exactly leave only the weights' rounding, which is known."""
    layer = QuantLinear.from_linear(linear(dtype=dtype), **kind)
    x = (torch.randint(-1, 2, (2, 3, 160), device=DEVICE) * 0.875).to(dtype).requires_grad_()
    got = layer(x)
    expected = F.linear(x.double(), weights_of(layer), layer.bias.double()).to(dtype)
    grad = torch.randn_like(got)
    got, expected = ((y, *torch.autograd.grad(y, (x, layer.bias), grad)) for y in (got, expected))
    eps = torch.finfo(torch.float16 if dtype == torch.float16 else torch.bfloat16).eps
    torch.testing.assert_close(got, expected, rtol=2 * eps, atol=2 * eps)
    assert layer(x[0, 0]).shape == (12,)
    assert layer(x[:0]).shape == (0, 3, 12)


@every_kind
def test_a_row_that_is_not_finite_spoils_only_itself(kind):
    x = ones(3, 160, dtype=torch.float16)
    x[0, 5], x[1, 7] = torch.nan, torch.inf
    finite = QuantLinear.from_linear(linear(), **kind)(x).isfinite()
    assert finite.sum(1).tolist() == [0, 0, 12]


@every_kind
def test_a_saved_layer_gives_equal_bits(kind):
    saved, x = QuantLinear.from_linear(linear(), **kind), random(3, 160, dtype=torch.float16)
    file = io.BytesIO()
    torch.save(saved.state_dict(), file)
    file.seek(0)
    state = torch.load(file, weights_only=True)
    assert state.keys() - {"zero", "sums"} == {"format", "qdata", "scale", "bias"}
    assert all(type(each) is torch.Tensor and each.is_contiguous() for each in state.values())
    copied = QuantLinear(160, 12, **kind, dtype=torch.float16)
    copied.load_state_dict(state)
    assigned = QuantLinear(160, 12, **kind, device="meta")
    assigned.load_state_dict(state, assign=True)
    for layer in (copied.to(DEVICE), assigned, copy.deepcopy(saved)):
        assert torch.equal(layer(x), saved(x))


def test_a_state_of_format_1():
    state = {
        "qweight": torch.tensor([[0xF1, 0x07]], dtype=torch.uint8),
        "scale": torch.tensor([[0.5]]),
        "zero": torch.tensor([[2]], dtype=torch.int8),
        "perm": torch.tensor([2, 0, 1], dtype=torch.int32),
        "bias": torch.tensor([10.0]),
    }
    layer = QuantLinear(3, 1, device=DEVICE)
    layer.load_state_dict(state)
    assert layer(torch.eye(3, device=DEVICE)).flatten().tolist() == [8.5, 12.5, 9.5]
    assert torch.equal(layer.qweight.to_bytes().cpu(), state["qweight"])


@pytest.mark.parametrize("dtypes", [(tg.int4, tg.uint4), (tg.uint4, tg.int4)], ids=str)
def test_signed_and_unsigned_states_are_not_confused(dtypes):
    saved = QuantLinear.from_linear(linear(), dtypes[0])
    loaded = QuantLinear(160, 12, weight_dtype=dtypes[1], device=DEVICE)
    loaded.load_state_dict(saved.state_dict())
    assert torch.equal(weights_of(loaded), weights_of(saved))


@pytest.mark.parametrize("kind", KINDS[:3], ids=["int4", "uint3", "int8"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("rows", "k"), [(2, 150), pytest.param(1100, 1000, marks=pytest.mark.gpu)])
def test_a_wide_input_keeps_its_precision(kind, dtype, rows, k):
    layer = QuantLinear.from_linear(linear(k, 1000 if rows > 2 else 3, dtype), **kind)
    x = random(rows, k, dtype=dtype).requires_grad_()
    got, weights = layer(x), weights_of(layer)
    assert accuracy.error_ratio(got, x, weights.T, bias=layer.bias) <= 1
    got.backward(grad := torch.randn_like(got))
    assert accuracy.error_ratio(x.grad, grad, weights) <= 1


def test_float64_values_beyond_float32():
    source = linear(4, 1, torch.float64)
    source.weight.data.fill_(1e-60)
    layer = QuantLinear.from_linear(source, torch.int8, activation_dtype=torch.int8)
    got = layer(1e70 * ones(4, dtype=torch.float64)) - layer.bias
    assert got.item() == pytest.approx(4e10)


@pytest.mark.parametrize(("dtype", "bits"), [(tg.uint2, 2), (tg.int4, 4), (torch.int8, 8)], ids=str)
def test_it_keeps_one_copy_of_its_weights(dtype, bits):
    layer = QuantLinear.from_linear(linear(4096, 16), dtype)
    layer(ones(1, 4096, dtype=torch.float16))
    held = sum(x.untyped_storage().nbytes() for x in (*layer.buffers(), *layer.parameters()))
    assert 1 <= held / (4096 * 16 * bits / 8) <= 1.1


@pytest.mark.sweep
@pytest.mark.parametrize("kind", [KINDS[1], KINDS[3], KINDS[5]], ids=["w3", "w8a8", "w4a4"])
def test_it_compiles_under_autocast(kind):
    torch.compiler.reset()
    layer = QuantLinear.from_linear(linear(dtype=torch.float32), **kind)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    x = random(5, 160).requires_grad_()
    with torch.autocast(DEVICE, torch.float16):
        results = compiled(x), layer(x)
    assert results[0].dtype == torch.float16
    torch.testing.assert_close(*((y, torch.autograd.grad(y.sum(), x)) for y in results))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: QuantLinear(8, 8, weight_dtype=torch.half), TypeError, "weight_dtype is"),
        (lambda: QuantLinear(8, 8, dtype=torch.int8), TypeError, "Did you mean weight_dtype"),
        (lambda: QuantLinear(8, 8, activation_dtype=tg.uint4), ValueError, "use int4"),
        (lambda: QuantLinear(8, 8, weight_dtype=tg.uint1), ValueError, "use int1"),
        (lambda: QuantLinear(8, 8, group_size=20), ValueError, "multiple of 16"),
        (
            lambda: QuantLinear(8, 8, group_size=32, activation_dtype=tg.int4),
            ValueError,
            "with an integer activation_dtype it must be None",
        ),
        (lambda: QuantLinear(8, 8)(ones(2, 7)), ValueError, "it must end in 8"),
        (lambda: QuantLinear(8, 8)(ones(2, 8).long()), TypeError, "input is torch.int64"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_weights_that_are_not_finite_are_refused():
    source = linear()
    source.weight.data[3, 4] = torch.inf
    with pytest.raises(ValueError, match="infinite or NaN"):
        QuantLinear.from_linear(source)
