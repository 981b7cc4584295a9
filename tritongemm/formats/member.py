"""Lets a `PackedTensor`, which is not a tensor, be an attribute of a module.

A module moves and saves only its parameters, buffers and submodules, and the first two must be
tensors. So a member is a submodule, whose own tensors are its buffers.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any, Self

import torch

from tritongemm.formats import state
from tritongemm.runtime.torch_internals import MODULE_ATTRIBUTES, buffers_of

Conversion = Callable[[torch.Tensor], torch.Tensor]


def buffer(name: str) -> Any:
    """Loaders assign buffers by name, and a member's `__setattr__` would not know one."""
    return property(
        lambda member: buffers_of(member)[name],
        lambda member, tensor: buffers_of(member).__setitem__(name, tensor),
    )


class Member(state.CheckedModule):
    # Setting up a module takes as long as a launch, so it is put off until something needs it.
    __setattr__ = object.__setattr__  # type: ignore[assignment]

    def __getattr__(self, name: str) -> Any:
        if name not in MODULE_ATTRIBUTES:
            return super().__getattr__(name)
        vars(self).update(vars(torch.nn.Module()) | vars(self))
        return vars(self)[name]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        copied = memo[id(self)] = object.__new__(type(self))
        vars(copied).update(copy.deepcopy(vars(self), memo))
        return copied

    def conversion_for(self, convert: Conversion) -> Conversion:
        return functools.partial(state.only_moved, convert)
