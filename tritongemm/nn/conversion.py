"""What a layer may do besides its product, and how a converted one takes that over."""

import copy
from typing import Any, cast

import torch
from torch.nn.utils.parametrize import is_parametrized

from tritongemm.ops.common.type_rules import COMPLEX_DTYPES, FLOAT_DTYPES

Module = torch.nn.Module

_HOOKS = (
    "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks",
    "_state_dict_pre_hooks", "_state_dict_hooks", "_load_state_dict_post_hooks",
)  # fmt: skip
_HOOK_OPTIONS = (
    "_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs", "_forward_hooks_always_called",
)  # fmt: skip
_ITS_OWN = {
    *vars(Module()), "in_features", "out_features", "weight", "bias", "forward",
    "_compiled_call_impl",
}  # fmt: skip


class NotConvertible(ValueError):
    """`replace_linears` adds the layer's name."""


def _check_wrappers(linear: Module) -> None:
    """Refuses what no other module can take over."""
    # Removing a wrapper may leave the layer's own method as an attribute.
    if "forward" in vars(linear) and linear.forward != type(linear).forward.__get__(linear):
        raise NotConvertible(
            "its forward has been wrapped, as offloading does; convert it before that"
        )
    if computed := vars(linear).keys() & {"weight", "bias"}:
        raise NotConvertible(
            f"its {min(computed)} is no parameter, and hooks may compute it at each call; make it "
            "one first, as torch.nn.utils' remove_weight_norm and prune.remove do"
        )


def check_plain(linear: Any, forwards: tuple[Any, ...]) -> None:
    """Refuses a layer that is not its `weight` and `bias` under one of these `forwards`."""
    if not isinstance(linear, torch.nn.Linear):
        raise TypeError(f"linear must be a torch.nn.Linear, got {type(linear).__name__}")
    if type(linear).forward not in forwards:
        raise NotConvertible(
            f"{type(linear).__name__} has a forward of its own, which a converted layer would lack"
        )
    _check_wrappers(linear)
    if linear.weight.dtype not in (*FLOAT_DTYPES, *COMPLEX_DTYPES):
        raise NotConvertible(
            f"its weight is {linear.weight.dtype}, so another library has quantized it; "
            "dequantize it first"
        )


def _carry_hooks(old: Module, new: Module) -> None:
    if old._backward_hooks:
        new._is_full_backward_hook = old._is_full_backward_hook
    for name in (*_HOOKS, *_HOOK_OPTIONS):
        hooks = copy.copy(getattr(old, name))
        hooks.update(getattr(new, name))
        setattr(new, name, hooks)


def carry_over(old: Module, new: Module) -> None:
    """Its hooks, and whatever else it holds, since those hooks or its owner may read that."""
    attributes = {name: value for name, value in vars(old).items() if name not in _ITS_OWN}
    parameters = {name: x for name, x in old._parameters.items() if name not in _ITS_OWN}
    # A parametrization has done its work, once the weight has been read.
    modules = {name: x for name, x in old._modules.items() if name != "parametrizations"}
    for name in (*attributes, *parameters, *old._buffers, *modules):
        if name not in _ITS_OWN and hasattr(new, name):
            raise NotConvertible(f"it holds {name}, and a {type(new).__name__} has its own")
    vars(new).update(attributes)
    new._parameters.update(parameters)
    new._modules.update(modules)
    for name in (name for name in old._buffers if name not in _ITS_OWN):
        persistent = name not in old._non_persistent_buffers_set
        new.register_buffer(name, old._buffers[name], persistent)
    _carry_hooks(old, new)
    if not is_parametrized(old):  # whose own hook would rename keys that are gone
        for wrapped in cast(Any, old._load_state_dict_pre_hooks).values():  # each names its module
            new._register_load_state_dict_pre_hook(wrapped.hook, wrapped.with_module)
    new.training = old.training


def check_replacement(old: Module, new: Module) -> None:
    """For whatever module is to take a layer's place, unless it wraps that layer."""
    if old not in new.modules():
        _check_wrappers(old)


def hand_over_hooks(old: Module, new: Module) -> None:
    """When `new` takes the place of `old`. Handles that remove a hook then reach `new`."""
    keys = {(name, key) for name in _HOOKS for key in getattr(old, name)}
    heirs = [x for x in new.modules() if any(key in getattr(x, name) for name, key in keys)]
    if not keys or old in heirs:
        return
    heir = heirs[0] if heirs else new
    _carry_hooks(old, heir)
    for name in (*_HOOKS, *_HOOK_OPTIONS):
        hooks = getattr(old, name)
        hooks.update(getattr(heir, name))
        setattr(heir, name, hooks)
