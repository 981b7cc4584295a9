"""`PackedTensor`, `pack` and `cat`."""

from collections.abc import Iterable
from typing import Any, Literal, Self

import torch

from tritongemm.core.packing import PACKED_BY_NAME, PackedDtype, Packing
from tritongemm.formats import checks, conversions, float4, on_device, state
from tritongemm.formats.conversions import Content, Pair
from tritongemm.formats.member import Member, buffer
from tritongemm.formats.rows import Rows
from tritongemm.runtime.operators import PLAIN_TYPES
from tritongemm.runtime.torch_internals import buffers_of, set_buffers, when_filled

FORMAT_VERSION = 1  # of a pickled one. A module's state has its own, in state.py


class PackedTensor(Member):
    """Integers of 1 to 7 bits or `float4`, packed along one axis. `pack` and `from_bytes` make one.

    As an attribute of a module, it moves with that module, and its memory is in the `state_dict`.
    `torch.save` stores it as `to_bytes()`, whatever its layout in memory.

    Example:
        >>> tg.pack(torch.tensor([[1, -2, 3]]), tg.int4).T
        PackedTensor(shape=[3, 1], dtype=tritongemm.int4, device='cpu', packed along axis -2)
    """

    _KEYS = ("format", "qdata", "sums", "bytes")
    format, qdata, sums = map(buffer, ("format", "qdata", "sums"))

    def __init__(self, *_: Any, **__: Any) -> None:
        raise TypeError("make a PackedTensor with tritongemm.pack or PackedTensor.from_bytes")

    def _fill(
        self, content: Pair, dtype: PackedDtype, length: int, transposed: bool = False,
        form: torch.Tensor | None = None,
    ) -> Self:  # fmt: skip
        words, sums = content
        form = state.Format(dtype, length).as_tensor(words) if form is None else form
        set_buffers(self, {"format": form, "qdata": words, "sums": sums})
        self._dtype, self._length = dtype, length
        self._transposed = transposed and words.ndim > 1
        *outer, _ = words.shape
        self._shape = torch.Size(
            [*outer[:-1], length, outer[-1]] if self._transposed else [*outer, length]
        )
        return self

    @classmethod
    def _of(cls, *fields: Any) -> Self:
        return object.__new__(cls)._fill(*fields)

    def forward(self) -> Pair:
        """The words and the rows' sums. Offloading wraps this method, to fetch a module's own."""
        buffers = buffers_of(self)
        return buffers["qdata"], buffers["sums"]

    def _unpacked(self, as_bytes: bool) -> torch.Tensor:
        words, _ = self.forward()
        return conversions.unpack(words, self._dtype.stored.name, self._length, as_bytes)

    @classmethod
    def from_bytes(
        cls,
        data: torch.Tensor,
        dtype: PackedDtype,
        *,
        length: int | None = None,
        bit_order: Literal["little", "big"] = "little",
        copy: bool = True,
    ) -> Self:
        """The inverse of `to_bytes`. Spare bits are ignored.

        Args:
            data: uint8, with one row of values along its last axis.
            length: values in a row; by default all whole ones.
            bit_order: `"big"` starts from each byte's highest bit, as `numpy.packbits` does, and
                from each value's.
            copy: with False, aligned little-order 1-bit rows with no spare bits are shared, and
                you promise not to change them.

        Example:
            >>> data = torch.tensor([0xE1, 0x03], dtype=torch.uint8)
            >>> tg.PackedTensor.from_bytes(data, tg.int4, length=3).unpack().tolist()
            [1, -2, 3]
        """
        stream = checks.stream(data, dtype, length, bit_order)
        return cls._of(conversions.read(stream, bool(copy)), dtype, stream.length)

    def to_bytes(self) -> torch.Tensor:
        """uint8. Each row is one stream of bits, first value lowest. `.T` makes no difference.

        Example:
            >>> bytes(tg.pack(torch.tensor([1, -2, 3]), tg.int4).to_bytes()).hex()
            'e103'
        """
        return self._unpacked(as_bytes=True)

    def unpack(self) -> torch.Tensor:
        """The values, as int8; for `float4`, as float32.

        Example:
            >>> tg.pack(torch.tensor([True, False]), tg.int1).unpack()
            tensor([ 1, -1], dtype=torch.int8)
        """
        values = self._unpacked(as_bytes=False)
        if self._dtype.is_floating_point:
            values = float4.values_of(values)
        return values.mT if self._transposed else values

    def __getitem__(self, rows: Any) -> Self:
        """Indexes the first axis as a tensor's is: by an int, a slice, indices or a mask.

        An int or a slice without a step gives a view. Anything else copies.

        Example:
            >>> tg.pack(torch.tensor([[1, 2], [3, 4], [5, 6]]), tg.uint3)[[2, 0]].unpack().tolist()
            [[5, 6], [1, 2]]
        """
        self._check_first_axis("it")
        checks.first_axis_index(rows)
        words, sums = (part[rows] for part in self.forward())
        if not sums.is_contiguous():  # kernels take no strides for these
            words, sums = (x.clone(memory_format=torch.contiguous_format) for x in (words, sums))
        return self._of((words, sums), self._dtype, self._length, self._transposed)

    def _check_first_axis(self, name: str) -> None:
        if self.ndim < 2 + self._transposed:
            raise ValueError(
                f"{name} has shape {list(self.shape)} and is packed along its first axis, which "
                "cannot be indexed or joined; use the rows before .T, or unpack"
            )

    def __len__(self) -> int:
        return self._shape[0]

    def __bool__(self) -> bool:
        return True  # as any module is, also with no rows

    def to(  # type: ignore[override]
        self, device: torch.device | str | int, non_blocking: bool = False
    ) -> Self:
        """The same values on another device. `non_blocking` is as for a tensor.

        Example:
            >>> tg.pack(torch.tensor([5, 6]), tg.uint3).to("cuda").unpack().tolist()
            [5, 6]
        """
        if isinstance(device, torch.dtype | PackedDtype):
            raise TypeError(f"to takes a device, got {device}; for another type, unpack and pack")
        words, sums = self.forward()
        if (moved := sums.to(torch.device(device), non_blocking=non_blocking)) is sums:
            return self
        dense = torch.contiguous_format
        words = words.to(moved.device, non_blocking=non_blocking, memory_format=dense)
        return self._of((words, moved), self._dtype, self._length, self._transposed)

    # A module's own would move this one in place.
    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self, device: torch.device | int | None = None) -> Self:
        return self.to("cuda" if device is None else device)

    def _prepare_load(self, own: dict[str, torch.Tensor], assign: bool) -> dict[str, torch.Tensor]:
        held = buffers_of(self)
        if "bytes" in own:  # format 1, which does not record the type
            rows, device = held["sums"].shape, None if assign else self.device
            own = read_stored("bytes", own["bytes"], self._dtype, (*rows, self._length), device)
        if "format" in own:
            state.Format.of(held["format"]).check(state.Format.of(own["format"]))
        state.check_fit(own, held)
        return {name: state.aligned(tensor) for name, tensor in own.items()}

    @property
    def shape(self) -> torch.Size:
        return self._shape

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def nbytes(self) -> int:
        """Its memory: the rows, padded to whole vectors, and 4 bytes for the sum of each."""
        words, sums = self.forward()
        return words.nbytes + sums.nbytes

    @property
    def dtype(self) -> PackedDtype:
        return self._dtype

    @property
    def device(self) -> torch.device:
        return buffers_of(self)["qdata"].device

    @property
    def T(self) -> Self:
        """A view with the last two axes swapped. That is how a product's `b` is written."""
        return self._view(not self._transposed)

    def _view(self, transposed: bool) -> Self:
        fields = self._dtype, self._length, transposed, buffers_of(self)["format"]
        return self._of(self.forward(), *fields)

    def __repr__(self) -> str:
        fields = f"shape={list(self.shape)}, dtype={self.dtype}, device='{self.device}'"
        return f"PackedTensor({fields}, packed along axis {-1 - self._transposed})"

    def __reduce__(self) -> tuple[Any, ...]:
        # It starts as an empty one from `pack`. If the file named the class, torch's older format
        # would store it as a module's class, which `weights_only` refuses.
        empty = torch.empty(0, dtype=torch.int8, device="cpu")
        return pack, (empty, self._dtype), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "bytes": self.to_bytes(),
            "dtype": self._dtype.name,
            "length": self._length,
            "transposed": self._transposed,
        }

    def __setstate__(self, saved: dict[str, Any]) -> None:
        if (version := saved.get("version")) != FORMAT_VERSION:
            raise ValueError(
                f"this PackedTensor was saved in format {version}, and this release reads format "
                f"{FORMAT_VERSION}; upgrade tritongemm"
            )
        dtype = PACKED_BY_NAME.get(saved["dtype"], saved["dtype"])
        data, length, packing = checks.stream(saved["bytes"], dtype, saved["length"], "little")
        content = conversions.read(Rows(data, length, packing))
        self._fill(content, dtype, length, saved["transposed"])

        def read_again(filled: torch.Tensor) -> None:
            words, sums = conversions.read(Rows(filled, length, packing))
            content.words.copy_(words)
            content.sums.copy_(sums)

        when_filled(data, read_again)


