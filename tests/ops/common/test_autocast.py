"""Autocast treats these products as it treats torch's."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tritongemm as tg
from tests.support import DEVICE, ones, random


def autocast(**options):
    return torch.autocast(DEVICE, torch.float16, **options)


@pytest.mark.parametrize(("cache_enabled", "count"), [(True, 1), (False, 4)])
@pytest.mark.each_torch
def test_one_region_saves_one_cast_of_a_weight(cache_enabled, count):
    layer, x, saved = tg.nn.Linear(3, 3, device=DEVICE), ones(2, 3).requires_grad_(), []

    def keep(tensor):
        saved.append(tensor)
        return tensor

    hooks = torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor)
    with autocast(cache_enabled=cache_enabled), hooks:
        total = sum(layer(x).sum() for _ in range(4))
    assert len({each.data_ptr() for each in saved if each.shape == (3, 3)}) == count
    total.backward()
    assert (layer.weight.grad == 8).all()


def test_a_cast_is_not_used_once_its_weight_may_have_changed():
    layer, x = tg.nn.Linear(1, 1, bias=False, device=DEVICE), ones(1).requires_grad_()
    results = []  # their graphs keep each cast alive
    for value in (1, 2):
        layer.weight.data.fill_(value)  # which autograd does not see
        with autocast():
            results.append(layer(x))
    with autocast():
        results.append(layer(x))
        torch.nn.init.constant_(layer.weight, 3)
        results.append(layer(x))
    assert [y.item() for y in results] == [1, 2, 2, 3]


def test_checkpointing():
    layer, x = tg.nn.Linear(3, 3, device=DEVICE), ones(2, 3)
    with autocast():
        y = checkpoint(layer, x, use_reentrant=False) + checkpoint(layer, x, use_reentrant=False)
    y.sum().backward()
    assert (layer.weight.grad == 4).all()


@pytest.mark.gpu
def test_a_graph_casts_the_weight_itself():
    layer, x = tg.nn.Linear(1, 1, bias=False, device=DEVICE), ones(1).requires_grad_()
    with autocast():
        warm = layer(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = layer(x)
    torch.nn.init.constant_(layer.weight, 3)
    graph.replay()
    assert (y.item(), warm.dtype) == (3, torch.float16)


class Products(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = tg.nn.Linear(32, 4, device=DEVICE)
        self.quantized = tg.nn.QuantLinear.from_linear(self.dense)

    def forward(self, x):
        return (
            self.dense(x),
            self.quantized(x),
            tg.gather_scatter_gemm(x, x.T),
            tg.matmul(x, x.T, precision="ieee"),
            tg.matmul(x, x.T, out=x.new_empty(2, 2)),
            tg.gather_scatter_gemm(x, x.T, out=x.new_zeros(2, 2)),
        )


@pytest.mark.sweep
@pytest.mark.parametrize("exported", [True, False])
@pytest.mark.each_torch
def test_a_traced_program_follows_autocast(exported):
    model, x = Products(), random(2, 32)
    if exported:
        traced = torch.export.export(model, (x,)).module()
    else:
        traced = torch.compile(model, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(traced(x), model(x), rtol=0, atol=0)
    with autocast():
        got = traced(x)
        torch.testing.assert_close(got, model(x), rtol=0, atol=0)
    assert [y.dtype for y in got] == [torch.float16] * 3 + [torch.float32] * 3
