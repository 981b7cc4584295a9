import pytest
import torch

import tritongemm as tg
from tests.support import DEVICE, random


def converted(_, linear):
    return tg.nn.Linear.from_linear(linear)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("shape", [(7,), (0, 7), (2, 3, 7)], ids=str)
def test_it_stands_in_for_torchs(shape, bias):
    theirs, ours = (kind(7, 5, bias, DEVICE) for kind in (torch.nn.Linear, tg.nn.Linear))
    ours.load_state_dict(theirs.state_dict())
    x = random(*shape).requires_grad_()

    def results(layer):
        y = layer(x)
        return y, torch.autograd.grad(y.square().sum(), (x, *layer.parameters()))

    torch.testing.assert_close(results(ours), results(theirs))


def test_backward_takes_two_products(launches):
    result = tg.nn.Linear(7, 5, device=DEVICE)(random(3, 7).requires_grad_())
    launches.clear()
    result.sum().backward()
    assert len(launches) == 2


def test_replacing_keeps_sharing_and_skips_subclasses():
    shared, kept = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
    attention = torch.nn.MultiheadAttention(4, 2)
    model = torch.nn.ModuleDict(
        {"a": torch.nn.Sequential(shared, shared), "b": kept, "c": attention}
    ).eval()
    asked, projection = [], attention.out_proj

    def convert(name, linear):
        asked.append(name)
        return None if linear is kept else converted(name, linear)

    assert tg.nn.replace_linears(model, convert) is model
    assert asked == ["a.0", "b"]
    assert type(model.a[0]) is tg.nn.Linear
    assert model.a[0] is model.a[1]
    assert model.a[0].weight is shared.weight
    assert not model.a[0].training
    assert (model.b, attention.out_proj) == (kept, projection)


def test_bad_replacements():
    linear = torch.nn.Linear(2, 2)
    with pytest.raises(ValueError, match="model is itself a Linear"):
        tg.nn.replace_linears(linear, converted)
    with pytest.raises(TypeError, match="convert gave Parameter for 0"):
        tg.nn.replace_linears(torch.nn.Sequential(linear), lambda _, x: x.weight)
    with pytest.raises(TypeError, match=r"linear must be a torch\.nn\.Linear, got ReLU"):
        converted("", torch.nn.ReLU())
