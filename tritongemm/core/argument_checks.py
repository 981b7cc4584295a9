"""Checks on a single argument, shared by the operations and the packed formats."""

import numbers
from typing import Any

import torch


def is_size(value: Any) -> bool:
    return isinstance(value, (int, torch.SymInt, numbers.Integral)) and not isinstance(value, bool)


def as_int(size: Any) -> Any:
    """Converts numpy's integers to Python's. A traced size stays symbolic."""
    return size if isinstance(size, (int, torch.SymInt)) else int(size)


def count(name: str, value: Any) -> int:
    """Checks an int that must be at least 1."""
    if not is_size(value):
        raise TypeError(f"{name} must be an int, got {value!r}")
    if value < 1:
        raise ValueError(f"{name} is {value}; it must be at least 1")
    return as_int(value)


def dense_tensor(name: str, tensor: Any) -> None:
    if not isinstance(tensor, torch.Tensor):
        kind = type(tensor)
        hint = "; convert it with torch.from_dlpack" if hasattr(tensor, "__dlpack__") else ""
        raise TypeError(
            f"{name} must be a torch.Tensor, got {kind.__module__}.{kind.__name__}{hint}"
        )
    if torch.compiler.is_compiling():  # Dynamo refuses to read a layout in a Function's backward
        return
    if tensor.layout is not torch.strided or tensor.is_nested:
        kind_name = "nested" if tensor.is_nested else tensor.layout
        raise TypeError(f"{name} must be a dense tensor, got a {kind_name} one")
