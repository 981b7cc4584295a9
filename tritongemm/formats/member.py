"""Lets an object that is no tensor belong to a module.

A module moves and saves only its parameters, buffers and submodules, and the first two must be
tensors. So a member is a submodule, whose own tensors are its buffers.
"""

from typing import Any

import torch

_MODULE_STATE = frozenset(vars(torch.nn.Module()))


class Member(torch.nn.Module):
    # A module's own bookkeeping takes as long as a launch, and most are never held by one.
    __setattr__ = object.__setattr__  # type: ignore[assignment]

    def __getattr__(self, name: str) -> Any:
        if name not in _MODULE_STATE:
            return super().__getattr__(name)
        vars(self).update(vars(torch.nn.Module()) | vars(self))
        return vars(self)[name]

    def to_bytes(self) -> torch.Tensor:
        raise NotImplementedError

    def _take_bytes(self, data: torch.Tensor, assign: bool) -> None:
        raise NotImplementedError

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}bytes"] = self.to_bytes()

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, strict: bool,
        missing_keys: list[str], unexpected_keys: list[str], error_msgs: list[str],
    ) -> None:  # fmt: skip
        key = f"{prefix}bytes"
        unexpected_keys += [each for each in state_dict if each.startswith(prefix) and each != key]
        if key not in state_dict:
            missing_keys.append(key)
            return
        try:
            self._take_bytes(state_dict[key], local_metadata.get("assign_to_params_buffers", False))
        except (TypeError, ValueError) as error:
            error_msgs.append(f"{key}: {error}")
