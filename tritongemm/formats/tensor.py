"""`PackedTensor` and `pack`."""

from types import ModuleType
from typing import Any, Literal, NamedTuple, Self

import torch

from tritongemm.formats import checks, on_device, on_host
from tritongemm.formats.rows import Rows
from tritongemm.packing import PACKED_DTYPES, PackedDtype, Packing
from tritongemm.problem import VECTOR_BYTES

FORMAT_VERSION = 1


class Content(NamedTuple):
    """What a product reads."""

    words: torch.Tensor
    sums: torch.Tensor  # of each row's values, contiguous


def _worker(data: torch.Tensor) -> ModuleType:
    return on_device if data.is_cuda else on_host


def _has_values(rows: Rows) -> bool:
    return rows.data.numel() > 0 and not rows.data.is_meta


def _capturing(data: torch.Tensor) -> bool:
    return data.is_cuda and torch.cuda.is_current_stream_capturing()


def _converted(source: Rows, packing: Packing | None, fault: torch.Tensor | None = None) -> Rows:
    target = source.new(packing)
    if _has_values(target):
        _worker(source.data).convert(source, target, fault)
    return target


def _summed(packed: Rows, sums: torch.Tensor, worker: ModuleType | None = None) -> Content:
    if _has_values(packed):
        (worker or _worker(sums)).add_up(packed, sums)
    else:
        sums.zero_()
    return Content(packed.data, sums)


def _new_sums(data: torch.Tensor) -> torch.Tensor:
    return torch.empty(data.shape[:-1], dtype=torch.int32, device=data.device)


def _can_share(stream: Rows) -> bool:
    """Little-order bits are a plane as they stand, if their rows are whole aligned vectors."""
    data, packing = stream.data, stream.packing
    assert packing
    if (packing.dtype.bits, packing.order) != (1, "little") or not _has_values(stream):
        return False
    *strides, unit = data.stride()
    starts = (data.data_ptr(), data.storage_offset(), *strides)
    whole = stream.length % (8 * VECTOR_BYTES) == 0
    return whole and unit == 1 and all(strides) and not any(s % VECTOR_BYTES for s in starts)


def _read(stream: Rows) -> Content:
    assert stream.packing
    packing = Packing.of(stream.packing.dtype)
    if _can_share(stream):
        packed = Rows(stream.data.view(torch.int32), stream.length, packing)
    else:
        packed = _converted(stream, packing)
    return _summed(packed, _new_sums(stream.data))


