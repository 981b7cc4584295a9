"""Carries a layer's hooks and attributes over to its replacement, or refuses to convert it."""

from typing import Any

import torch
from torch.nn.utils.parametrize import is_parametrized

from tritongemm.core.dtypes import COMPLEX_DTYPES, FLOAT_DTYPES
from tritongemm.runtime.torch_internals import (
    MODULE_ATTRIBUTES,
    buffers_of,
    children_of,
    copy_hooks,
    copy_load_pre_hooks,
    hook_keys,
    is_persistent,
    parameters_of,
    share_hooks,
)

Module = torch.nn.Module

_ITS_OWN = MODULE_ATTRIBUTES | {"in_features", "out_features", "weight", "bias", "forward"}


class NotConvertible(ValueError):
    """`replace_linears` adds the layer's name."""


def check_wrappers(linear: Module) -> None:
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


def check_weight(weight: torch.Tensor) -> None:
    if not weight.is_complex() and (weight.is_meta or not weight.numel()):
        return
    # Unlike `isfinite`, `aminmax` makes no tensor of the weights' size.
    if weight.is_complex() or not torch.stack(weight.detach().aminmax()).isfinite().all():
        raise NotConvertible(
            "it has weights that are complex, infinite or NaN, which no scale fits"
        )


def check_plain(linear: Any, forwards: tuple[Any, ...]) -> None:
    """Refuses a layer that is not its `weight` and `bias` under one of these `forwards`."""
    if not isinstance(linear, torch.nn.Linear):
        raise TypeError(f"linear must be a torch.nn.Linear, got {type(linear).__name__}")
    if type(linear).forward not in forwards:
        raise NotConvertible(
            f"{type(linear).__name__} has a forward of its own, which a converted layer would lack"
        )
    check_wrappers(linear)
    if linear.weight.dtype not in (*FLOAT_DTYPES, *COMPLEX_DTYPES):
        raise NotConvertible(
            f"its weight is {linear.weight.dtype}, so another library has quantized it; "
            "dequantize it first"
        )


def carry_over(old: Module, new: Module) -> None:
    """Gives `new` the hooks of `old`, and all else that it holds, since hooks may read that."""
    attributes = {name: value for name, value in vars(old).items() if name not in _ITS_OWN}
    parameters = {name: x for name, x in parameters_of(old).items() if name not in _ITS_OWN}
    # A parametrization has done its work, once the weight has been read.
    modules = {name: x for name, x in children_of(old).items() if name != "parametrizations"}
    for name in (*attributes, *parameters, *buffers_of(old), *modules):
        if name not in _ITS_OWN and hasattr(new, name):
            raise NotConvertible(f"it holds {name}, and a {type(new).__name__} has its own")
    vars(new).update(attributes)
    parameters_of(new).update(parameters)
    children_of(new).update(modules)
    for name in (name for name in buffers_of(old) if name not in _ITS_OWN):
        new.register_buffer(name, buffers_of(old)[name], is_persistent(old, name))
    copy_hooks(old, new)
    if not is_parametrized(old):  # whose own hook would rename keys that are gone
        copy_load_pre_hooks(old, new)
    new.training = old.training


def check_replacement(old: Module, new: Module) -> None:
    """Refuses a replacement that would lose something, unless it wraps the old layer."""
    if old not in new.modules():
        check_wrappers(old)


def hand_over_hooks(old: Module, new: Module) -> None:
    """Moves hooks to the module that replaces `old`, so that their handles still remove them."""
    keys = hook_keys(old)
    heirs = [module for module in new.modules() if keys & hook_keys(module)]
    if not keys or old in heirs:
        return
    heir = heirs[0] if heirs else new
    copy_hooks(old, heir)
    share_hooks(old, heir)
