"""Sorts ids into groups, on the device and without waiting for it."""

import torch

_KEY_DTYPES = (torch.uint8, torch.int16, torch.int32)


def sort_ids(ids: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The stable order of 1-D ids, and where each of `count` groups ends. Other ids come last."""
    # A radix sort makes a pass for each byte of its keys.
    dtype = next(dtype for dtype in _KEY_DTYPES if count <= torch.iinfo(dtype).max)
    keys, order = torch.where((ids >= 0) & (ids < count), ids, count).to(dtype).sort(stable=True)
    groups = torch.arange(count, dtype=dtype, device=ids.device)
    return order.int(), torch.searchsorted(keys, groups, right=True, out_int32=True)