class PackedTensor:
    """Integers of 1 to 7 bits, packed along one axis. `pack` and `from_bytes` make one.

    It never changes. `torch.save` stores it as `to_bytes()`, whatever its layout in memory.
    """

    __module__ = "tritongemm"  # saved files hold this name

    def __init__(self, *_: Any, **__: Any) -> None:
        raise TypeError("make a PackedTensor with tritongemm.pack or PackedTensor.from_bytes")

    def _fill(
        self, held: Content | Rows, dtype: PackedDtype, length: int, transposed: bool = False
    ) -> Self:
        data = held[0]
        self._held, self._dtype, self._length = held, dtype, length
        self._transposed = transposed and data.ndim > 1
        *outer, _ = data.shape
        self._shape = torch.Size(
            [*outer[:-1], length, outer[-1]] if self._transposed else [*outer, length]
        )
        return self

    @classmethod
    def _of(cls, *fields: Any) -> Self:
        return object.__new__(cls)._fill(*fields)

    def _content(self) -> Content:
        if isinstance(held := self._held, Content):
            return held
        # Loaded bytes are read on first use: torch's older file format fills them in last.
        content = _read(held)
        if not _capturing(held.data):
            self._held = content
        return content

    def _rows(self) -> Rows:
        return Rows(self._content().words, self._length, Packing.of(self._dtype))

    @classmethod
    @torch.compiler.disable
    def from_bytes(
        cls,
        data: torch.Tensor,
        dtype: PackedDtype,
        *,
        length: int | None = None,
        bit_order: Literal["little", "big"] = "little",
    ) -> Self:
        """The inverse of `to_bytes`. Spare bits are ignored.

        Aligned little-order 1-bit rows with no spare bits are shared rather than copied, so `data`
        must not change afterwards.

        Args:
            data: uint8, with one row of values along its last axis.
            length: values in a row; by default all whole ones.
            bit_order: `"big"` starts from each byte's highest bit, as `numpy.packbits` does, and
                from each value's.
        """
        stream = checks.stream(data, dtype, length, bit_order)
        return cls._of(_read(stream), dtype, stream.length)

    @torch.compiler.disable
    def to_bytes(self) -> torch.Tensor:
        """uint8. Each row is one stream of bits, first value lowest. `.T` makes no difference."""
        return _converted(self._rows(), Packing(self._dtype, "little")).data

    @torch.compiler.disable
    def unpack(self) -> torch.Tensor:
        """The values, as int8."""
        values = _converted(self._rows(), None).data
        return values.mT if self._transposed else values

    def to(self, device: torch.device | str | int) -> Self:
        """The same values on another device."""
        if isinstance(device, torch.dtype | PackedDtype):
            raise TypeError(f"to takes a device, got {device}; for another type, unpack and pack")
        words, sums = self._content()
        if (moved := sums.to(torch.device(device))) is sums:
            return self
        content = Content(words.to(moved.device, memory_format=torch.contiguous_format), moved)
        return self._of(content, self._dtype, self._length, self._transposed)

    @property
    def shape(self) -> torch.Size:
        return self._shape

    @property
    def dtype(self) -> PackedDtype:
        return self._dtype

    @property
    def device(self) -> torch.device:
        return self._held[0].device

    @property
    def T(self) -> Self:
        """A view with the last two axes swapped. That is how a product's `b` is written."""
        return self._of(self._content(), self._dtype, self._length, not self._transposed)

    def __repr__(self) -> str:
        fields = f"shape={list(self.shape)}, dtype={self.dtype}, device='{self.device}'"
        return f"PackedTensor({fields}, packed along axis {-1 - self._transposed})"

    def __getstate__(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "bytes": self.to_bytes(),
            "dtype": self._dtype.name,
            "length": self._length,
            "transposed": self._transposed,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state.get("version")) != FORMAT_VERSION:
            raise ValueError(
                f"this PackedTensor was saved in format {version}, and this release reads format "
                f"{FORMAT_VERSION}; upgrade tritongemm"
            )
        dtype = PACKED_DTYPES.get(state["dtype"], state["dtype"])
        stream = checks.stream(state["bytes"], dtype, state["length"], "little")
        self._fill(stream, dtype, stream.length, state["transposed"])


torch.serialization.add_safe_globals([PackedTensor])


def content_of(packed: PackedTensor) -> Content:
    return packed._content()


def data_and_sums(operand: torch.Tensor | PackedTensor) -> tuple[torch.Tensor, torch.Tensor | None]:
    return operand._content() if isinstance(operand, PackedTensor) else (operand, None)


def is_transposed(packed: PackedTensor) -> bool:
    return packed._transposed


def from_words(words: torch.Tensor, dtype: PackedDtype, length: int) -> PackedTensor:
    """A product's result, whose bits past each row's end are not yet cleared."""
    content = _summed(Rows(words, length, Packing.of(dtype)), _new_sums(words), on_device)
    return PackedTensor._of(content, dtype, length)


def cast_and_pack(x: torch.Tensor, dtype: PackedDtype, check_range: bool = False) -> PackedTensor:
    count = x.shape[:-1].numel()
    # The flag for a value out of range lies behind the sums, so that it needs no allocation.
    sums = torch.empty(count + check_range, dtype=torch.int32, device=x.device)
    fault = sums[count:].zero_() if check_range else None
    packed = _converted(Rows(x, x.shape[-1]), Packing.of(dtype), fault)
    content = _summed(packed, sums[:count].view(x.shape[:-1]))
    if fault is not None and fault.item():
        checks.refuse_range(x, dtype)
    return PackedTensor._of(content, dtype, x.shape[-1])


@torch.compiler.disable
def pack(x: torch.Tensor, dtype: PackedDtype, *, check_range: bool = True) -> PackedTensor:
    """Pack integers or bools along their last axis. As `int1`, False is -1.

    Args:
        x: any strides, on a GPU or on the CPU.
        dtype: `uint1` to `uint7`, or `int1` (-1 and +1) to `int7`.
        check_range: raise `ValueError` for a value that `dtype` lacks. That waits for the GPU, and
            graph capture skips it. Unchecked values saturate, and as `int1`, 0 is +1.

    Example:
        >>> tg.matmul(tg.pack(x, tg.uint2), tg.pack(w, tg.int1).T)
    """
    checks.integers(x, dtype)
    needless = x.dtype == torch.bool or x.is_meta or _capturing(x)
    return cast_and_pack(x.resolve_neg(), dtype, bool(check_range) and not needless)
