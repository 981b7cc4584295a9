"""Quantized layers of every kind, and what each one stands for."""

import torch

import tritongemm as tg
from tests.support import DEVICE
from tritongemm.nn import QuantLinear

K, N = 96, 32


def quantized(weight_dtype=tg.int4, dtype=torch.float16, k=K, **options):
    linear = torch.nn.Linear(k, N, device=DEVICE, dtype=dtype)
    return QuantLinear.from_linear(linear, weight_dtype, **options)


def gptq(bits=4, reordered=True):
    """With zero points of every value, in groups of 32."""
    shapes = (K * bits // 32, N), (3, N * bits // 32)
    words = [torch.randint(-(2**31), 2**31, shape, dtype=torch.int32) for shape in shapes]
    g_idx = (torch.randperm(K) if reordered else torch.arange(K)) // 32
    scales, bias = (torch.rand(3, N) / 2**bits + 2**-10).half(), torch.randn(N)
    layer = QuantLinear.from_gptq(*words, scales, g_idx, bias, bits=bits, zero_format="v2")
    return layer.to(DEVICE)


def blank(like, **changes):
    """A new layer with the same arguments."""
    names = ("weight_dtype", "group_size", "activation_dtype")
    options = {name: getattr(like, name) for name in names}
    options |= {"device": DEVICE, "dtype": like.scale.dtype} | changes
    return QuantLinear(like.in_features, like.out_features, like.bias is not None, **options)


def results(layer):
    """On rows of 1 and -1, which every activation type holds exactly."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randint(2, (3, layer.in_features), generator=generator) * 2 - 1
    with torch.no_grad():
        return x.double(), layer(x.to(DEVICE, torch.float16)).double().cpu()


def assert_computes(layer, weight, bias):
    x, got = results(layer)
    bias = torch.zeros(()) if bias is None else bias
    allowed = 2**-9 * (weight.abs().sum(1) + bias.abs()) + 2**-24
    assert ((got - (x @ weight.T + bias)).abs() <= allowed).all()


def assert_same(layer, other):
    assert torch.equal(results(layer)[1], results(other)[1])


def cloned_state(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def assert_unchanged(module, state):
    torch.testing.assert_close(dict(module.state_dict()), state, rtol=0, atol=0)
