"""Runs a layer over the rows of a nested tensor, in one product."""

from collections.abc import Callable
from typing import Any

import torch


def over_rows(forward: Callable[..., torch.Tensor], layer: Any, nested: Any) -> torch.Tensor:
    if nested.layout == torch.strided:  # as `TransformerEncoder` makes of a padded batch
        parts = nested.unbind()
        rows = forward(layer, torch.cat([part.reshape(-1, part.shape[-1]) for part in parts]))
        results = rows.split([part.shape[:-1].numel() for part in parts])
        return torch.nested.as_nested_tensor(
            [y.view(*x.shape[:-1], y.shape[1]) for x, y in zip(parts, results, strict=True)]
        )
    if nested._ragged_idx == nested.ndim - 1:
        raise ValueError("input is jagged along its last axis, which must be in_features long")
    return torch.nested.nested_tensor_from_jagged(
        forward(layer, nested.values()),
        nested.offsets(),
        nested.lengths(),
        nested._ragged_idx,
        nested._maybe_min_seqlen,
        nested._maybe_max_seqlen,
    )
