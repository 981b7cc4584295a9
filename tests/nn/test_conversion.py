"""A converted layer does all that the old one did, or the conversion is refused."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils import parametrizations, prune

import tritongemm as tg
from tests.layers import gptq
from tests.support import DEVICE, ones, random
from tritongemm.nn import QuantLinear, replace_linears

CONVERTERS = {
    "dense": tg.nn.Linear.from_linear,
    "quantized": lambda linear: QuantLinear.from_linear(linear, torch.int8),
}
each_converter = pytest.mark.parametrize("convert", CONVERTERS.values(), ids=CONVERTERS)


def summing(kind=torch.nn.Linear):
    """Gives 127 * 4 for ones, also when it is quantized."""
    linear = kind(4, 1, bias=False, device=DEVICE)
    torch.nn.init.constant_(linear.weight, 127)
    return linear


def replaced(model, convert):
    return replace_linears(model, lambda _, linear: convert(linear))


@each_converter
@pytest.mark.each_torch
def test_hooks_and_what_they_read_are_carried_over(convert):
    linear, grads = summing(), []
    linear.factor = 2
    linear.register_buffer("shift", ones(1), persistent=False)
    linear.register_forward_pre_hook(lambda _, x, named: ((3 * x[0],), named), with_kwargs=True)
    linear.register_forward_hook(lambda layer, _, y: y * layer.factor + layer.shift)
    linear.register_full_backward_hook(lambda _, of_inputs, __: grads.append(of_inputs[0]))
    layer = convert(linear)
    (y := layer(ones(4).requires_grad_())).backward()
    assert y.item() == 508 * 6 + 1
    assert grads[0].tolist() == [127 * 2] * 4
    assert "shift" not in layer.state_dict()
    layer.register_forward_hook(lambda *_: ones(1))
    assert linear(ones(4)).item() == 508 * 6 + 1


@each_converter
@pytest.mark.each_torch
def test_state_hooks_are_carried_over(convert):
    linear, seen = summing(), []
    linear.register_state_dict_post_hook(lambda module, *_: seen.append(module))
    linear.register_load_state_dict_pre_hook(lambda module, *_: seen.append(module))
    layer = convert(linear)
    layer.load_state_dict(layer.state_dict())
    assert seen == [layer, layer]


@pytest.mark.parametrize(
    "convert",
    [
        *CONVERTERS.values(),
        lambda _: summing(tg.nn.Linear),
        lambda linear: torch.nn.Sequential(linear),
        lambda linear: torch.nn.Sequential(tg.nn.Linear.from_linear(linear)),
    ],
)
@pytest.mark.each_torch
def test_a_replaced_layers_hook_runs_once_and_can_be_removed(convert):
    model = torch.nn.Sequential(summing())
    handle = model[0].register_forward_hook(lambda _, __, y: 2 * y)
    assert replaced(model, convert)(ones(4)).item() == 1016
    handle.remove()
    assert model(ones(4)).item() == 508


def foreign_int8(linear):
    linear.weight = torch.nn.Parameter(linear.weight.to(torch.int8), requires_grad=False)
    linear.register_buffer("weight_scale", ones(1))


@each_converter
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (torch.nn.utils.weight_norm, "its weight is no parameter"),
        (torch.nn.utils.spectral_norm, "its weight is no parameter"),
        (lambda linear: prune.identity(linear, "weight"), "its weight is no parameter"),
        (foreign_int8, "its weight is torch.int8"),
        (lambda linear: setattr(linear, "forward", torch.neg), "its forward has been wrapped"),
    ],
)
def test_what_cannot_be_carried_over_is_refused_by_name(convert, spoil, message):
    model = torch.nn.ModuleDict({"fine": summing(), "odd": summing()})
    spoil(model.odd)
    before = dict(model)
    with pytest.raises(ValueError, match=f"cannot convert odd: {message}"):
        replaced(model, convert)
    assert dict(model) == before
    with pytest.raises(ValueError, match=message):
        convert(model.odd)
    replace_linears(model, lambda name, linear: None if name == "odd" else convert(linear))
    assert model.fine is not before["fine"]


@each_converter
def test_a_subclass_with_its_own_forward_is_refused(convert):
    class Negated(torch.nn.Linear):
        def forward(self, x):
            return -super().forward(x)

    with pytest.raises(ValueError, match="Negated has a forward of its own"):
        convert(summing(Negated))


def test_an_attribute_is_not_lost_to_one_of_the_same_name():
    linear = summing()
    linear.scale = 3
    with pytest.raises(ValueError, match="it holds scale, and a QuantLinear has its own"):
        QuantLinear.from_linear(linear)


def test_a_parametrized_weight_is_quantized_as_it_is_now():
    linear = parametrizations.weight_norm(summing())
    linear.parametrizations.weight.original0.data.neg_()
    assert CONVERTERS["quantized"](linear)(ones(4)).item() == pytest.approx(-508)
    with pytest.raises(ValueError, match="it is parametrized"):
        tg.nn.Linear.from_linear(linear)


def test_our_own_linears_are_quantized():
    model = torch.nn.Sequential(summing())
    for convert in CONVERTERS.values():
        replaced(model, convert)
    assert type(model[0]) is QuantLinear


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (torch.nn.Sequential(torch.nn.ReLU()), "the model has no torch.nn.Linear"),
        (torch.nn.MultiheadAttention(4, 2), "it skips subclasses .* NonDynamicallyQuantizable"),
        (torch.nn.Sequential(torch.nn.Linear(1, 1)), "convert kept every layer"),
    ],
)
def test_a_call_that_converts_nothing_says_so(model, reason):
    with pytest.warns(UserWarning, match=f"converted nothing: {reason}"):
        replaced(model, lambda _: None)


@each_converter
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("padded", [False, True])
@torch.no_grad()
def test_torchs_encoder_runs_on_our_kernels(convert, padded, launches):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, device=DEVICE)
    model, x = torch.nn.TransformerEncoder(layer, 1).eval(), random(2, 5, 16)
    mask = torch.arange(5, device=DEVICE) >= torch.tensor([[5], [3]], device=DEVICE)
    options = {"src_key_padding_mask": mask} if padded else {}
    expected, got = model(x, **options), replaced(model, convert)(x, **options)
    assert len(launches) == 2
    torch.testing.assert_close(got[~mask], expected[~mask], rtol=0, atol=0.02)


@torch.no_grad()
def test_an_encoder_whose_layer_was_quantized_directly(launches):
    model = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, device=DEVICE).eval()
    model.linear1 = QuantLinear.from_linear(model.linear1)
    model(random(2, 5, 16))
    assert len(launches) == 1


@each_converter
@pytest.mark.sweep
@torch.no_grad()
def test_t5_runs_on_our_kernels(convert, launches, monkeypatch):
    transformers = pytest.importorskip("transformers")
    config = transformers.T5Config(vocab_size=8, d_model=16, d_kv=8, d_ff=32, num_layers=1)
    model, tokens = transformers.T5EncoderModel(config).to(DEVICE).eval(), ones(1, 3).long()
    expected = model(tokens).last_hidden_state
    monkeypatch.setattr(QuantLinear, "dequantize", lambda _: pytest.fail("it reads only the dtype"))
    got = replaced(model, convert)(tokens).last_hidden_state
    assert len(launches) == 6
    torch.testing.assert_close(got, expected, rtol=0, atol=0.05)


@pytest.mark.each_torch
def test_the_weight_reads_as_its_dequantized_values():
    layer = gptq()
    eye = torch.eye(layer.in_features, dtype=torch.float16, device=DEVICE)
    weight, dequantized = layer.weight, layer.dequantize()
    assert (weight.shape, weight.dtype) == (dequantized.shape, torch.float16)
    torch.testing.assert_close(F.linear(eye, weight, layer.bias), layer(eye))
    assert torch.equal(weight.T[1:].clone(), dequantized.T[1:])
    assert weight.data.tolist() == dequantized.tolist()
    assert torch.equal(copy.deepcopy(weight), dequantized)
    assert torch.equal(tg.matmul(eye, weight.T), dequantized.T)


@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.weight.zero_(),
        lambda layer: layer.weight.data.mul_(2),
        lambda layer: layer.weight[0].T.fill_(1),
        lambda layer: layer.weight.__setitem__(0, 1),
        lambda layer: torch.neg(layer.dequantize(), out=layer.weight),
        lambda layer: setattr(layer.weight, "data", layer.dequantize()),
        lambda layer: setattr(layer, "weight", torch.nn.Parameter(layer.dequantize())),
        lambda layer: setattr(layer, "qweight", layer.qweight),
    ],
)
@pytest.mark.filterwarnings("ignore:The use of `x.T`")
def test_a_write_to_the_weight_is_refused(write):
    with pytest.raises(TypeError, match="cannot be written"):
        write(gptq())


@each_converter
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)
@pytest.mark.each_torch
def test_nested_inputs(convert, layout):
    layer = convert(torch.nn.Linear(8, 3, device=DEVICE))
    parts = [random(length, 2, 8).requires_grad_() for length in (3, 1)]
    x = torch.nested.as_nested_tensor(parts, layout=layout)
    got, expected = layer(x).unbind(), [layer(part) for part in parts]
    torch.testing.assert_close(got, expected)
    grads = [torch.autograd.grad(sum(y.sum() for y in each), parts) for each in (got, expected)]
    torch.testing.assert_close(*grads)
    if layout == torch.jagged:
        assert layer(x).shape[:-1] == x.shape[:-1]
