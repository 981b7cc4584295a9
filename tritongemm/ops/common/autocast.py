"""Autocast's rule for GEMMs. It is applied before dispatch, so that plain calls stay cheap."""

import functools
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.weak import TensorWeakRef

from tritongemm.formats.conversions import is_capturing
from tritongemm.runtime.operators import is_plain
from tritongemm.runtime.torch_internals import any_autocast_enabled, version_of

_CAST = (torch.float16, torch.bfloat16, torch.float32)


class _Casts(dict[tuple[Any, ...], TensorWeakRef]):
    """The casts of weights that autograd still holds, in one autocast region."""


_region = threading.local()


def _casts_of_region(device: torch.device, dtype: torch.dtype) -> _Casts:
    """This autocast region's cache.

    Python can neither reach torch's own cache of casts nor tell when a region ends. So torch is
    given an empty leaf to cache. Our casts are attached to that entry, and are dropped with it.
    """
    casts = _region.casts() if hasattr(_region, "casts") else None
    if casts is None:
        leaf = torch.empty(0, dtype=torch.float32, device=device, requires_grad=True)
        # A checkpoint's hooks must not count what this saves.
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
            user = F.prelu(leaf, leaf.new_empty(1, dtype=dtype)).grad_fn
        casts = user.next_functions[0][0].metadata["casts"] = _Casts()  # type: ignore[union-attr,index]
        _region.casts = weakref.ref(casts)
    return casts


def _cast_once(weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """As in torch, the calls of one region share a cast, so that backward keeps only one."""
    casts, key = _casts_of_region(weight.device, dtype), (id(weight), version_of(weight), dtype)
    cast = casts[key]() if key in casts else None
    if cast is None:
        casts[key] = TensorWeakRef(cast := weight.to(dtype))
    return cast


def _is_trained_weight(x: torch.Tensor) -> bool:
    if not (is_plain((x,)) and x.requires_grad and x.is_leaf and torch.is_grad_enabled()):
        return False
    # A graph must cast the weight itself, or it would replay with an old one.
    return torch.is_autocast_cache_enabled() and not is_capturing(x)


def cast(operand: Any) -> Any:
    if any_autocast_enabled() and isinstance(operand, torch.Tensor) and operand.dtype in _CAST:
        device = operand.device.type
        if device in ("cuda", "cpu") and torch.is_autocast_enabled(device):
            dtype = torch.get_autocast_dtype(device)
            if operand.dtype == dtype:
                return operand
            return _cast_once(operand, dtype) if _is_trained_weight(operand) else operand.to(dtype)
    return operand


def operands(a: Any, b: Any, out: Any = None, precision: Any = None) -> tuple[Any, Any]:
    """As in torch, a call with `out` keeps its types. So does one that asks for a precision."""
    if not any_autocast_enabled() or out is not None or precision is not None:
        return a, b
    return cast(a), cast(b)


def register(operator: Any, argument_names: Sequence[str], operand_names: Sequence[str]) -> None:
    """An exported program calls the operator directly, so the operator needs the rule as well."""

    def on(device: str, *arguments: Any) -> Any:
        named = dict(zip(argument_names, arguments, strict=True))
        if named["precision"] is None:
            named |= {name: cast(named[name]) for name in operand_names}
        with torch.autocast(device, enabled=False):
            return operator(*named.values())

    for key, device in {"AutocastCPU": "cpu", "AutocastCUDA": "cuda"}.items():
        torch.library.impl(operator.name(), key, functools.partial(on, device))
