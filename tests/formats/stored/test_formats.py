"""Stored files open whole. `format_2_state.pt` holds the model of format 1, saved again."""

import functools
import pickle
from pathlib import Path

import pytest
import torch

import tritongemm as tg
from tests.layers import assert_computes, assert_unchanged, cloned_state
from tests.support import DEVICE
from tritongemm.formats.tensor import content_of
from tritongemm.nn import QuantLinear

HERE = Path(__file__).parent
STORED = torch.load(HERE / "format_1_state.pt")


def type_named(name):
    return name and (torch.int8 if name == "torch.int8" else getattr(tg, name.partition(".")[2]))


def blank_layer(name, **changes):
    found = STORED["layers"][name]
    options = {key: type_named(found[key]) for key in ("weight_dtype", "activation_dtype")}
    options |= {key: found[key] for key in ("group_size", "dtype")}
    return QuantLinear(*found["sizes"], **options | changes)


def blank_model():
    model = torch.nn.Module()
    model.layers = torch.nn.ModuleDict({name: blank_layer(name) for name in STORED["layers"]})
    model.linear = tg.nn.Linear(5, 3)
    zeros = {name: torch.zeros_like(values) for name, values in STORED["values"].items()}
    model.matrix = tg.pack(zeros["matrix"], tg.int3).T
    model.filters = tg.pack(zeros["filters"], tg.uint4)
    model.bits = tg.pack(zeros["bits"], tg.uint1)
    return model


def state_of(name):
    prefix = f"layers.{name}."
    return {k.removeprefix(prefix): x for k, x in STORED["state"].items() if k.startswith(prefix)}


def assert_whole(model):
    for name, layer in model.to(DEVICE).layers.items():
        found = STORED["layers"][name]
        assert torch.equal(layer.dequantize().cpu(), found["weight"].to(found["dtype"])), name
        if name in ("int4", "w2a2", "gptq4"):
            assert_computes(layer, found["weight"], found["bias"])
    for name, values in STORED["values"].items():
        packed = model.matrix.T if name == "matrix" else getattr(model, name)
        assert torch.equal(packed.unpack().cpu(), values)
        assert torch.equal(content_of(packed).sums.cpu(), values.sum(-1, dtype=torch.int32))
    assert torch.equal(model.linear.weight.cpu(), STORED["state"]["linear.weight"])


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.each_torch
def test_states(version, assign):
    state = STORED["state"] if version == 1 else torch.load(HERE / "format_2_state.pt")
    model = blank_model().to("meta" if assign else DEVICE)
    model.load_state_dict(dict(state), assign=assign)
    assert_whole(model)


@pytest.mark.filterwarnings("ignore::torch.serialization.SourceChangeWarning")
@pytest.mark.parametrize("name", ["model.pt", "unzipped.pt", "model.pickle"])
@pytest.mark.each_torch
def test_pickled_layers(name):
    path = HERE / f"format_1_{name}"
    load = functools.partial(torch.load, weights_only=False, map_location=DEVICE)
    model = pickle.loads(path.read_bytes()) if path.suffix == ".pickle" else load(path)
    assert_whole(model)
    now = torch.load(HERE / "format_2_state.pt", map_location=DEVICE)
    assert_unchanged(model, {key: now[key] for key in model.state_dict()})
    assert b"_after_saving" not in pickle.dumps(model)


@pytest.mark.parametrize("name", ["uint4", "gptq4", "gptq3"])
def test_unsigned_weights_load_into_a_signed_layer(name):
    found = STORED["layers"][name]
    layer = blank_layer(name, weight_dtype=getattr(tg, f"int{name[-1]}"))
    layer.load_state_dict(state_of(name))
    assert torch.equal(layer.dequantize(), found["weight"].half())


@pytest.mark.parametrize("strict", [True, False])
def test_an_unsigned_layer_needs_zero(strict):
    layer = blank_layer("uint4")
    before, state = cloned_state(layer), state_of("uint4")
    del state["zero"]
    with pytest.raises(RuntimeError, match=r"zero is missing.* into a layer of int4"):
        layer.load_state_dict(state, strict=strict)
    assert_unchanged(layer, before)


def test_perm_may_follow_its_weights_and_not_lead_them():
    layer, state = blank_layer("gptq4"), state_of("gptq4")
    perm = {"perm": state.pop("perm")}
    for shard in (state, perm):
        layer.load_state_dict(shard, strict=False)
    assert torch.equal(layer.dequantize(), STORED["layers"]["gptq4"]["weight"].half())
    with pytest.raises(RuntimeError, match="perm was loaded apart from qweight"):
        layer.load_state_dict(state, strict=False)


def test_a_whole_state_without_perm_removes_it():
    layer, state = blank_layer("gptq4"), state_of("gptq4")
    layer.load_state_dict(state)
    del state["perm"]
    layer.load_state_dict(state)
    assert layer.perm is None


def test_bytes_of_another_width_are_refused():
    layer = blank_layer("uint4")
    before = cloned_state(layer)
    with pytest.raises(RuntimeError, match=r"qweight is .* \[3, 29\]; for uint4 .* \[3, 38\]"):
        layer.load_state_dict(state_of("uint3"))
    assert_unchanged(layer, before)
