"""Registers functions with `torch.library`, and tells when a call can go around it.

The dispatcher costs as much as a small product's launch, so only calls that need it take it.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling

# Types with memory of their own, and no behaviour that a kernel would bypass.
PLAIN_TYPES: set[type] = {type(None), torch.Tensor, torch.nn.Parameter}


def carries_tangents() -> bool:
    return forward_ad._current_level >= 0


def is_plain(tensors: Iterable[Any]) -> bool:
    """Nothing traces, transforms or wraps a call on these."""
    return not (
        is_compiling()
        or _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _is_tracing()
    ) and PLAIN_TYPES.issuperset(map(type, tensors))


def define(name: str, real: Callable[..., Any], fake: Callable[..., Any], **options: Any) -> Any:
    """`torch.ops.tritongemm.<name>`. Without a `schema`, it follows from `real`'s annotations."""
    options.setdefault("mutates_args", ())
    operator = torch.library.custom_op(f"tritongemm::{name}", real, **options)
    operator.register_fake(fake)
    return getattr(torch.ops.tritongemm, name).default


def traceable(
    name: str, real: Callable[..., Any], fake: Callable[..., Any], **options: Any
) -> Callable[..., Any]:
    """`real`, through an operator wherever its first argument needs one."""
    operator = define(name, real, fake, **options)
    return lambda first, *rest: (real if is_plain((first,)) else operator)(first, *rest)
