"""The built-in activations, each with its derivative and its torch form.

To add one, write its two `@triton.jit` functions and give it a row in `ACTIVATIONS`.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from tritongemm.device.epilogue.activation import Activation
from tritongemm.device.ptx.scalar import RUNS_ASM, fast_sigmoid

Tensor = torch.Tensor


@triton.jit
def _normal_cdf(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float64:
        return 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    else:
        # A minimax fit of log2(cdf(-t)) on [0, 6], which falls on to -inf beyond. The result
        # is within 2^-23 of the truth, for a third of erf's instructions.
        t = tl.abs(x)
        fit = -8.46964099e-07 * t + 1.49336565e-05
        fit = fit * t - 6.94681949e-05
        fit = fit * t - 0.000412551424
        fit = fit * t + 0.00740369968
        fit = fit * t - 0.0527093634
        fit = fit * t - 0.459148288
        fit = fit * t - 1.15111053
        tail = tl.exp2(fit * t - 1.0)
        return tl.where(x < 0, tail, 1.0 - tail)


@triton.jit
def relu(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0, x)  # unlike maximum, this keeps NaN


@triton.jit
def relu_slope(x: tl.tensor) -> tl.tensor:
    return (x > 0).to(x.dtype)


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    return x * _normal_cdf(x)


@triton.jit
def gelu_slope(x: tl.tensor) -> tl.tensor:
    return _normal_cdf(x) + x * 0.3989422804014327 * tl.exp(-0.5 * x * x)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    if RUNS_ASM and x.dtype == tl.float32:
        return fast_sigmoid(x)
    else:
        return 1.0 / (1.0 + tl.exp(-x))


@triton.jit
def _tanh_cdf(x: tl.tensor) -> tl.tensor:
    # (1 + tanh(u)) / 2 is sigmoid(2u).
    return sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))


@triton.jit
def gelu_tanh(x: tl.tensor) -> tl.tensor:
    return x * _tanh_cdf(x)


@triton.jit
def gelu_tanh_slope(x: tl.tensor) -> tl.tensor:
    cdf = _tanh_cdf(x)
    return cdf + x * cdf * (1.0 - cdf) * (1.5957691216057308 + 0.21406444881780075 * x * x)


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * sigmoid(x)


@triton.jit
def silu_slope(x: tl.tensor) -> tl.tensor:
    s = sigmoid(x)
    return s + x * s * (1.0 - s)


def _relu_backward(grad: Tensor, y: Tensor) -> Tensor:
    return torch.ops.aten.threshold_backward(grad, y, 0)


def _gelu_backward(grad: Tensor, x: Tensor, approximate: str = "none") -> Tensor:
    return torch.ops.aten.gelu_backward(grad, x, approximate=approximate)


def _silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    """Written out, because aten's own backward cannot be differentiated again."""
    return grad * (s := x.sigmoid()) * (1 + x * (1 - s))


class BuiltIn(Activation):
    """An activation that torch has too, which gives it derivatives of every order."""

    def __init__(
        self, function: Any, derivative: Any, in_torch: Callable[[Tensor], Tensor],
        backward: Callable[[Tensor, Tensor], Tensor], steepest_slope: float, exact: bool = False,
        backward_takes_output: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(function, derivative)
        self.in_torch = in_torch
        self.backward = backward  # of the gradient and the activation's input
        self.steepest_slope = steepest_slope  # by which it can magnify a rounding error
        self.exact = exact  # it maps integers to integers, and so needs no float epilogue
        self.backward_takes_output = backward_takes_output  # which spares computing the input again

    def _unique_name(self) -> str:
        return self.function.__name__


ACTIVATIONS = {
    each.name: each
    for each in (
        BuiltIn(relu, relu_slope, F.relu, _relu_backward, 1, True, backward_takes_output=True),
        BuiltIn(gelu, gelu_slope, F.gelu, _gelu_backward, 1.13),
        BuiltIn(
            gelu_tanh,
            gelu_tanh_slope,
            functools.partial(F.gelu, approximate="tanh"),
            functools.partial(_gelu_backward, approximate="tanh"),
            1.13,
        ),
        BuiltIn(silu, silu_slope, F.silu, _silu_backward, 1.13),
    )
}


def is_users(activation: str | None) -> bool:
    return activation is not None and activation not in ACTIVATIONS


def needs_floats(activation: str | None, gated: str | None = None) -> bool:
    if gated or is_users(activation):
        return True
    return activation is not None and not ACTIVATIONS[activation].exact
