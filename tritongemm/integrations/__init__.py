"""Puts these kernels behind other libraries' interfaces. None of them is imported until then."""

from tritongemm.integrations import transformers

__all__ = ["transformers"]
