"""gpt-oss's clamped SwiGLU, as an `Activation`."""

import functools

import triton
import triton.language as tl

from tritongemm.device.epilogue.activation import Activation
from tritongemm.device.epilogue.activations import sigmoid


@triton.jit
def _clamped(gate: tl.tensor, up: tl.tensor, LIMIT: tl.constexpr) -> tl.tuple:
    """Unlike `minimum` and `maximum`, this keeps NaN."""
    gate = tl.where(gate > LIMIT, LIMIT, gate)
    return gate, tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))


@triton.jit
def clamped_swiglu(
    gate: tl.tensor, up: tl.tensor, ALPHA: tl.constexpr, LIMIT: tl.constexpr
) -> tl.tensor:
    g, u = _clamped(gate, up, LIMIT)
    return (u + 1) * g * sigmoid(ALPHA * g)


@triton.jit
def clamped_swiglu_slopes(
    gate: tl.tensor, up: tl.tensor, ALPHA: tl.constexpr, LIMIT: tl.constexpr
) -> tl.tuple:
    g, u = _clamped(gate, up, LIMIT)
    s = sigmoid(ALPHA * g)
    of_gate = (u + 1) * (s + ALPHA * g * s * (1 - s))
    return tl.where(g == gate, of_gate, 0), tl.where(u == up, g * s, 0)


@functools.cache
def activation(alpha: float, limit: float) -> Activation:
    return Activation(clamped_swiglu, clamped_swiglu_slopes, constants=(alpha, limit))
