"""Lets an object that is no tensor belong to a module.

A module moves and saves only its parameters, buffers and submodules, and the first two must be
tensors. So a member is a submodule, whose own tensors are its buffers.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any, Self

import torch

from tritongemm.formats import state

_MODULE_STATE = frozenset(vars(torch.nn.Module()))


def buffer(name: str) -> Any:
    """Loaders assign buffers by name, and a member's `__setattr__` would not know one."""
    return property(
        lambda member: member._buffers[name],
        lambda member, tensor: member._buffers.__setitem__(name, tensor),
    )


class Member(state.CheckedModule):
    # A module's own bookkeeping takes as long as a launch, and most are never held by one.
    __setattr__ = object.__setattr__  # type: ignore[assignment]

    def __getattr__(self, name: str) -> Any:
        if name not in _MODULE_STATE:
            return super().__getattr__(name)
        vars(self).update(vars(torch.nn.Module()) | vars(self))
        return vars(self)[name]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        copied = memo[id(self)] = object.__new__(type(self))
        vars(copied).update(copy.deepcopy(vars(self), memo))
        return copied

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        return super()._apply(functools.partial(state.only_moved, fn), recurse)
