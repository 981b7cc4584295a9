"""Builds NamedTuples on the path of every call, where their own constructors are too slow."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T", bound=tuple[Any, ...])


def maker(kind: type[T]) -> Callable[[tuple[Any, ...]], T]:
    """`kind._make` at a third of its cost. It takes every field, in order, and checks nothing."""
    return functools.partial(tuple.__new__, kind)
