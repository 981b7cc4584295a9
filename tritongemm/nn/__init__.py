"""Layers."""

from tritongemm.nn.linear import Linear, replace_linears
from tritongemm.nn.quant_linear import QuantLinear

__all__ = ["Linear", "QuantLinear", "replace_linears"]
