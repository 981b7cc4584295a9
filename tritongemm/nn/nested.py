"""Runs a layer over the rows of a nested tensor, in one product."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from tritongemm.runtime.torch_internals import with_jagged_values


def over_rows(forward: Callable[..., torch.Tensor], layer: Any, nested: Any) -> torch.Tensor:
    if nested.layout == torch.strided:  # as `TransformerEncoder` makes of a padded batch
        parts = nested.unbind()
        rows = forward(layer, torch.cat([part.reshape(-1, part.shape[-1]) for part in parts]))
        results = rows.split([part.shape[:-1].numel() for part in parts])
        return torch.nested.as_nested_tensor(
            [y.view(*x.shape[:-1], y.shape[1]) for x, y in zip(parts, results, strict=True)]
        )
    return with_jagged_values(nested, functools.partial(forward, layer))
