"""Autocast's rule for products. It is applied before dispatch, so that plain calls stay cheap."""

from typing import Any

import torch
from torch._C import _is_any_autocast_enabled

_CAST = (torch.float16, torch.bfloat16, torch.float32)


def _cast(operand: Any) -> Any:
    if isinstance(operand, torch.Tensor) and operand.dtype in _CAST:
        device = operand.device.type
        if device in ("cuda", "cpu") and torch.is_autocast_enabled(device):
            return operand.to(torch.get_autocast_dtype(device))
    return operand


def operands(a: Any, b: Any, out: Any = None, precision: Any = None) -> tuple[Any, Any]:
    """As in torch, a call with `out` keeps its types. So does one that asks for a precision."""
    if not _is_any_autocast_enabled() or out is not None or precision is not None:
        return a, b
    return _cast(a), _cast(b)
