"""Registers functions with `torch.library`, and decides when a call can bypass the dispatcher.

The dispatcher costs as much as a small GEMM's launch, so only calls that need it go through it.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.compiler import is_compiling

from tritongemm.runtime.torch_internals import (
    carries_tangents,
    dispatch_modes,
    functorch_is_active,
    has_own_memory,
    is_jit_tracing,
)

# Types with memory of their own, and no behaviour that a kernel would bypass.
PLAIN_TYPES: set[type] = {type(None), torch.Tensor, torch.nn.Parameter}


def is_plain(tensors: Iterable[Any]) -> bool:
    """Whether a call on these tensors is eager, with no tracing, transform or tensor subclass."""
    return not (
        is_compiling()
        or dispatch_modes()
        or functorch_is_active()
        or carries_tangents()
        or is_jit_tracing()
    ) and PLAIN_TYPES.issuperset(map(type, tensors))


def are_plain_tensors(tensors: Sequence[Any]) -> bool:
    """`is_plain` for tensors that a kernel is to read as they are."""
    return is_plain(tensors) and all(
        [isinstance(x, torch.Tensor) and has_own_memory(x) for x in tensors]
    )


def define(name: str, real: Callable[..., Any], fake: Callable[..., Any], **options: Any) -> Any:
    """`torch.ops.tritongemm.<name>`. Without a `schema`, it follows from `real`'s annotations."""
    options.setdefault("mutates_args", ())
    operator = torch.library.custom_op(f"tritongemm::{name}", real, **options)
    operator.register_fake(fake)
    return getattr(torch.ops.tritongemm, name).default


def traceable(
    name: str, real: Callable[..., Any], fake: Callable[..., Any], **options: Any
) -> Callable[..., Any]:
    """Wraps `real`, so that it goes through an operator unless its first argument is plain."""
    operator = define(name, real, fake, **options)
    return lambda first, *rest: (real if is_plain((first,)) else operator)(first, *rest)
