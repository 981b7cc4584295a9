"""Lets an unpickled object use a tensor at once, though `torch.load` may not have read it yet."""

import weakref
from collections.abc import Callable
from typing import Any

import torch


def when_filled(tensor: torch.Tensor, use: Callable[[torch.Tensor], None]) -> None:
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
