"""A module that holds a PackedTensor."""

import copy

import pytest
import torch

import tritongemm as tg
from tests.integers import draw
from tests.support import DEVICE


class Layer(torch.nn.Module):
    def __init__(self, rows=5):
        super().__init__()
        self.weight = tg.pack(draw(tg.int3, rows, 40).cpu(), tg.int3).T

    def forward(self, x):
        return tg.matmul(x, self.weight)


def test_it_moves_and_keeps_its_type():
    layer = Layer()
    values = layer.weight.unpack()
    assert layer.half().to(DEVICE, torch.bfloat16).eval().weight.device.type == DEVICE
    assert torch.equal(layer.weight.unpack().cpu(), values)
    assert layer.to("meta").weight.device.type == "meta"


@pytest.mark.parametrize("assign", [False, True])
def test_it_is_saved_and_loaded(assign):
    saved, loaded = Layer(), Layer().to("meta" if assign else DEVICE)
    state = saved.state_dict()
    assert list(state) == ["weight.bytes"]
    loaded.load_state_dict(state, assign=assign)
    for each in (loaded, copy.deepcopy(saved)):
        assert torch.equal(each.weight.unpack().cpu(), saved.weight.unpack())


def test_a_state_that_does_not_fit_is_refused():
    with pytest.raises(RuntimeError, match=r"weight.bytes: data has \[6\] rows"):
        Layer().load_state_dict(Layer(6).state_dict())
    with pytest.raises(RuntimeError, match=r'Missing key.*"weight.bytes"'):
        Layer().load_state_dict({})


def test_it_compiles():
    layer, x = Layer().to(DEVICE), draw(tg.int4, 3, 40)
    assert torch.equal(torch.compile(layer, backend="aot_eager", fullgraph=True)(x), layer(x))
