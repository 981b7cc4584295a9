"""Layers."""

from tritongemm.nn.linear import Linear, replace_linears

__all__ = ["Linear", "replace_linears"]
