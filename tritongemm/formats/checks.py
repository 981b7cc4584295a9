"""The checks on what is given to `pack` and `from_bytes`."""

from typing import Any, NoReturn

import numpy as np
import torch

from tritongemm.core.argument_checks import as_int, dense_tensor, is_size
from tritongemm.core.packing import PACKED_BY_NAME, PackedDtype, Packing
from tritongemm.formats.rows import Rows

_INTEGERS = {
    getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)
} | {torch.bool}


def _rows(name: str, tensor: Any, dtype: Any) -> None:
    dense_tensor(name, tensor)
    if dtype not in PACKED_BY_NAME.values():
        raise TypeError(
            f"dtype is {dtype!r}; it must be one of tritongemm.uint1 to uint7, int1 to int7, or "
            "float4"
        )
    if tensor.device.type not in ("cuda", "cpu", "meta"):
        raise ValueError(f"{name} is on {tensor.device}; use a CUDA or CPU tensor")
    if tensor.ndim == 0:
        raise ValueError(f"{name} has shape []; it needs an axis for its values to lie along")


def values(x: Any, dtype: Any) -> None:
    _rows("x", x, dtype)
    if x.dtype not in _INTEGERS and not (dtype.is_floating_point and x.is_floating_point()):
        raise TypeError(f"x is {x.dtype}; it must hold integers or bools, so quantize it first")


def stream(data: Any, dtype: Any, length: Any, bit_order: Any) -> Rows:
    _rows("data", data, dtype)
    if data.dtype != torch.uint8:
        raise TypeError(
            f"data is {data.dtype}; it must be torch.uint8, such as data.view(torch.uint8)"
        )
    if bit_order not in ("little", "big"):
        raise ValueError(f"bit_order is {bit_order!r}; it can be 'little' or 'big'")
    packing, size = Packing(dtype.stored, bit_order), data.shape[-1]
    if length is None:
        length = 8 * size // dtype.bits
    elif not is_size(length):
        raise TypeError(f"length must be an int or None, got {length!r}")
    elif length < 0:
        raise ValueError(f"length is {length}; it must be at least 0")
    if (needed := packing.row_size(length := as_int(length))) != size:
        raise ValueError(
            f"length is {length}, which as {dtype.name} needs {needed} bytes a row, and data has "
            f"{size}: it is {'cut short' if size < needed else 'too long'}"
        )
    return Rows(data.resolve_neg(), length, packing)


def refuse_range(x: torch.Tensor, dtype: PackedDtype) -> NoReturn:
    values = x.cpu().numpy()
    wrong = (values < dtype.min) | (values > dtype.max) | ((values == 0) & (dtype.step == 2))
    index = [int(i) for i in np.unravel_index(wrong.argmax(), wrong.shape)]
    held = (
        "only -1 and +1 (for 0 and 1, use uint1)"
        if dtype.step == 2
        else f"{dtype.min} to {dtype.max}"
    )
    raise ValueError(f"x{index} is {values[tuple(index)]}, out of range: {dtype.name} holds {held}")


def first_axis_index(rows: Any) -> None:
    """Refuses an index that could reach a second axis."""
    if isinstance(rows, slice | int | torch.SymInt):
        return
    if not (rows is None or rows is Ellipsis or isinstance(rows, tuple)):
        index = torch.as_tensor(rows)
        is_nested = isinstance(rows, list) or index.dtype in (torch.bool, torch.uint8)
        if index.ndim < 2 or not is_nested:
            return
    raise IndexError(
        "a PackedTensor is indexed along its first axis alone: by an int, a slice, a list, a "
        "tensor of indices or a 1-D mask. For other axes, unpack it"
    )
