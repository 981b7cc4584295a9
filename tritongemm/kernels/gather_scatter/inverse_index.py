"""Scattering with no atomics: each destination sums the elements of a product that hit it."""

from typing import NamedTuple

import triton
import triton.language as tl

from tritongemm.device.views import View, addresses


class InverseIndex(NamedTuple):
    """The product's lines along one axis, sorted by destination."""

    order: tl.tensor
    ends: tl.tensor  # of each destination's part of the order


@triton.jit
def _spans(hits: InverseIndex | None, lines: tl.tensor, count: tl.tensor) -> tl.tuple:
    """Where these destinations' hits start and end, and the most that any has."""
    if hits is None:
        return lines, count, 1
    else:
        start = tl.load(hits.ends + lines - 1, (lines > 0) & (lines < count), other=0)
        end = tl.load(hits.ends + lines, lines < count, other=0)
        return start, end, tl.max(end - start)


@triton.jit
def _hit(hits: InverseIndex | None, start: tl.tensor, end: tl.tensor, turn: tl.tensor) -> tl.tuple:
    """Lines of the product, and the bound below which they are real."""
    if hits is None:
        return start, end
    else:
        NONE: tl.constexpr = 2**31 - 1
        return tl.load(hits.order + start + turn, start + turn < end, other=NONE), NONE


@triton.jit
def sum_hits(
    total: tl.tensor, product: View, row_hits: InverseIndex | None, column_hits: InverseIndex | None,
    rows: tl.tensor, columns: tl.tensor, m: tl.tensor, n: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Adds to `total`, for these destinations of `m` by `n`. No hits is the identity."""
    row_start, row_end, row_turns = _spans(row_hits, rows, m)
    column_start, column_end, column_turns = _spans(column_hits, columns, n)
    for row_turn in range(row_turns):
        i, height = _hit(row_hits, row_start, row_end, row_turn)
        for column_turn in range(column_turns):
            j, width = _hit(column_hits, column_start, column_end, column_turn)
            pointers, mask = addresses(product, (), i, j, height, width)
            total += tl.load(pointers, mask, other=0).to(total.dtype)
    return total