def blank_packed_tensor() -> PackedTensor:
    """Older files start each `PackedTensor` with this."""
    return object.__new__(PackedTensor)


PLAIN_TYPES.add(PackedTensor)


def content_of(packed: PackedTensor) -> Content:
    return Content(*packed.forward())


def data_and_sums(operand: torch.Tensor | PackedTensor) -> tuple[torch.Tensor, torch.Tensor | None]:
    return operand.forward() if isinstance(operand, PackedTensor) else (operand, None)


def plain(operand: torch.Tensor | PackedTensor) -> torch.Tensor:
    return operand.unpack() if isinstance(operand, PackedTensor) else operand


def is_transposed(packed: PackedTensor) -> bool:
    return packed._transposed


def from_content(
    words: torch.Tensor,
    sums: torch.Tensor,
    dtype: PackedDtype,
    length: int,
    transposed: bool = False,
    form: torch.Tensor | None = None,  # saves allocating a `format`, where no module will hold it
) -> PackedTensor:
    return PackedTensor._of((words, sums), dtype, length, transposed, form)


def snapshot(packed: PackedTensor) -> PackedTensor:
    """A view that stays with this memory when a module moves or replaces its buffers."""
    return packed._view(packed._transposed)


def read_stored(
    name: str, data: torch.Tensor, dtype: PackedDtype, shape: tuple[int, ...],
    device: torch.device | None,
) -> dict[str, torch.Tensor]:  # fmt: skip
    """The buffers for the bytes that a state of format 1 has under `name`."""
    *rows, length = shape
    needed = [*rows, Packing(dtype, "little").row_size(length)]
    if data.dtype != torch.uint8 or list(data.shape) != needed:
        raise ValueError(
            f"{name} is {data.dtype} of shape {list(data.shape)}; for {dtype.name} of shape "
            f"{list(shape)} it must be torch.uint8 of shape {needed}"
        )
    return dict(buffers_of(PackedTensor.from_bytes(data.to(device), dtype, length=length)))


