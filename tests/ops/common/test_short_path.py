"""A call that has taken the short path notices whatever changes afterwards."""

import threading

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import tritongemm as tg
from tests.support import DEVICE, ones, random, relaid
from tritongemm.ops.dense.operation import GEMM
from tritongemm.testing import accuracy

pytestmark = pytest.mark.each_torch


@pytest.fixture
def warm():
    a, b = random(2, 9, 16), random(16, 24)
    for _ in range(2):
        tg.matmul(a, b)
    return a, b


def test_common_calls_skip_the_general_path(monkeypatch):
    linear, x = torch.nn.Linear(128, 24, device=DEVICE).half(), random(2, 9, 128).half()
    layers = [
        tg.nn.Linear.from_linear(linear),
        tg.nn.QuantLinear.from_linear(linear, tg.uint4),
        tg.nn.QuantLinear.from_linear(linear, torch.int8, activation_dtype=torch.int8),
        tg.nn.QuantLinear.from_linear(linear, tg.int4, activation_dtype=torch.int8),
        lambda x: tg.gemm(x, linear.weight.T, bias=linear.bias, activation="relu"),
    ]
    with torch.no_grad():
        with FlopCounterMode(display=False):  # which takes the general path
            expected = [layer(x) for layer in layers]
        monkeypatch.setattr(GEMM, "run", None)
        for layer, want in zip(layers, expected, strict=True):
            assert torch.equal(layer(x), want)
            assert torch.equal(layer(x), want)


@pytest.mark.parametrize(
    "change",
    [
        lambda a: a._neg_view(),
        lambda a: relaid(a, offset=1),
        lambda a: relaid(a, order=[0, 2, 1]),
        lambda a: relaid(a, pitch_multiple=32),
        lambda a: a[:1].expand_as(a),
    ],
)
def test_other_layouts(warm, change):
    a, b = warm
    assert accuracy.error_ratio(tg.matmul(change(a), b), change(a).clone(), b) <= 1


def test_other_types_and_devices(warm):
    a, b = warm
    assert tg.matmul(a.double(), b.double()).dtype == torch.float64
    with pytest.raises(TypeError, match="float64"):
        tg.matmul(a.double(), b)
    with pytest.raises(ValueError, match="meta"):
        tg.matmul(a, b.to("meta"))
    with pytest.raises(TypeError, match="dense"):
        tg.matmul(a, b.to_sparse())


def test_modes_that_begin_later(warm):
    a, b = warm
    with FlopCounterMode(display=False) as counter:
        tg.matmul(a, b)
    assert counter.get_total_flops() == 2 * 18 * 16 * 24
    with torch.autocast(DEVICE, torch.float16):
        assert tg.matmul(a, b).dtype == torch.float16
    with forward_ad.dual_level():
        result, tangent = forward_ad.unpack_dual(tg.matmul(forward_ad.make_dual(a, a), b))
    assert torch.equal(tangent, result)
    assert tg.matmul(a.requires_grad_(), b).requires_grad
    with torch.no_grad():
        assert not tg.matmul(a, b).requires_grad
    assert tg.matmul(a, b).requires_grad


def test_torchs_precision():
    a, b, results = ones(16, 16) + 2**-12, torch.eye(16, device=DEVICE), []
    for precision in ("ieee", "tf32", "none"):
        torch.backends.cuda.matmul.fp32_precision = precision
        results.append(tg.matmul(a, b).unique().item())
    assert results == [1 + 2**-12, 1, 1 + 2**-12]


@torch.no_grad()
def test_a_layer_whose_weights_are_replaced():
    layer, x = tg.nn.Linear(16, 16, device=DEVICE), random(9, 16)
    for weight in (random(16, 16), random(16, 16), random(16, 16).T):
        layer.weight.data = weight
        assert accuracy.error_ratio(layer(x), x, weight.T, bias=layer.bias) <= 1


@pytest.mark.parametrize("is_layer", [False, True])
@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
@pytest.mark.parametrize("frozen", [None, 0, 1])
def test_gradients_of_two_orders(is_layer, order, frozen):
    x, bias = random(2, 3, 4, dtype=torch.float64), random(6, dtype=torch.float64)
    w = relaid(random(*(6, 4)[:: 1 if is_layer else -1], dtype=torch.float64), order).detach()
    leaves = [each.requires_grad_() for at, each in enumerate((x, w, bias)) if at != frozen]
    if is_layer:
        layer = tg.nn.Linear(4, 6, device="meta")
        ours = torch.func.functional_call(layer, {"weight": w, "bias": bias}, x)
    else:
        ours = tg.gemm(x, w, bias=bias)
    assert ours.grad_fn.name() == "_ProductBackward"

    def gradients(y):
        first = torch.autograd.grad(y.sin().sum() + y.sum(), leaves, create_graph=True)
        return *first, *torch.autograd.grad(sum(each.square().sum() for each in first), leaves)

    theirs = x @ (w.T if is_layer else w) + bias
    torch.testing.assert_close(gradients(ours), gradients(theirs))


@pytest.mark.parametrize("records", [False, True])
def test_compiled_code_takes_new_sizes_without_recompiling(records):
    torch.compiler.reset()
    layer = tg.nn.Linear(16, 24, device=DEVICE)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for stance, rows in [("default", 18), ("fail_on_recompile", 21), ("fail_on_recompile", 70)]:
        with torch.compiler.set_stance(stance), torch.set_grad_enabled(records):
            y = compiled(x := random(rows, 16))
        assert y.requires_grad == records
        assert accuracy.error_ratio(y.detach(), x, layer.weight.T, bias=layer.bias) <= 1


@pytest.mark.gpu
def test_threads_that_share_a_parameter_block():
    b, sums = ones(1024, 1024, dtype=torch.float16), {}
    inputs = {value: ones(64, 1024, dtype=torch.float16) * value for value in range(1, 9)}
    tg.matmul(inputs[1], b)

    def multiply(value):
        results = [tg.matmul(inputs[value], b) for _ in range(200)]
        sums[value] = torch.stack(results).unique().tolist()

    threads = [threading.Thread(target=multiply, args=[value]) for value in inputs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sums == {value: [1024 * value] for value in inputs}
