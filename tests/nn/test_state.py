"""A layer's state is its live memory, and a load is either right or refused."""

import copy
import itertools

import numpy as np
import pytest
import torch

import tritongemm as tg
from tests.layers import (
    K,
    assert_computes,
    assert_same,
    assert_unchanged,
    blank,
    cloned_state,
    gptq,
    quantized,
)
from tests.support import DEVICE, ones, random
from tritongemm.nn import QuantLinear

MAKERS = {
    "int4": quantized,
    "uint3": lambda: quantized(tg.uint3, group_size=32),
    "int8": lambda: quantized(torch.int8),
    "w2a2": lambda: quantized(tg.int2, activation_dtype=tg.int2),
    "gptq": gptq,
}
every_kind = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


def addresses(tensors):
    return {name: tensor.data_ptr() for name, tensor in tensors}


@every_kind
def test_the_state_is_the_buffers_and_loading_keeps_them(make):
    layer, other = make(), make()
    before = addresses([*layer.named_parameters(), *layer.named_buffers()])
    assert addresses(layer.state_dict().items()) == before
    view = layer.qweight
    layer.load_state_dict(other.state_dict())
    assert addresses(layer.state_dict().items()) == before
    if isinstance(view, tg.PackedTensor):
        assert torch.equal(view.unpack(), other.qweight.unpack())


@every_kind
def test_copying_into_the_state(make):
    layer, other = make(), make()
    for name, tensor in layer.state_dict().items():
        tensor.copy_(other.state_dict()[name])
    assert_same(layer, other)


def captured(call, x):
    call(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = call(x)
    return graph, y


@pytest.mark.gpu
@every_kind
@torch.no_grad()
def test_a_graph_replays_with_the_weights_that_were_loaded(make):
    layer, other, x = make(), make(), random(3, K, dtype=torch.float16)
    graph, y = captured(layer, x)
    layer.load_state_dict(other.state_dict())
    graph.replay()
    assert torch.equal(y, other(x))


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
@torch.no_grad()
def test_a_captured_layer_gains_no_buffer(compiled):
    layer, other, x = gptq(reordered=False), gptq(), random(3, K, dtype=torch.float16)
    graph, y = captured(torch.compile(layer, fullgraph=True) if compiled else layer, x)
    with pytest.raises(RuntimeError, match=r"perm .* CUDA graph"):
        layer.load_state_dict(other.state_dict())
    graph.replay()
    assert torch.equal(y, layer(x))
    copy.deepcopy(layer).load_state_dict(other.state_dict())
    layer.load_state_dict(other.state_dict(), assign=True)
    assert_same(layer, other)


@pytest.mark.gpu
@every_kind
@torch.no_grad()
def test_a_copy_that_is_first_used_on_a_busy_stream(make):
    layer, x = make(), random(3, K, dtype=torch.float16)
    expected, copied, side = layer(x), copy.deepcopy(layer), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**8)
        first = copied(x)
    scribbles = [torch.full((2**i,), -1, dtype=torch.int8, device=DEVICE) for i in range(8, 14)] * 4
    second = copied(x)
    torch.cuda.synchronize()
    del scribbles
    assert torch.equal(first, expected)
    assert torch.equal(second, expected)


@pytest.mark.parametrize("apart", ["qdata", "zero", "perm", "format"])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("assign", [False, True])
def test_shards_in_either_order(apart, order, assign):
    saved = gptq()
    layer, state = blank(saved, device="meta" if assign else DEVICE), saved.state_dict()
    for shard in [{apart: state.pop(apart)}, state][::order]:
        layer.load_state_dict(shard, strict=False, assign=assign)
    assert_unchanged(layer, dict(saved.state_dict()))


def without(name, state):
    return {key: tensor for key, tensor in state.items() if key != name}


def uint4(**options):
    return quantized(tg.uint4, **options)


@pytest.mark.parametrize(
    ("make", "make_state", "message"),
    [
        (uint4, lambda: quantized(tg.uint3).state_dict(), "96 uint3; the module has .* uint4"),
        (uint4, lambda: uint4(k=95).state_dict(), "rows of 95 uint4"),
        (
            lambda: uint4(k=192, group_size=128),
            lambda: uint4(k=192, group_size=96).state_dict(),
            "in groups of 96; the module has .* in groups of 128",
        ),
        (uint4, lambda: without("qdata", quantized().state_dict()), "qdata is missing. int4 weig"),
        (quantized, lambda: {"zero": uint4().zero}, "zero is torch.uint8"),
        (uint4, lambda: uint4().state_dict() | {"bias": ones(3)}, r"bias has shape \[3\]"),
        (uint4, lambda: uint4().state_dict() | {"zero": ones(2, 32).byte()}, "zero has shape"),
        (uint4, lambda: {"scale": ones(1, 32), "perm": ones(K).int()}, "each of 0 to 95 once"),
        (uint4, lambda: {k: x.half() for k, x in uint4().state_dict().items()}, "torch.int32"),
        (uint4, lambda: {"format": ones(0, 3, 40, 96, 0, 2)}, "upgrade tritongemm"),
        (uint4, lambda: {"scale": 1.0}, "scale must be a torch.Tensor"),
        (
            lambda: quantized(activation_dtype=torch.int8),
            lambda: uint4().state_dict(),
            "zero cannot be used with activation_dtype",
        ),
    ],
)
def test_a_refused_load_changes_nothing(make, make_state, message):
    layer = make()
    before = cloned_state(layer)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(make_state(), strict=False)
    assert_unchanged(layer, before)


def test_a_strict_load_misses_zero():
    with pytest.raises(RuntimeError, match=r'Missing key.*"zero"'):
        uint4().load_state_dict(without("zero", uint4().state_dict()))


