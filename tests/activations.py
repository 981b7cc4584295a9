"""Users' own activations, each beside its form in torch."""

import torch
import triton
import triton.language as tl

import tritongemm as tg
from tritongemm.integrations import gpt_oss


@triton.jit
def _squared_relu(x):
    return tl.where(x > 0, x * x, 0)


@triton.jit
def _squared_relu_slope(x):
    return tl.where(x > 0, 2 * x, 0)


@triton.jit
def _new_block(x):
    return tl.maximum(x, tl.zeros_like(x))


def _clamped_swiglu(gate, up, limit):
    gate = gate.clamp(max=limit)
    return (up.clamp(-limit, limit) + 1) * gate * torch.sigmoid(1.75 * gate)


SQUARED_RELU = tg.Activation(_squared_relu, _squared_relu_slope)
WITHOUT_DERIVATIVE = tg.Activation(_squared_relu)
NOT_FOR_GLUON = tg.Activation(_new_block)
CLAMPED_SWIGLU = gpt_oss.activation(1.75, 1.0)
# For 16-bit gradients. A rounded value could cross a limit, where the slope jumps.
UNCLAMPED_SWIGLU = gpt_oss.activation(1.75, 100.0)


def in_torch(options):
    """The same options, as the references take them."""
    activation, gated = options.get("activation"), options.get("gated")
    if activation in (CLAMPED_SWIGLU, UNCLAMPED_SWIGLU):
        return options | {"activation": lambda *x: _clamped_swiglu(*x, activation.constants[1])}
    if activation is SQUARED_RELU:
        form = (lambda gate, up: gate.relu() ** 2 * up) if gated else lambda x: x.relu() ** 2
        return options | {"activation": form}
    return options
