"""Kernels that change an operand's layout, packing or type."""
