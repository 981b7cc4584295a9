"""A cache for the path of every call, where even marking an entry as used costs too much."""

import collections
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class BoundedDict(collections.OrderedDict[K, V]):
    """Once it is full, `put` drops the oldest entry."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self.limit = limit

    def put(self, key: K, value: V) -> V:
        self[key] = value
        if len(self) > self.limit:
            self.popitem(last=False)
        return value
