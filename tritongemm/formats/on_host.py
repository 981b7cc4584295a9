"""`on_device.py` in numpy, for CPU tensors, on which weights are usually prepared."""

from collections.abc import Iterator

import numpy as np
import torch

from tritongemm.core.packing import PackedDtype, Packing
from tritongemm.formats.rows import Rows

_PIECE_VALUES = 2**18  # rows are taken about this many values at a time, to keep scratch small


def _pieces(shape: tuple[int, ...]) -> Iterator[tuple[int | slice, ...]]:
    """Indices that cover an array of this shape in blocks of whole rows."""
    if len(shape) == 1:
        yield (slice(None),)
    elif (inner := int(np.prod(shape[1:]))) > _PIECE_VALUES and len(shape) > 2:
        yield from ((i, *rest) for i in range(shape[0]) for rest in _pieces(shape[1:]))
    else:
        step = max(1, _PIECE_VALUES // inner)
        yield from ((slice(i, i + step),) for i in range(0, shape[0], step))


def _cast(values: np.ndarray, dtype: PackedDtype) -> np.ndarray:
    if dtype.step == 2:
        return np.where(values if values.dtype == bool else values >= 0, 1, -1).astype(np.int8)
    if values.dtype.kind == "f":
        values = np.rint(np.nan_to_num(values))
    low = dtype.min if values.dtype.kind in "if" else 0
    return values.clip(low, dtype.max).astype(np.int8)


def _padded(values: np.ndarray, length: int) -> np.ndarray:
    return np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, length - values.shape[-1])])


def _bits_first(packing: Packing) -> np.ndarray:
    """The place of each of a value's bits, in the order of a stream."""
    return np.arange(packing.dtype.bits, dtype=np.uint8)[:: -1 if packing.order == "big" else 1]


def _decode(stored: np.ndarray, packing: Packing, length: int) -> np.ndarray:
    dtype, lead = packing.dtype, stored.shape[:-1]
    if packing.order == "nibbles":
        groups = stored.view(np.uint8).reshape(*lead, -1, 1, 16)
        codes = np.concatenate([groups & 15, groups >> 4], -2).reshape(*lead, -1)[..., :length]
    elif packing.order == "planes":
        planes = stored.view(np.uint8).reshape(*lead, dtype.bits, -1)
        bits = np.unpackbits(planes, -1, length, "little")
        codes = np.bitwise_or.reduce(bits << _bits_first(packing)[:, None], -2)
    else:
        bits = np.unpackbits(stored, -1, length * dtype.bits, packing.order)
        codes = np.bitwise_or.reduce(bits.reshape(*lead, length, -1) << _bits_first(packing), -1)
    codes = codes.view(np.int8) ^ (0 if packing.order == "planes" else dtype.sign_bit)
    return dtype.min + dtype.step * codes


def _encode(values: np.ndarray, packing: Packing) -> np.ndarray:
    dtype, (*lead, length) = packing.dtype, values.shape
    codes = ((values - dtype.min) // dtype.step).view(np.uint8)
    if packing.order != "planes":
        codes ^= dtype.sign_bit
    if packing.is_stream:
        bits = codes[..., None] >> _bits_first(packing) & 1
        return np.packbits(bits.reshape(*lead, -1), -1, "little")
    codes = _padded(codes, packing.plane_size(length) * packing.per_word)
    if packing.order == "nibbles":
        groups = codes.reshape(*lead, -1, 2, 16)
        stored = groups[..., 0, :] | groups[..., 1, :] << 4
    else:
        stored = np.packbits(codes[..., None, :] >> _bits_first(packing)[:, None] & 1, -1, "little")
    return np.ascontiguousarray(stored).reshape(*lead, -1).view(np.int32)


def _values(source: Rows) -> Iterator[tuple[tuple[int | slice, ...], np.ndarray]]:
    data = source.data.numpy()
    for piece in _pieces((*data.shape[:-1], source.length)):
        packing = source.packing
        yield piece, _decode(data[piece], packing, source.length) if packing else data[piece]


def convert(source: Rows, target: Rows, fault: torch.Tensor | None = None) -> None:
    data = target.data.numpy()
    for piece, values in _values(source):
        if target.packing and not source.packing:
            given, values = values, _cast(values, target.packing.dtype)
            if fault is not None and (given != values).any():
                fault.fill_(1)
        data[piece] = _encode(values, target.packing) if target.packing else values


def add_up(packed: Rows, sums: torch.Tensor) -> None:
    for piece, values in _values(packed):
        sums.numpy()[..., None][piece] = values.sum(-1, np.int32, keepdims=True)
