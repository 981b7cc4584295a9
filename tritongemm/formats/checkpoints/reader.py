"""What a reader of checkpoints offers, and how it refuses a scheme."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch

from tritongemm.formats.quantized import QuantizedMatrix

Config = Mapping[str, Any]
Tensors = Mapping[str, torch.Tensor]


class Reader(NamedTuple):
    """A layer's tensors go by the last part of their keys."""

    markers: Collection[str]  # any of these shows that a layer is quantized
    others: Collection[str]  # that it may have too. A layer with any more is refused
    read: Callable[[str, Tensors], QuantizedMatrix]  # takes the layer's name in the checkpoint
    reorders_inputs: bool = False


def require(method: str, name: str, value: Any, allowed: Collection[Any]) -> None:
    if not any(value == each for each in allowed):
        raise ValueError(
            f"this {method} checkpoint has {name}={value!r}, which tritongemm does not run; it "
            f"takes {' or '.join(map(repr, allowed))}"
        )


def typed(tensors: Tensors, name: str, *dtypes: torch.dtype) -> torch.Tensor:
    if (tensor := tensors[name]).dtype not in dtypes:
        raise TypeError(f"{name} is {tensor.dtype}; by the config it must be {dtypes[0]}")
    return tensor
