"""Every use of torch's private names.

Each function is looked up once, at import. If a release of torch lacks it, a slower public way
takes its place. The private attributes of modules and tensors are only touched when they are used,
so a change to one of those breaks its own feature and never the import.
"""

import contextlib
import copy
import functools
import pkgutil
import weakref
from collections.abc import Callable
from typing import Any, Self, cast

import torch
from torch.autograd import forward_ad

Module = torch.nn.Module
Tensor = torch.Tensor


def _private(name: str, otherwise: Any) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return otherwise


# Devices, streams and memory. The private forms cost a third to a tenth of the public ones.

current_device = _private("torch._C:_cuda_getDevice", torch.cuda.current_device)
current_raw_stream = _private(
    "torch._C:_cuda_getCurrentRawStream",
    lambda device: torch.cuda.current_stream(device).cuda_stream,
)
empty_strided_cuda = _private(
    "torch._C._dynamo.guards:_empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)
# Keeps the GPU busy for some clocks. Without it, timings include some of the host's time.
spin_gpu = _private("torch.cuda:_sleep", lambda clocks: None)
# These three are only peers in the benchmark.
int8_matmul = _private("torch:_int_mm", None)
scaled_mm = _private("torch:_scaled_mm", None)
scaled_grouped_mm = _private("torch:_scaled_grouped_mm", None)

# What surrounds a call. Where torch cannot tell, the answer is yes, and the call takes the path
# through the dispatcher, which is right in every case.

dispatch_modes = _private("torch._C:_len_torch_dispatch_stack", lambda: 1)
functorch_is_active = _private("torch._C:_are_functorch_transforms_active", lambda: True)
is_legacy_batched = _private("torch._C._functorch:is_legacy_batchedtensor", lambda _: True)
is_jit_tracing = _private("torch._C:_is_tracing", getattr(torch.jit, "is_tracing", lambda: False))
is_deterministic = _private(
    "torch._C:_get_deterministic_algorithms", torch.are_deterministic_algorithms_enabled
)
any_autocast_enabled = _private(
    "torch._C:_is_any_autocast_enabled",
    lambda: torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"),
)


_has_storage = _private("torch._C:_has_storage", lambda _: False)
_is_functional = _private("torch:_is_functional_tensor", lambda _: True)


def has_own_memory(tensor: Tensor) -> bool:
    """False on meta, and for the wrappers that torch passes to operators as plain tensors."""
    return _has_storage(tensor) and not (tensor.is_meta or _is_functional(tensor))


def carries_tangents() -> bool:
    """Whether forward-mode AD is on."""
    return getattr(forward_ad, "_current_level", 0) >= 0


def version_of(tensor: Tensor) -> int:
    """A count of the writes to this tensor."""
    return tensor._version


_TensorGuards = _private("torch._C._dynamo.guards:TensorGuards", None)


def tensor_guard(*tensors: Tensor) -> Callable[..., bool]:
    """A fast check that other tensors have the types, shapes, strides and flags of these."""
    if _TensorGuards is None:
        return lambda *_: False
    return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


class _Wrapped(functools.partial[Any]):
    wrapped: Any

    def __hash__(self) -> int:
        return hash(self.wrapped)  # an operator hashes as this does, and torch's tables hold it


def intercept(operator: Any, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Makes Python's calls of an operator run `wrap(dispatch)`, where they would run `dispatch`.

    Compiled code calls operators that way. If torch drops this attribute, calls are only slower.
    """
    if dispatch := getattr(operator, "_op", None):
        wrapper = _Wrapped(wrap(dispatch))
        wrapper.wrapped, operator._op = dispatch, wrapper


def extend_parallel_style(style: Any, kind: type, shard: Callable[..., None]) -> None:
    """Lets a style of tensor parallelism take one more type of module, which it would refuse.

    `shard` gets the style, the module, the mesh, and a function that applies it to other modules.
    """
    if not (usual := getattr(style, "_apply", None)):
        return

    def apply(self: Any, module: Module, device_mesh: Any) -> Module:
        if type(module) is not kind:
            return usual(self, module, device_mesh)
        shard(self, module, device_mesh, lambda other: usual(self, other, device_mesh))
        return module

    style._apply = apply


def keeping_saved_tensors() -> contextlib.AbstractContextManager[Any]:
    """Lets a compiled backward run more than once, as a benchmark needs."""
    return pkgutil.resolve_name("torch._functorch.config").patch(donated_buffer=False)


# Tensor subclasses and storages.


def wrapper_subclass(cls: type[Tensor], like: Tensor, shape: Any, strides: Any) -> Any:
    """An instance of `cls` that has no memory."""
    return Tensor._make_wrapper_subclass(cls, shape, strides, dtype=like.dtype, device=like.device)


def without_subclass_overrides() -> contextlib.AbstractContextManager[Any]:
    return torch._C.DisableTorchFunctionSubclass()


def written_arguments(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that this call of an aten operator writes to."""
    schema = operator._schema.arguments
    named = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
    return [named.get(x.name) for x in schema if x.alias_info and x.alias_info.is_write]


def with_jagged_values(nested: Any, change: Callable[[Tensor], Tensor]) -> Tensor:
    """A jagged tensor with the same structure, and `change` applied to its values."""
    if nested._ragged_idx == nested.ndim - 1:
        raise ValueError("input is jagged along its last axis, which must be in_features long")
    return torch.nested.nested_tensor_from_jagged(
        change(nested.values()),
        nested.offsets(),
        nested.lengths(),
        nested._ragged_idx,
        nested._maybe_min_seqlen,
        nested._maybe_max_seqlen,
    )


def when_filled(tensor: Tensor, use: Callable[[Tensor], None]) -> None:
    """Calls `use(tensor)` if its storage, which nothing else shares, is later read from a file.

    Torch's unzipped format does that: it builds every object first, and then reads their data.
    """
    storage: Any = tensor.untyped_storage()
    alive = weakref.ref(storage)  # the storage holds `fill`, which must not hold it in turn
    blank, place = tensor.new_empty(0), (tensor.storage_offset(), tensor.shape, tensor.stride())

    def fill(*arguments: Any) -> None:
        filled: Any = alive()
        torch.UntypedStorage._set_from_file(filled, *arguments)
        use(blank.new_empty(0).set_(filled, *place))

    storage._set_from_file = fill


# The insides of `torch.nn.Module`.

MODULE_ATTRIBUTES = frozenset({*vars(Module()), "_compiled_call_impl"})
_HOOKS = (
    "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks",
    "_state_dict_pre_hooks", "_state_dict_hooks", "_load_state_dict_post_hooks",
)  # fmt: skip
_HOOK_OPTIONS = (
    "_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs", "_forward_hooks_always_called",
)  # fmt: skip


class OverridableModule(Module):
    """Gives subclasses public methods in place of two private ones that they must override."""

    def conversion_for(self, convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        """What `to`, `half` and their like apply to each tensor, in place of `convert`."""
        return convert

    def before_load(self, state_dict: dict[str, Any], prefix: str, assign: bool) -> None:
        """May rewrite this module's part of a state. A TypeError or ValueError refuses it."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return super()._apply(self.conversion_for(fn), recurse)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, strict: bool,
        missing_keys: list[str], unexpected_keys: list[str], error_msgs: list[str],
    ) -> None:  # fmt: skip
        try:
            assign = local_metadata.get("assign_to_params_buffers", False)
            self.before_load(state_dict, prefix, assign)
        except (TypeError, ValueError) as error:
            error_msgs.append(f"{prefix}{error}")
            return
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


def buffers_of(module: Module) -> dict[str, Any]:
    """The module's own dict. Reading it is much faster than reading a buffer as an attribute."""
    return module._buffers


def set_buffers(module: Module, buffers: dict[str, Any]) -> None:
    module._buffers = buffers


def parameters_of(module: Module) -> dict[str, Any]:
    return module._parameters


def children_of(module: Module) -> dict[str, Any]:
    return module._modules


def is_persistent(module: Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def hook_keys(module: Module) -> set[tuple[str, int]]:
    """One key for each hook. A copy of a hook has the same key."""
    return {(name, key) for name in _HOOKS for key in getattr(module, name)}


def copy_hooks(old: Module, new: Module) -> None:
    """Gives `new` the hooks of `old` ahead of its own, except for `copy_load_pre_hooks`'s."""
    if old._backward_hooks:
        new._is_full_backward_hook = old._is_full_backward_hook
    for name in (*_HOOKS, *_HOOK_OPTIONS):
        hooks = copy.copy(getattr(old, name))
        hooks.update(getattr(new, name))
        setattr(new, name, hooks)


def copy_load_pre_hooks(old: Module, new: Module) -> None:
    """Each of these holds its module, so they are registered again."""
    for wrapped in cast(Any, old._load_state_dict_pre_hooks).values():
        new._register_load_state_dict_pre_hook(wrapped.hook, wrapped.with_module)


def share_hooks(old: Module, new: Module) -> None:
    """Moves `new`'s hooks into `old`'s dicts and shares those, so that old handles reach `new`."""
    for name in (*_HOOKS, *_HOOK_OPTIONS):
        hooks = getattr(old, name)
        hooks.update(getattr(new, name))
        setattr(new, name, hooks)


def remove_state_hook(module: Module, unwanted: Callable[..., Any]) -> None:
    """Removes this function from the hooks that run when a state is saved or loaded."""
    for name in ("_state_dict_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"):
        hooks = getattr(module, name)
        for key in [key for key, hook in hooks.items() if getattr(hook, "hook", hook) is unwanted]:
            del hooks[key]
