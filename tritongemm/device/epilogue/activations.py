"""The activations, each with its kernel, its torch form and its derivative.

To add one, write its `@triton.jit` function and give it a row in `ACTIVATIONS`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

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
def gelu(x: tl.tensor) -> tl.tensor:
    return x * _normal_cdf(x)


@triton.jit
def gelu_tanh(x: tl.tensor) -> tl.tensor:
    # (1 + tanh(u)) / 2 is sigmoid(2u).
    return x / (1.0 + tl.exp(x * (-1.5957691216057308 - 0.07135481627260025 * x * x)))


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x / (1.0 + tl.exp(-x))


def _relu_backward(grad: Tensor, y: Tensor) -> Tensor:
    return torch.ops.aten.threshold_backward(grad, y, 0)


def _gelu_backward(grad: Tensor, x: Tensor, approximate: str = "none") -> Tensor:
    return torch.ops.aten.gelu_backward(grad, x, approximate=approximate)


def _silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    """Written out, because aten's own backward cannot be differentiated again."""
    return grad * (sigmoid := x.sigmoid()) * (1 + x * (1 - sigmoid))


class Activation(NamedTuple):
    kernel: Any  # computes in the precision of its argument
    in_torch: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]  # of the gradient and the activation's input
    steepest_slope: float  # by which it can magnify a rounding error
    exact: bool = False  # it maps integers to integers, and so needs no float epilogue
    backward_takes_output: bool = False  # which spares computing the input again


ACTIVATIONS = {
    "relu": Activation(relu, F.relu, _relu_backward, 1, exact=True, backward_takes_output=True),
    "gelu": Activation(gelu, F.gelu, _gelu_backward, 1.13),
    "gelu_tanh": Activation(
        gelu_tanh,
        functools.partial(F.gelu, approximate="tanh"),
        functools.partial(_gelu_backward, approximate="tanh"),
        1.13,
    ),
    "silu": Activation(silu, F.silu, _silu_backward, 1.13),
}


def needs_floats(activation: str | None) -> bool:
    return activation is not None and not ACTIVATIONS[activation].exact
