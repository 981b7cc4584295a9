import pytest
import torch

import tritongemm as tg
from tests.minifloats import E4M3, E8M0
from tests.support import DEVICE, random
from tritongemm.testing import accuracy, reference

QuantExperts = tg.nn.QuantExperts

FORMS = {
    "int4": {},
    "uint3": {"weight_dtype": tg.uint3, "group_size": None, "gated": "interleaved"},
    "mxfp4": {"weight_dtype": tg.float4, "group_size": 32, "scale_dtype": E8M0},
    "nvfp4": {"weight_dtype": tg.float4, "group_size": 16, "scale_dtype": E4M3},
    "fp8 weights": {"weight_dtype": E4M3, "gated": None, "activation": "relu"},
    "fp8 rows": {"weight_dtype": E4M3, "activation_dtype": E4M3},
    "fp8 blocks": {"weight_dtype": E4M3, "activation_dtype": E4M3, "group_size": 64},
    "int8": {"weight_dtype": torch.int8, "activation_dtype": torch.int8},
}
every_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
EXPERTS, HIDDEN, INNER = 3, 96, 48


def made(form, dtype=torch.float16):
    """The layer, and the arguments with which `moe` has the same weights."""
    gate = {name: form[name] for name in ("gated", "activation") if name in form}
    wide = INNER * (2 if gate.get("gated", True) else 1)
    floats = [
        random(EXPERTS, *shape, dtype=dtype) / 8 for shape in ((wide, HIDDEN), (HIDDEN, INNER))
    ]
    biases = {
        "gate_up_bias": random(EXPERTS, wide, dtype=dtype),
        "down_bias": random(EXPERTS, HIDDEN, dtype=dtype),
    }
    layer = QuantExperts.from_weights(*floats, **form, **biases)
    for given, held in zip(floats, layer.dequantize(), strict=True):
        assert (held - given).norm() < 0.3 * given.norm()
    return layer, biases | gate


def routed(tokens, dtype=torch.float16):
    ids = torch.randint(-1, EXPERTS, (tokens, 2), device=DEVICE)
    return random(tokens, HIDDEN, dtype=dtype), ids, random(tokens, 2)


def assert_close(layer, got, exact):
    if layer.activation_dtype:  # two roundings of every activation
        assert (got - exact).norm() < (
            0.06 if layer.activation_dtype == E4M3 else 0.02
        ) * exact.norm()
    else:
        assert accuracy.layer_error_ratio(got, exact, got.dtype) <= 1


@every_form
@pytest.mark.parametrize("tokens", [3, pytest.param(300, marks=pytest.mark.gpu)])
def test_it_is_moe_on_its_dequantized_weights(form, tokens):
    layer, options = made(form)
    for _ in range(2):  # the second takes the short path
        x, ids, weights = routed(tokens)
        assert_close(
            layer,
            layer(x, ids, weights),
            reference.moe(x, *layer.dequantize(), ids, weights, **options),
        )
    assert layer(*routed(0)).shape == (0, HIDDEN)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_other_types_of_input(dtype):
    (layer, options), (x, ids, weights) = made(FORMS["mxfp4"], dtype), routed(5, dtype)
    assert_close(
        layer,
        layer(x, ids, weights),
        reference.moe(x, *layer.dequantize(), ids, weights, **options),
    )


@pytest.mark.parametrize("name", ["uint3", "mxfp4", "fp8 blocks"])
@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_gradients_reach_the_input_and_the_routing_weights(name, compiles):
    (layer, options), (x, ids, weights) = made(FORMS[name]), routed(5)
    leaves, grad = [x.requires_grad_(), weights.requires_grad_()], random(5, HIDDEN, dtype=x.dtype)
    forward = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiles else layer
    got = torch.autograd.grad(forward(x, ids, weights), leaves, grad)
    exact = reference.moe(x, *layer.dequantize(), ids, weights, **options)
    for ours, right in zip(got, torch.autograd.grad(exact, leaves, grad.double()), strict=True):
        assert accuracy.layer_error_ratio(ours, right.double(), x.dtype) <= 1


def test_its_biases_can_be_trained():
    (layer, _), (x, ids, weights) = made({}), routed(5)
    layer.requires_grad_()(x, ids, weights).sum().backward()
    shares = torch.stack([weights[ids == expert].sum() for expert in range(EXPERTS)])
    exact = shares.double().repeat_interleave(HIDDEN)
    assert accuracy.layer_error_ratio(layer.down.bias.grad, exact, x.dtype) <= 1
    assert layer.gate_up.bias.grad.any()


@every_form
def test_its_state_loads_into_a_new_layer(form):
    layer, _ = made(form)
    blank = QuantExperts(
        EXPERTS,
        HIDDEN,
        INNER,
        gate_up_bias=True,
        down_bias=True,
        **form,
        device=DEVICE,
        dtype=torch.float16,
    )
    blank.load_state_dict(layer.state_dict())
    assert all(map(torch.equal, blank.dequantize(), layer.dequantize()))


def test_warm_up_takes_it():
    layer, _ = made({})
    tg.nn.warm_up(layer, 2, top=2, backward=True)
    assert all(each.grad is None for each in layer.parameters())


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["mxfp4", "fp8 blocks"])
def test_a_graph_replays_with_other_tokens(name):
    (layer, _), inputs = made(FORMS[name]), routed(16)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(*inputs)
    for each, other in zip(inputs, routed(16), strict=True):
        each.copy_(other)
    graph.replay()
    assert torch.equal(y, layer(*inputs))


def test_bad_arguments():
    (layer, _), (x, ids, weights) = made({}), routed(2)
    gate_up, down = layer.dequantize()
    for call, error, message in (
        (lambda: layer(x[:, 1:], ids, weights), ValueError, r"must be \[T, 96\]"),
        (lambda: layer(x, ids[:1], weights), ValueError, "ids has shape"),
        (lambda: layer(x, ids.float(), weights), TypeError, "ids is"),
        (lambda: layer(x, None, weights), TypeError, "ids must be a torch.Tensor"),
        (lambda: QuantExperts.from_weights(gate_up[:, 1:], down), ValueError, "gate_up has shape"),
        (lambda: QuantExperts.from_weights(gate_up, down[0]), ValueError, "down has shape"),
        (lambda: QuantExperts.from_weights(gate_up / 0, down), ValueError, "infinite or NaN"),
        (lambda: QuantExperts(1, 1, 1, activation_dtype=tg.int4), TypeError, "experts take"),
        (lambda: QuantExperts(0, 1, 1), ValueError, "num_experts"),
    ):
        with pytest.raises(error, match=message):
            call()
