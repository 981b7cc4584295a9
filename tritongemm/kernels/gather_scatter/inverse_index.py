"""Scatter without atomics: each destination gathers and sums the product's parts that hit it."""

from typing import NamedTuple

import triton
import triton.language as tl

from tritongemm.device.views import View, addresses


class InverseIndex(NamedTuple):
    """The product's rows, or columns, sorted by their destination."""

    order: tl.tensor
    ends: tl.tensor  # of each destination's part of the order


@triton.jit
def _ranges(inverse: InverseIndex | None, lines: tl.tensor, count: tl.tensor) -> tl.tuple:
    """Where these destinations' parts of the order start and end, and the longest part's length."""
    if inverse is None:
        return lines, count, 1
    else:
        start = tl.load(inverse.ends + lines - 1, (lines > 0) & (lines < count), other=0)
        end = tl.load(inverse.ends + lines, lines < count, other=0)
        return start, end, tl.max(end - start)


@triton.jit
def _source(
    inverse: InverseIndex | None, start: tl.tensor, end: tl.tensor, turn: tl.tensor
) -> tl.tuple:
    """The next row or column of the product for each destination, and the bound of real ones."""
    if inverse is None:
        return start, end
    else:
        NONE: tl.constexpr = 2**31 - 1
        return tl.load(inverse.order + start + turn, start + turn < end, other=NONE), NONE


@triton.jit
def sum_by_destination(
    total: tl.tensor, product: View, row_inverse: InverseIndex | None,
    column_inverse: InverseIndex | None, rows: tl.tensor, columns: tl.tensor, m: tl.tensor,
    n: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Adds to `total` all that hits these destinations. A missing inverse index is the identity."""
    row_start, row_end, row_turns = _ranges(row_inverse, rows, m)
    column_start, column_end, column_turns = _ranges(column_inverse, columns, n)
    for row_turn in range(row_turns):
        i, height = _source(row_inverse, row_start, row_end, row_turn)
        for column_turn in range(column_turns):
            j, width = _source(column_inverse, column_start, column_end, column_turn)
            pointers, mask = addresses(product, (), i, j, height, width)
            total += tl.load(pointers, mask, other=0).to(total.dtype)
    return total
