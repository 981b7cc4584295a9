"""Layers that run on these kernels."""

from tritongemm.nn.linear import Linear
from tritongemm.nn.quant_linear import QuantLinear
from tritongemm.nn.replace import replace_linears

__all__ = ["Linear", "QuantLinear", "replace_linears"]
