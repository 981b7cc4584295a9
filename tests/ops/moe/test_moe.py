"""`moe` and all of its gradients, against a float64 loop over the experts."""

import pytest
import torch

import tritongemm as tg
from tests.activations import CLAMPED_SWIGLU, SQUARED_RELU, WITHOUT_DERIVATIVE
from tests.ops.moe.layers import check, layer, with_gradients
from tests.support import DEVICE, random, relaid
from tritongemm.testing import reference


@pytest.mark.each_triton
@pytest.mark.parametrize("gated", ["halves", "interleaved", None])
def test_each_layout_with_biases(gated):
    check(layer(gated=gated, biases=True, inner=40), gated=gated)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_each_dtype(dtype):
    check(layer(dtype=dtype, biases=True))


@pytest.mark.sweep
@pytest.mark.parametrize("gated", ["halves", "interleaved"])
@pytest.mark.parametrize(
    "activation", [CLAMPED_SWIGLU, SQUARED_RELU, None, "relu", "gelu", "gelu_tanh"], ids=str
)
def test_each_activation(activation, gated):
    check(layer(transposed=True), activation=activation, gated=gated)


def test_empty_experts_repeated_ids_and_ids_out_of_range():
    tensors = layer(tokens=4, experts=5, biases=True)
    tensors["ids"] = torch.tensor([[3, 3], [-1, 0], [5, 2**40], [0, 3]], device=DEVICE)
    tensors["weights"][2] = tensors["x"][2] = tensors["gate_up"][1] = torch.nan
    result, x_grad, gate_up_grad, *_ = check(tensors)
    assert not any(x.any() for x in (result[2], x_grad[2], gate_up_grad[[1, 2, 4]]))


@pytest.mark.parametrize("size", ["tokens", "top", "experts", "hidden", "inner"])
def test_a_size_of_zero(size):
    check(layer(**{size: 0}, biases=True))


@pytest.mark.parametrize(("tokens", "top", "experts"), [(1, 1, 1), (100, 3, 5), (350, 3, 32)])
def test_few_chunks_of_slots_and_many(tokens, top, experts):
    check(layer(tokens, top, experts, hidden=8, inner=3))


def test_any_strides():
    tensors = layer(inner=5, biases=True)
    tensors["ids"] = tensors["ids"].int()
    order = {2: (1, 0), 3: (1, 2, 0)}
    check({name: relaid(x, order[x.ndim], step=2, offset=1) for name, x in tensors.items()})


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["x", "gate_up", "down", "weights", "gate_up_bias", "down_bias"])
def test_one_gradient_alone(name):
    check(layer(biases=True), wanted=[name])


def test_backward_keeps_only_the_pre_activation():
    tensors = {name: x.requires_grad_(x.is_floating_point()) for name, x in layer().items()}
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        tg.moe(**tensors)
    assert [x.shape for x in saved if all(x is not each for each in tensors.values())] == [(18, 32)]


def test_weights_gradients_come_in_the_weights_layout():
    tensors = layer(transposed=True)
    *_, gate_up, down = with_gradients(tg.moe, tensors, tensors["x"], ["gate_up", "down"])
    assert (gate_up.stride(), down.stride()) == (
        tensors["gate_up"].stride(),
        tensors["down"].stride(),
    )


def test_second_derivatives_with_weights_that_depend_on_x():
    tensors = layer(tokens=3, experts=2, hidden=4, inner=2, dtype=torch.float64)

    def second(function):
        x = tensors["x"].clone().requires_grad_()
        y = function(**tensors | {"x": x, "weights": x[:, :2].softmax(1)})
        (first,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return first, torch.autograd.grad(first.square().sum(), x)

    torch.testing.assert_close(second(tg.moe), second(reference.moe))


def test_torch_func():
    tensors = layer()

    def gradient(function):
        return torch.func.grad(lambda x: function(**tensors | {"x": x}).sum())(tensors["x"])

    torch.testing.assert_close(gradient(tg.moe), gradient(reference.moe))


@pytest.mark.each_torch
def test_compiled_with_any_count_of_tokens():
    compiled = torch.compile(tg.moe, fullgraph=True, dynamic=True, backend="aot_eager")
    options = {"activation": CLAMPED_SWIGLU, "gated": "interleaved"}
    for tokens in (9, 11):
        check(layer(tokens, biases=True, transposed=True), compiled, **options)


def test_an_exported_layer_has_gradients():
    class Layer(torch.nn.Module):
        def forward(self, *tensors):
            return tg.moe(*tensors)

    tensors = layer()
    exported = torch.export.export(Layer(), tuple(tensors.values())).module()
    check(tensors, lambda config, **named: exported(*named.values()))


def test_autocast():
    tensors = layer()
    with torch.autocast(DEVICE, torch.float16):
        got = tg.moe(**tensors)
    halves = {name: tensors[name].half() for name in ("x", "gate_up", "down")}
    assert torch.equal(got, tg.moe(**tensors | halves))


def test_nothing_is_timed(timings):
    tensors = layer(tokens=64, hidden=256, inner=128, dtype=torch.float16)
    with_gradients(tg.moe, tensors, tensors["x"])
    assert not timings


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": lambda x: x[None]}, ValueError, r"x has shape \[1, 9, 24\]; it must be \[T, H\]"),
        ({"gate_up": lambda x: x.mT}, ValueError, r"gate_up .* \[E, 2I, H\], which is \[4, 32, 24"),
        ({"down": lambda x: x.mT}, ValueError, r"down has shape \[4, 16, 24\]"),
        ({"weights": lambda x: x[:, :1]}, ValueError, r"weights has shape \[9, 1\]"),
        ({"down_bias": lambda x: x[0]}, ValueError, r"down_bias has shape \[24\]"),
        ({"ids": lambda x: x.float()}, TypeError, "ids is torch.float32"),
        ({"weights": lambda x: x.int()}, TypeError, "weights is torch.int32"),
        ({"down": lambda x: x.half()}, TypeError, "down is torch.float16"),
        ({"ids": lambda x: x.tolist()}, TypeError, "ids must be"),
        ({"weights": lambda x: None}, TypeError, "weights must be"),
        ({"gated": lambda _: True}, ValueError, "gated must be one of"),
        ({"activation": lambda _: "swiglu"}, ValueError, "activation must be one of"),
        ({"precision": lambda _: "fast"}, ValueError, "precision is 'fast'"),
    ],
)
def test_bad_arguments(change, error, message):
    tensors = layer(biases=True)
    with pytest.raises(error, match=message):
        tg.moe(**tensors | {name: changed(tensors.get(name)) for name, changed in change.items()})


def test_gradients_need_a_derivative():
    tensors = layer()
    tg.moe(**tensors, activation=WITHOUT_DERIVATIVE)
    with pytest.raises(ValueError, match="has no derivative"):
        with_gradients(tg.moe, tensors, random(9, 24), activation=WITHOUT_DERIVATIVE)
