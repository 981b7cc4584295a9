"""The epilogue's activations, in the precision of their argument."""

import triton
import triton.language as tl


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
def activate(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    if NAME == "relu":
        x = tl.where(x < 0, 0, x)  # unlike maximum, this keeps NaN
    elif NAME == "gelu":
        x = x * _normal_cdf(x)
    elif NAME == "gelu_tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u).
        x = x / (1.0 + tl.exp(x * (-1.5957691216057308 - 0.07135481627260025 * x * x)))
    elif NAME == "silu":
        x = x / (1.0 + tl.exp(-x))
    return x
