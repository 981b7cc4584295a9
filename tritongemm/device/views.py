"""Batches of matrices as a kernel addresses them: by pointers and strides, or through TMA."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl


class View(NamedTuple):
    """A batch of strided matrices. An axis whose stride is a constexpr 0 is broadcast for free.

    A run above 1 promises that this many elements along its axis are one aligned vector, wholly in
    bounds or wholly out. Triton by itself would see only multiples of 16 elements.
    """

    base: tl.tensor
    batch_strides: tl.tuple
    row_stride: tl.tensor
    column_stride: tl.tensor
    row_run: tl.constexpr
    column_run: tl.constexpr
    # A `Packing` or 0. Packed columns count words, and planes are a batch axis.
    packing: tl.constexpr
    minifloat: tl.constexpr  # 0, or the exponent bits of the `Minifloat` whose codes it holds


class TmaView(NamedTuple):
    """A batch of matrices behind a TMA descriptor, whose first axis picks the matrix."""

    descriptor: tl.tensor_descriptor
    matrix_strides: tl.tuple
    transposed: tl.constexpr  # the descriptor's last axis runs along the rows


@triton.constexpr_function
def _advances(stride: tl.tensor | int) -> bool:
    return not isinstance(stride, int) or stride != 0


def encode_size(size: int) -> int:
    """Hides a size from Triton, which would recompile for 1 and for multiples of 16 in a tuple."""
    return 2 * size + 3


@triton.jit
def decode_size(coded: tl.tensor) -> tl.tensor:
    return (coded >> 1) - 1


@triton.jit
def round_down(value: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    return value // RUN * RUN


@triton.jit
def with_plane(batch: tl.tuple, plane: tl.tensor) -> tl.tuple:
    """Appends a bit plane to the batch coordinates. Operands without planes ignore it."""
    return batch + (tl.cast(plane, tl.int32),)


@triton.jit
def batch_offset(batch: tl.tuple, strides: tl.tuple) -> tl.tensor:
    offset = tl.cast(0, tl.int64)
    for axis in tl.static_range(len(strides)):
        offset += tl.cast(batch[axis], tl.int64) * strides[axis]
    return offset


@triton.jit
def addresses(
    view: View, batch: tl.tuple, rows: tl.tensor, columns: tl.tensor, row_count: tl.tensor,
    column_count: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """Pointers to the elements at `rows` and `columns`, and which of them exist."""
    offset = batch_offset(batch, view.batch_strides)
    pointers = view.base + round_down(offset, view.row_run * view.column_run)
    mask = True
    if _advances(view.row_stride):
        pointers += rows.to(tl.int64) * round_down(view.row_stride, view.column_run)
        mask = round_down(rows, view.row_run) < row_count
    if _advances(view.column_stride):
        pointers += columns.to(tl.int64) * round_down(view.column_stride, view.row_run)
        mask = (round_down(columns, view.column_run) < column_count) & mask
    return pointers, mask


@triton.jit
def offset_of(view: View, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """How many elements this corner lies from that of its matrix."""
    down = tl.cast(row, tl.int64) * round_down(view.row_stride, view.column_run)
    return down + tl.cast(column, tl.int64) * round_down(view.column_stride, view.row_run)


@triton.jit
def addresses_from(
    view: View, batch: tl.tuple, row: tl.tensor, column: tl.tensor, like: tl.tensor,
    row_count: tl.tensor, column_count: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """`addresses` of the block with this corner, in fewer registers.

    Counted from the corner, a thread's elements lie at constant offsets from one address.
    """
    rows, columns = positions(0, 0, like)
    offset = round_down(batch_offset(batch, view.batch_strides), view.row_run * view.column_run)
    pointers = view.base + (offset + offset_of(view, row, column))
    mask = True
    if _advances(view.row_stride):
        pointers += offset_of(view, rows, 0)
        mask = rows < round_down(row_count - row + (view.row_run - 1), view.row_run)
    if _advances(view.column_stride):
        pointers += offset_of(view, 0, columns)
        mask &= columns < round_down(column_count - column + (view.column_run - 1), view.column_run)
    return pointers, mask


@triton.jit
def coordinates(view: TmaView, batch: tl.tuple, row: tl.tensor, column: tl.tensor) -> tl.tuple:
    """The TMA coordinates of this element."""
    matrix = batch_offset(batch, view.matrix_strides).to(tl.int32)
    if view.transposed:
        return matrix, column, row
    else:
        return matrix, row, column


@triton.constexpr_function
def has_layout(block_type: tl.block_type) -> bool:
    return hasattr(block_type, "layout")


@triton.jit
def positions(row: tl.tensor, column: tl.tensor, like: tl.tensor) -> tl.tuple:
    """The rows and columns of a block with this corner. In Gluon they take the block's layout."""
    if has_layout(like.type):
        rows = row + gl.arange(0, like.shape[0], gl.SliceLayout(1, like.type.layout))
        columns = column + gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))
    else:
        rows, columns = row + tl.arange(0, like.shape[0]), column + tl.arange(0, like.shape[1])
    return rows[:, None], columns[None, :]


@gluon.jit
def as_matrix(
    block: gl.shared_memory_descriptor, TRANSPOSE: gl.constexpr
) -> gl.shared_memory_descriptor:
    """A block in shared memory, without the batch axis of length 1 that TMA gives it."""
    matrix = block.reshape([block.shape[1], block.shape[2]])
    if TRANSPOSE:
        matrix = matrix.permute((1, 0))
    return matrix


class DescriptorOrView(NamedTuple):
    """Annotates a TMA descriptor or a `View`, since a kernel's annotations cannot be unions."""


class MatrixStrides(NamedTuple):
    """`TmaView.matrix_strides` for each tensor of a kernel; None where TMA does not move it."""

    a: tl.tuple | None
    b: tl.tuple | None
    out: tl.tuple | None = None
    scale: tl.tuple | None = None
    zero: tl.tuple | None = None
