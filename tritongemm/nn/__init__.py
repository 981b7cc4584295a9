"""Layers that run on these kernels."""

import importlib as _importlib

import torch as _torch

from tritongemm.nn.linear import Linear
from tritongemm.nn.quant_experts import QuantExperts
from tritongemm.nn.quant_linear import QuantLinear
from tritongemm.nn.replace import replace_linears
from tritongemm.nn.warm_up import warm_up

__all__ = ["Linear", "QuantExperts", "QuantLinear", "replace_linears", "warm_up"]

if _torch.distributed.is_available():
    _importlib.import_module("tritongemm.nn.tensor_parallel")
