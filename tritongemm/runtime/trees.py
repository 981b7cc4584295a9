"""Walks the nested tuples, lists and dicts that hold a call's arguments."""

from collections.abc import Callable
from typing import Any

from torch.fx.node import map_aggregate


def leaves(nested: Any) -> list[Any]:
    found: list[Any] = []
    map_aggregate(nested, found.append)
    return found


def map_leaves(kind: type, change: Callable[[Any], Any], nested: Any) -> Any:
    """A copy in which `change` has been applied to every instance of `kind`."""
    return map_aggregate(nested, lambda leaf: change(leaf) if isinstance(leaf, kind) else leaf)
