"""Conversions to and from a packed tensor's words. They are operators, so types go by name."""

from types import ModuleType
from typing import NamedTuple, cast

import torch

from tritongemm.core.layout import VECTOR_BYTES
from tritongemm.core.packing import PACKED_DTYPES, Order, PackedDtype, Packing
from tritongemm.formats import checks, on_device, on_host
from tritongemm.formats.rows import Rows
from tritongemm.runtime.operators import is_plain, traceable

Pair = tuple[torch.Tensor, torch.Tensor]


class Content(NamedTuple):
    """The two tensors of a packed operand that a GEMM reads."""

    words: torch.Tensor
    sums: torch.Tensor  # of each row's values, contiguous

    @classmethod
    def empty(cls, like: torch.Tensor, shape: tuple[int, ...], dtype: PackedDtype) -> "Content":
        *rows, length = shape
        words = like.new_empty((*rows, Packing.of(dtype).row_size(length)), dtype=torch.int32)
        return cls(words, words.new_empty(rows))


def _worker(data: torch.Tensor) -> ModuleType:
    return on_device if data.is_cuda else on_host


def _has_values(rows: Rows) -> bool:
    return rows.data.numel() > 0 and not rows.data.is_meta


def is_capturing(data: torch.Tensor) -> bool:
    return data.is_cuda and torch.cuda.is_current_stream_capturing()


def _converted(source: Rows, packing: Packing | None, fault: torch.Tensor | None = None) -> Rows:
    target = source.new(packing)
    if _has_values(target):
        _worker(source.data).convert(source, target, fault)
    return target


def summed(
    packed: Rows, sums: torch.Tensor | None = None, worker: ModuleType | None = None
) -> Content:
    if sums is None:
        sums = packed.data.new_empty(packed.data.shape[:-1])
    if _has_values(packed):
        (worker or _worker(sums)).add_up(packed, sums)
    else:
        sums.zero_()
    return Content(packed.data, sums)


def _pack(x: torch.Tensor, name: str, check_range: bool) -> Pair:
    dtype, sums = PACKED_DTYPES[name], x.new_empty(x.shape[:-1], dtype=torch.int32)
    check_range = check_range and not (x.dtype == torch.bool or x.is_meta or is_capturing(x))
    # The first sum serves as the flag for a value out of range, so that it needs no allocation.
    fault = sums.view(-1)[:1].zero_() if check_range and x.numel() else None
    packed = _converted(Rows(x, x.shape[-1]), Packing.of(dtype), fault)
    if fault is not None and fault.item():
        checks.refuse_range(x, dtype)
    words, sums = summed(packed, sums)
    return words, sums


def _from_bytes(data: torch.Tensor, name: str, length: int, order: str) -> Pair:
    dtype = PACKED_DTYPES[name]
    stream = Rows(data, length, Packing(dtype, cast(Order, order)))
    words, sums = summed(_converted(stream, Packing.of(dtype)))
    return words, sums


def _unpacked_as(name: str, as_bytes: bool) -> Packing | None:
    return Packing(PACKED_DTYPES[name], "little") if as_bytes else None


def _unpack(words: torch.Tensor, name: str, length: int, as_bytes: bool) -> torch.Tensor:
    rows = Rows(words, length, Packing.of(PACKED_DTYPES[name]))
    return _converted(rows, _unpacked_as(name, as_bytes)).data


def _fake_pack(x: torch.Tensor, name: str, check_range: bool) -> Pair:
    return Content.empty(x, x.shape, PACKED_DTYPES[name])[:]


def _fake_from_bytes(data: torch.Tensor, name: str, length: int, order: str) -> Pair:
    return Content.empty(data, (*data.shape[:-1], length), PACKED_DTYPES[name])[:]


def _fake_unpack(words: torch.Tensor, name: str, length: int, as_bytes: bool) -> torch.Tensor:
    return Rows(words, length).new(_unpacked_as(name, as_bytes)).data


pack = traceable("pack", _pack, _fake_pack)
unpack = traceable("unpack", _unpack, _fake_unpack)
_copy_bytes = traceable("from_bytes", _from_bytes, _fake_from_bytes)


def _can_share(stream: Rows, packing: Packing) -> bool:
    """Little-order bits are a plane as they stand, if their rows are whole aligned vectors."""
    data = stream.data
    if (packing.dtype.bits, packing.order) != (1, "little") or not _has_values(stream):
        return False
    *strides, unit = data.stride()
    starts = (data.data_ptr(), data.storage_offset(), *strides)
    whole = stream.length % (8 * VECTOR_BYTES) == 0
    return whole and unit == 1 and all(strides) and not any(s % VECTOR_BYTES for s in starts)


def read(stream: Rows, copy: bool = True) -> Content:
    data, length, packing = stream
    assert packing is not None
    if is_plain((data,)) and _can_share(stream, packing):
        words = data.view(torch.int32)
        words = words.clone(memory_format=torch.contiguous_format) if copy else words
        return summed(Rows(words, length, Packing.of(packing.dtype)))
    return Content(*_copy_bytes(data, packing.dtype.name, length, packing.order))
