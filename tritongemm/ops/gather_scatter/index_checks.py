"""The checks on indices: their types, and the one check that reads their values."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tritongemm.core.argument_checks import as_int, is_size
from tritongemm.ops.common.tensor_info import TensorInfo

INDEX_DTYPES = (torch.int32, torch.int64)


def check_dtype(name: str, index: TensorInfo | torch.Tensor) -> None:
    if index.dtype not in INDEX_DTYPES:
        hint = "; for a mask, pass mask.nonzero()[:, 0]" if index.dtype == torch.bool else ""
        raise TypeError(f"{name} is {index.dtype}; it must be torch.int32 or torch.int64{hint}")


def as_shape(out_shape: Any) -> tuple[int, ...] | None:
    if out_shape is None:
        return None
    if not isinstance(out_shape, Sequence) or not all(map(is_size, out_shape)):
        raise TypeError(f"out_shape must be two ints, (rows, columns), got {out_shape!r}")
    if len(out_shape) != 2 or out_shape[0] < 0 or out_shape[1] < 0:
        raise ValueError(f"out_shape is {out_shape}; it must be (rows, columns), each at least 0")
    return tuple(as_int(size) for size in out_shape)


def check_group_count(num_groups: Any) -> None:
    if not is_size(num_groups):
        raise TypeError(f"num_groups must be an int, got {num_groups!r}")
    if not 0 <= num_groups < 2**31:
        raise ValueError(f"num_groups is {num_groups}; it must be from 0 to 2^31 - 1")


def _extremes(name: str, index: torch.Tensor) -> tuple[torch.Tensor, ...]:
    least, most = torch.aminmax(index)
    if name == "offsets" and len(index) > 1:
        return torch.where((index[1:] < index[:-1]).any(), -1, least), most
    return least, most


def _complaint(name: str, index: torch.Tensor, limit: int) -> str:
    index = index.long().cpu()
    if name == "offsets":
        wrong = (index < torch.cat([index.new_zeros(1), index[:-1]])) | (index > limit)
        rule = f"each group's end must be at least the one before, from 0 to {limit}"
    else:
        wrong = (index < -1) | (index >= limit)
        rule = f"it must be below {limit} and at least 0, or -1 for none"
    place = wrong.nonzero()[0].tolist()
    return f"{name}{place} is {index[tuple(place)]}; {rule}"


def check_values(indices: Mapping[str, torch.Tensor], limits: Mapping[str, int]) -> None:
    """Waits for the GPU, once."""
    names = [name for name, index in indices.items() if index.numel()]
    if not names:
        return
    found = torch.stack([end for name in names for end in _extremes(name, indices[name])]).tolist()
    for name, least, most in zip(names, found[::2], found[1::2], strict=True):
        low, high = (0, limits[name]) if name == "offsets" else (-1, limits[name] - 1)
        if least < low or most > high:
            raise IndexError(_complaint(name, indices[name], limits[name]))
