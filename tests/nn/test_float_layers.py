"""`QuantLinear` with float8 and float4."""

import copy
import io

import pytest
import torch
from safetensors.torch import load_file, save_file

import tritongemm as tg
from tests.minifloats import E4M3, E5M2, E8M0
from tests.support import DEVICE, random
from tritongemm.formats.tensor import plain
from tritongemm.testing import accuracy

QuantLinear = tg.nn.QuantLinear

FORMS = {
    "weights": {"weight_dtype": E4M3},
    "mxfp4": {"weight_dtype": tg.float4, "group_size": 32, "scale_dtype": E8M0},
    "groups of 16": {"weight_dtype": tg.float4, "group_size": 16},
    "nvfp4": {"weight_dtype": tg.float4, "group_size": 16, "scale_dtype": E4M3},
    "rows": {"weight_dtype": E4M3, "activation_dtype": E5M2},
    "blocks": {"weight_dtype": E4M3, "activation_dtype": E4M3, "group_size": 128},
}
every_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


def made(form):
    linear = torch.nn.Linear(300, 200, device=DEVICE, dtype=torch.float16)
    return linear, QuantLinear.from_linear(linear, **form)


@every_form
def test_it_multiplies_the_values_that_it_holds(form):
    (linear, layer), x = made(form), random(2, 3, 300, dtype=torch.float16)
    error = (layer.dequantize() - linear.weight).norm() / linear.weight.norm()
    assert error < (0.16 if layer.weight_dtype == tg.float4 else 0.03)
    a, terms = x, {"b_scale": layer.scale, "group_size": layer.group_size, "bias": layer.bias}
    terms["a_scale"] = layer.global_scale
    if layer.activation_dtype:
        a, terms["a_scale"] = tg.quantize(x, layer.activation_dtype, group_size=layer.group_size)
    with torch.no_grad():
        for y in (layer(x), layer(x)):  # the second takes the short path
            assert y.dtype == x.dtype
            assert accuracy.error_ratio(y, a, plain(layer.qweight).T, **terms) <= 1
        assert layer(x[:0]).shape == (0, 3, 200)


@every_form
def test_gradients_reach_the_input(form):
    (_, layer), x = made(form), random(3, 300, dtype=torch.float16).requires_grad_()
    layer(x).backward(grad := random(3, 200, dtype=torch.float16))
    exact = grad.double() @ layer.dequantize().double()
    assert accuracy.layer_error_ratio(x.grad, exact, torch.float16) <= 1


@every_form
def test_states_pickles_and_casts_keep_the_weights(form, tmp_path):
    _, layer = made(form)
    blank = QuantLinear(300, 200, **form, device=DEVICE, dtype=torch.float16)
    save_file(layer.state_dict(), tmp_path / "state")
    blank.load_state_dict(load_file(tmp_path / "state"))
    torch.save(layer, file := io.BytesIO())
    unpickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    cast = copy.deepcopy(layer).float()
    assert (layer.weight.dtype, cast.weight.dtype) == (torch.float16, torch.float32)
    for other in (blank, unpickled, cast.half()):
        assert other.scale.dtype == layer.scale.dtype
        assert torch.equal(other.dequantize(), layer.dequantize())


@pytest.mark.parametrize(
    ("saved", "held"), [(E4M3, E5M2), (torch.int8, E4M3), (tg.uint4, tg.float4)], ids=str
)
def test_a_state_of_another_type_is_refused(saved, held):
    with pytest.raises(RuntimeError, match="format says"):
        QuantLinear(32, 4, weight_dtype=held).load_state_dict(
            QuantLinear(32, 4, weight_dtype=saved).state_dict()
        )


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4", "blocks"])
def test_it_compiles(name):
    (_, layer), x = made(FORMS[name]), random(3, 300, dtype=torch.float16).requires_grad_()
    results = [f(x) for f in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager"))]
    assert torch.equal(*results)
    assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in results))


@pytest.mark.parametrize(
    ("form", "error", "message"),
    [
        ({"weight_dtype": tg.int4, "activation_dtype": E4M3}, TypeError, "or both float8"),
        ({"weight_dtype": tg.float4, "activation_dtype": torch.int8}, TypeError, "or both float8"),
        ({"weight_dtype": E4M3, "activation_dtype": E4M3, "group_size": 16}, ValueError, "of 32"),
        ({"scale_dtype": torch.int8}, TypeError, "scale_dtype is torch.int8"),
        ({"scale_dtype": E4M3}, TypeError, "for float4 in groups"),
    ],
)
def test_bad_arguments(form, error, message):
    with pytest.raises(error, match=message):
        QuantLinear(32, 4, **form)
