"""`Layout`: the strides, alignment, packing and quantization of a batch of matrices."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from tritongemm.core import symbolic
from tritongemm.core.minifloats import E2M1, MINIFLOATS, Minifloat
from tritongemm.core.packing import PackedDtype, Packing
from tritongemm.core.rounding import ceil_div

VECTOR_BYTES = 16  # the widest load, and TMA's unit of alignment
CACHE_LINE_BYTES = 128
WORD_BYTES = 4


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * (shape[axis] or 1)
    return tuple(strides)


class Quantization(NamedTuple):
    """The floats that an operand's values stand for: `(value - zero) * scale`.

    Both tensors are `[the operand's rows / block_rows, groups along K]`.
    """

    scale: "Layout | None"  # None with a single group, whose scale the epilogue applies
    zero: "Layout | None"
    group_size: int  # 0 for all of K
    block_rows: int = 1  # that share a scale

    @property
    def tensors(self) -> dict[str, "Layout"]:
        return {name: x for name, x in (("scale", self.scale), ("zero", self.zero)) if x}

    def map(self, change: Callable[["Layout"], "Layout"]) -> "Quantization":
        scale, zero = (x and change(x) for x in (self.scale, self.zero))
        return self._replace(scale=scale, zero=zero)


class Layout(NamedTuple):
    """Where a batch of matrices lies in memory. Strides count elements; 0 broadcasts.

    With a `packing`, `columns` still counts values. The dtype and strides are those of its words.
    """

    dtype: torch.dtype
    rows: int
    columns: int
    batch_strides: tuple[int, ...]
    row_stride: int
    column_stride: int
    base_aligned: bool = True
    zero_padded: bool = False  # each row is padded with zeros to a whole 16 bytes
    packing: Packing | None = None
    # Indices or offsets select along this axis at run time, so it cannot be loaded in vectors.
    indexed_rows: bool = False
    indexed_columns: bool = False
    quantization: Quantization | None = None

    @classmethod
    def of(cls, matrix: torch.Tensor) -> "Layout":
        (rows, columns), (row_stride, column_stride) = matrix.shape, matrix.stride()
        aligned = matrix.data_ptr() % VECTOR_BYTES == 0
        return cls(matrix.dtype, rows, columns, (), row_stride, column_stride, aligned)

    @classmethod
    def dense(cls, dtype: torch.dtype, batch: tuple[int, ...], rows: int, pitch: int) -> "Layout":
        strides = [rows * pitch * math.prod(batch[i + 1 :]) * (n > 1) for i, n in enumerate(batch)]
        return cls(dtype, rows, pitch, tuple(strides), pitch, 1)

    @classmethod
    def packed(cls, packing: Packing, batch: tuple[int, ...], rows: int, columns: int) -> "Layout":
        dense = cls.dense(torch.int32, batch, rows, packing.row_size(columns))
        return dense._replace(columns=columns, zero_padded=True, packing=packing)

    @property
    def values(self) -> "Layout":
        """The matrices alone, without their scales and zero points."""
        return self._replace(quantization=None) if self.quantization else self

    @property
    def stored(self) -> "Layout":
        """The layout of the words that hold packed rows. Bit planes become a last batch axis."""
        if not self.packing:
            return self
        size = self.packing.plane_size(self.columns)
        strides = self.batch_strides + (size,) * (self.packing.order == "planes")
        return self._replace(columns=size, batch_strides=strides, packing=None)

    def sums(self, batch: tuple[int, ...]) -> "Layout":
        """The layout of these rows' sums, as a column vector."""
        return Layout.dense(torch.int32, self.own_batch(batch), self.rows, 1)._replace(
            column_stride=0
        )

    @property
    def integer_type(self) -> PackedDtype:
        """The range of an integer operand's values."""
        return self.packing.dtype if self.packing else PackedDtype(8, self.dtype.is_signed)

    @property
    def minifloat(self) -> Minifloat | None:
        if self.packing and self.packing.dtype.is_floating_point:
            return E2M1
        return MINIFLOATS.get(self.dtype)

    @property
    def bits(self) -> int:
        return self.packing.dtype.bits if self.packing else 8 * self.dtype.itemsize

    @property
    def per_element(self) -> int:
        """How many values one element of the dtype holds."""
        return self.packing.per_word if self.packing else 1

    def own_batch(self, batch: tuple[int, ...]) -> tuple[int, ...]:
        """The batch with 1 for each axis that is broadcast."""
        return tuple(size if s else 1 for size, s in zip(batch, self.batch_strides, strict=True))

    def count_elements(self, batch: tuple[int, ...]) -> int:
        return math.prod(self.own_batch(batch)) * self.rows * self.columns

    def count_bytes(self, batch: tuple[int, ...]) -> int:
        return ceil_div(self.count_elements(batch) * self.bits, 8)

    @property
    def transposed(self) -> "Layout":
        return self._replace(
            rows=self.columns,
            columns=self.rows,
            row_stride=self.column_stride,
            column_stride=self.row_stride,
            indexed_rows=self.indexed_columns,
            indexed_columns=self.indexed_rows,
        )

    @property
    def vector(self) -> int:
        return VECTOR_BYTES // self.dtype.itemsize

    @property
    def rows_aligned(self) -> bool:
        """Each row is contiguous and starts on a vector."""
        starts = (self.row_stride, *self.batch_strides)
        return (
            self.base_aligned
            and not self.indexed_columns
            and (self.column_stride == 1 or self.columns == 1)
            and all(stride % self.vector == 0 for stride in starts)
        )

    @property
    def rows_vectorized(self) -> bool:
        """Each row is a whole number of aligned vectors."""
        is_aligned = self.column_stride == 1 and self.rows_aligned
        return is_aligned and (self.zero_padded or self.columns % self.vector == 0)

    @property
    def run(self) -> int:
        """The elements in the widest load, up to a vector, of which each row is a whole number."""
        if not self.base_aligned or self.indexed_columns or self.column_stride != 1:
            return 1
        if self.rows_vectorized:
            return self.vector
        return int(symbolic.gcd(self.vector, self.columns, self.row_stride, *self.batch_strides))

    @property
    def repeats(self) -> bool:
        """Whether a row or a column is broadcast."""
        return (self.rows > 1 and not self.row_stride) or (
            self.columns > 1 and not self.column_stride
        )