def test_no_other_format_can_be_copied_in_place():
    layers = [uint4(group_size=size) for size in (32, 64, None)]
    layers += [quantized(group_size=32), quantized(tg.int3, group_size=32), uint4(k=95), gptq()]
    for layer, other in itertools.permutations(layers, 2):
        with pytest.raises(RuntimeError, match="must match"):
            layer.format.copy_(other.format)


def test_a_group_that_holds_all_of_k_is_no_group():
    saved = quantized(group_size=None)
    layer = blank(saved, group_size=128)
    layer.load_state_dict(saved.state_dict())
    assert torch.equal(layer.dequantize(), saved.dequantize())


def test_the_stored_form():
    """Users store these words, so a change to them needs a migration."""
    linear = torch.nn.Linear(18, 1, bias=False)
    linear.weight.data[0] = torch.tensor([7, -1, 2, 0, 3] + [0] * 11 + [4, -7]) / 2
    state = QuantLinear.from_linear(linear, tg.int4).state_dict()
    assert list(state) == ["format", "qdata", "sums", "scale"]
    assert state["format"].shape == (0, 2, 41, 18, 0, 0)
    assert state["qdata"].tolist() == [[0x00029F47, 3, 0, 0]]
    assert (state["sums"].tolist(), state["scale"].tolist()) == ([8], [[0.5]])


def test_backward_notices_weights_that_were_loaded_meanwhile():
    layer = quantized()
    y = layer(ones(1, K, dtype=torch.float16).requires_grad_())
    layer.load_state_dict({"qdata": quantized().qdata}, strict=False)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@every_kind
def test_casts_leave_the_integers_alone(make):
    layer = make()
    assert_same(copy.deepcopy(layer).type(torch.float16), layer)


def with_tiny_weights(dtype):
    linear = torch.nn.Linear(K, 4, bias=False, device=DEVICE, dtype=dtype)
    linear.weight.data = (3e-6 * (random(4, K) / 8 + 1)).to(dtype)
    return linear


def loaded_into_float16(layer):
    narrow = blank(layer, dtype=torch.float16)
    narrow.load_state_dict(layer.state_dict())
    return narrow


@pytest.mark.parametrize("options", [{"group_size": 32}, {"activation_dtype": torch.int8}], ids=str)
@pytest.mark.parametrize(
    ("dtype", "then"),
    [
        (torch.float16, lambda layer: layer),
        (torch.float32, torch.nn.Module.half),
        (torch.bfloat16, torch.nn.Module.half),
        (torch.float32, loaded_into_float16),
    ],
)
def test_tiny_weights(dtype, then, options):
    linear = with_tiny_weights(dtype)
    layer = then(QuantLinear.from_linear(linear, torch.int8, **options))
    x = (100 * ones(2, K, dtype=torch.float16)).requires_grad_()
    (y := layer(x)).backward(1000 * torch.ones_like(y))
    weight = linear.weight.double()
    torch.testing.assert_close(y[0].double(), 100 * weight.sum(1), rtol=0.01, atol=0)
    torch.testing.assert_close(x.grad[0].double(), 1000 * weight.sum(0), rtol=0.01, atol=0)


def test_ordinary_scales_follow_a_cast():
    assert quantized(dtype=torch.float32).half().scale.dtype == torch.float16


class Model(torch.nn.Module):
    def __init__(self, make):
        super().__init__()
        self.layer, self.in_features = make(), K
        self.packed = tg.pack(torch.randint(-4, 4, (5, 32), device=DEVICE), tg.int3).T

    def forward(self, x):
        return tg.matmul(self.layer(x), self.packed)


@every_kind
@pytest.mark.parametrize("device_map", [None, {"": DEVICE}], ids=str)
def test_accelerate_loads_it(make, device_map, tmp_path):
    accelerate, safetensors = map(pytest.importorskip, ("accelerate", "safetensors.torch"))
    saved, model, path = Model(make), Model(make), str(tmp_path / "model.safetensors")
    safetensors.save_model(saved, path)
    accelerate.load_checkpoint_in_model(model.to("meta") if device_map else model, path, device_map)
    assert_same(model, saved)


@every_kind
@pytest.mark.parametrize("to_disk", [False, True])
def test_accelerate_offloads_it(make, to_disk, tmp_path):
    accelerate, model = pytest.importorskip("accelerate"), Model(make)
    expected, options = copy.deepcopy(model), {"offload_buffers": True}
    if to_disk and np.lib.NumpyVersion(np.__version__) < "2.2.0":
        pytest.skip("this numpy cannot map the empty file of `format`")
    if to_disk:
        accelerate.disk_offload(model, tmp_path, torch.device(DEVICE), **options)
    else:
        accelerate.cpu_offload(model, torch.device(DEVICE), **options)
    assert_same(model, expected)
    assert all(buffer.is_meta for buffer in model.buffers())


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_distributed_checkpoint_loads_in_place(tmp_path):
    checkpoint = pytest.importorskip("torch.distributed.checkpoint")
    saved, model = Model(gptq), Model(gptq)
    checkpoint.save(saved.state_dict(), checkpoint_id=tmp_path)
    checkpoint.load(model.state_dict(), checkpoint_id=tmp_path)
    assert_same(model, saved)

    model = Model(lambda: blank(saved.layer))  # it has no perm, which this loader would skip
    with pytest.raises(checkpoint.CheckpointException, match=r"layer.format"):
        checkpoint.load(model.state_dict(), checkpoint_id=tmp_path)
    model.load_state_dict({"layer.format": saved.layer.format}, strict=False)
    checkpoint.load(model.state_dict(), checkpoint_id=tmp_path)
    assert_computes(model.layer, saved.layer.dequantize().double().cpu(), saved.layer.bias.cpu())
