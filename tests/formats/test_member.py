"""A module that holds a PackedTensor."""

import copy
import io

import pytest
import torch

import tritongemm as tg
from tests.integers import draw
from tests.layers import assert_unchanged, cloned_state
from tests.support import DEVICE
from tritongemm.testing import reference


class Layer(torch.nn.Module):
    def __init__(self, rows=5, k=40, dtype=tg.int3):
        super().__init__()
        self.weight = tg.pack(draw(dtype, rows, k).cpu(), dtype).T

    def forward(self, x):
        return tg.matmul(x, self.weight)


def test_it_moves_and_keeps_its_type():
    layer = Layer()
    values = layer.weight.unpack()
    assert layer.half().to(DEVICE, torch.bfloat16).eval().weight.device.type == DEVICE
    assert torch.equal(layer.type(torch.float16).weight.unpack().cpu(), values)
    assert layer.to("meta").weight.device.type == "meta"


@pytest.mark.parametrize(
    ("shape", "memory_format"),
    [((6, 3, 3, 40), torch.channels_last), ((2, 6, 3, 3, 40), torch.channels_last_3d)],
    ids=str,
)
def test_a_memory_format_does_not_reach_it(shape, memory_format):
    model, w, x = torch.nn.Module(), draw(tg.int2, *shape), draw(tg.uint2, 2, 40)
    model.w = tg.pack(w, tg.int2)
    model.to(memory_format=memory_format)
    assert all(tensor.is_contiguous() for tensor in model.state_dict().values())
    assert torch.equal(tg.matmul(model.w, x.T), reference.gemm(w, x.T))


@pytest.mark.parametrize("assign", [False, True])
def test_it_is_saved_and_loaded(assign):
    saved, loaded = Layer(), Layer().to("meta" if assign else DEVICE)
    state = saved.state_dict()
    assert list(state) == ["weight.format", "weight.qdata", "weight.sums"]
    state["weight.qdata"] = state["weight.qdata"].T.contiguous().T
    loaded.load_state_dict(state, assign=assign)
    assert loaded.weight.qdata.is_contiguous()
    for each in (loaded, copy.deepcopy(saved)):
        assert torch.equal(each.weight.unpack().cpu(), saved.weight.unpack())


def test_its_state_is_its_memory():
    layer, other = Layer(), Layer()
    copied, state, values = copy.deepcopy(layer), layer.state_dict(), layer.weight.unpack()
    for name, tensor in other.state_dict().items():
        state[name].copy_(tensor)
    assert torch.equal(layer.weight.unpack(), other.weight.unpack())
    layer.load_state_dict(copied.state_dict())
    assert torch.equal(layer.weight.unpack(), values)
    assert_unchanged(copied, dict(state))


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (Layer(6, dtype=tg.uint4).state_dict(), r"weight.qdata has shape \[6, 8\]"),
        (Layer(dtype=tg.int4).state_dict(), "the state has rows of 40 int4; the module .* uint4"),
        (Layer(k=39, dtype=tg.uint4).state_dict(), "the state has rows of 39"),
        ({"weight.bytes": torch.zeros(6, 20).byte()}, r"weight.bytes .* of shape \[5, 20\]"),
        ({}, 'Missing key.*"weight.qdata"'),
    ],
)
def test_a_state_that_does_not_fit_is_refused(state, message):
    layer = Layer(dtype=tg.uint4)
    before = cloned_state(layer)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state)
    assert_unchanged(layer, before)


@pytest.mark.parametrize("zipped", [True, False])
def test_it_compiles_straight_from_a_file(zipped):
    layer, x = Layer().to(DEVICE), draw(tg.int4, 3, 40)
    torch.save(layer, file := io.BytesIO(), _use_new_zipfile_serialization=zipped)
    file.seek(0)
    loaded = torch.load(file, weights_only=False)
    assert torch.equal(torch.compile(loaded, backend="aot_eager", fullgraph=True)(x), layer(x))
    assert_unchanged(loaded, cloned_state(layer))
