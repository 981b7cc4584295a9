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
    is_jit_tracing,
)

_LIBRARY = torch.library.Library("tritongemm", "FRAGMENT")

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
    """`is_plain`, where None and packed tensors do not count."""
    return is_plain(tensors) and all([isinstance(x, torch.Tensor) for x in tensors])


def define(name: str, real: Callable[..., Any], fake: Callable[..., Any], **options: Any) -> Any:
    """`torch.ops.tritongemm.<name>`. Without a `schema`, it follows from `real`'s annotations."""
    options.setdefault("mutates_args", ())
    operator = torch.library.custom_op(f"tritongemm::{name}", real, **options)
    operator.register_fake(fake)
    return getattr(torch.ops.tritongemm, name).default


def define_bare(name: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """`define` with no wrapper around `real`, for an operator that never meets a gradient."""
    schema = torch.library.infer_schema(real, mutates_args=())
    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tritongemm::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.tritongemm, name).default


def serve_eagerly(operator: Any, real: Callable[..., Any], short: Callable[..., Any]) -> None:
    """Runs a plain call of the operator, as compiled code makes, at its first dispatch key.

    That skips `custom_op`'s wrappers, which cost several times a launch. `short` is tried first,
    and may give None. Both functions record their own gradients.
    """
    real = torch.compiler.disable(real)

    def register(key: str) -> None:
        wrapped = torch.library.get_kernel(operator, key)

        def kernel(keys: Any, *arguments: Any) -> Any:
            if (result := short(*arguments)) is not None:
                return result
            if is_plain([x for x in arguments if isinstance(x, torch.Tensor)]):
                return real(*arguments)
            return wrapped.call_boxed(keys, *arguments)

        _LIBRARY.impl(operator, kernel, key, with_keyset=True)

    for key in ("AutogradCUDA", "AutogradCPU", "CUDA"):  # inference mode skips autograd's
        register(key)


def traceable(
    name: str, real: Callable[..., Any], fake: Callable[..., Any], **options: Any
) -> Callable[..., Any]:
    """Wraps `real`, so that it goes through an operator unless its first argument is plain."""
    operator = define(name, real, fake, **options)
    return lambda first, *rest: (real if is_plain((first,)) else operator)(first, *rest)