def from_words(words: torch.Tensor, dtype: PackedDtype, length: int) -> PackedTensor:
    """A product's result, whose bits past each row's end are not yet cleared."""
    content = conversions.summed(Rows(words, length, Packing.of(dtype)), worker=on_device)
    return PackedTensor._of(content, dtype, length)


def cast_and_pack(x: torch.Tensor, dtype: PackedDtype, check_range: bool = False) -> PackedTensor:
    words, sums = conversions.pack(x, dtype.stored.name, check_range)
    return from_content(words, sums, dtype, x.shape[-1])


def pack(x: torch.Tensor, dtype: PackedDtype, *, check_range: bool = True) -> PackedTensor:
    """Pack integers or bools along their last axis, or floats as `float4`. As `int1`, False is -1.

    Args:
        x: any strides, on a GPU or on the CPU.
        dtype: `uint1` to `uint7`, `int1` (-1 and +1) to `int7`, or `float4`.
        check_range: raise `ValueError` for a value that `dtype` lacks. That waits for the GPU, and
            graph capture skips it. Unchecked values become the nearest, and as `int1`, 0 is +1.

    Example:
        >>> x = tg.pack(torch.tensor([[3, 0, 2]], device="cuda"), tg.uint2)
        >>> w = tg.pack(torch.tensor([[1, 1, -1], [-1, 1, -1]], device="cuda"), tg.int1)
        >>> tg.matmul(x, w.T).tolist()
        [[1, -5]]
    """
    checks.values(x, dtype)
    if dtype.is_floating_point:
        return cast_and_pack(float4.codes_of(x, bool(check_range)), dtype)
    return cast_and_pack(x.resolve_neg(), dtype, bool(check_range))


def cat(packed_tensors: Iterable[PackedTensor]) -> PackedTensor:
    """Joins them along the first axis, into new memory. Nothing is unpacked.

    Example:
        >>> rows = tg.pack(torch.tensor([[1, 0], [0, 1]]), tg.uint1)
        >>> tg.cat([rows, rows[:1]]).unpack().tolist()
        [[1, 0], [0, 1], [1, 0]]
    """
    is_listed = isinstance(packed_tensors, Iterable)  # a `PackedTensor` itself is not
    parts: list[Any] = list(packed_tensors) if is_listed else [None]
    if not all(isinstance(part, PackedTensor) for part in parts):
        raise TypeError("cat takes a list of PackedTensors; for plain tensors, use torch.cat")
    if not parts:
        raise ValueError("cat needs at least one PackedTensor")
    first = parts[0]
    for i, part in enumerate(parts):
        part._check_first_axis(f"tensor {i}")
        is_alike = part.shape[1:] == first.shape[1:] and part._transposed == first._transposed
        if part.dtype != first.dtype or part.device != first.device or not is_alike:
            raise (ValueError if part.dtype == first.dtype else TypeError)(
                f"tensor {i} is {part} and tensor 0 is {first}; only their first sizes may differ"
            )
    words, sums = map(torch.cat, zip(*map(content_of, parts), strict=True))
    return from_content(words.contiguous(), sums, first.dtype, first._length, first._transposed)
