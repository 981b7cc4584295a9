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


class Member(torch.nn.Module):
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

    def _fitted(self, own: dict[str, torch.Tensor], assign: bool) -> dict[str, torch.Tensor]:
        """Checks a state, and gives its tensors under the buffers' names."""
        raise NotImplementedError

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, strict: bool,
        missing_keys: list[str], unexpected_keys: list[str], error_msgs: list[str],
    ) -> None:  # fmt: skip
        assign = local_metadata.get("assign_to_params_buffers", False)
        try:
            own = self._fitted(state.take(state_dict, prefix, (*self._buffers, "bytes")), assign)
        except (TypeError, ValueError) as error:
            error_msgs.append(f"{prefix}{error}")
            return
        state_dict.update({prefix + name: tensor for name, tensor in own.items()})
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
