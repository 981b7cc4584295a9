"""A symmetric product's subtile is stored in the lower triangle, and mirrored into the upper.

Each of those halves has an epilogue of its own, since c need not be symmetric. Masks along the
diagonal give every result one writer, so c may be the result itself.
"""

import triton
import triton.language as tl

from tritongemm.device.scheduler import Tile, resized
from tritongemm.device.views import positions, round_down


@triton.constexpr_function
def is_filled(fill: str, upper: int) -> bool:
    return fill != ("lower" if upper else "upper")


@triton.jit
def reaches_triangle(tile: Tile, HEIGHT: tl.constexpr) -> tl.tensor:
    return tile.row + HEIGHT > tile.column


@triton.jit
def meets_diagonal(tile: Tile, WIDTH: tl.constexpr) -> tl.tensor:
    """For a subtile that reaches the lower triangle."""
    return tile.column + WIDTH > tile.row


@triton.jit
def half_of(values: tl.tensor, tile: Tile, SKEW: tl.constexpr, UPPER: tl.constexpr) -> tl.tuple:
    """The values and the subtile, as they lie in the lower triangle or in the upper."""
    if SKEW:
        rows, columns = positions(tile.row, tile.column, values)
        values = tl.where(rows == columns, 0, -values if UPPER else values)
    if UPPER:
        return values.permute(1, 0), resized(tile, tile.column, tile.row, tile.n, tile.m)
    else:
        return values, tile


@triton.jit
def in_half(
    tile: Tile, like: tl.tensor, RUN: tl.constexpr, FILL: tl.constexpr, UPPER: tl.constexpr
) -> tl.tensor:
    """Which runs of columns lie wholly in this half. With both, the lower has the diagonal."""
    rows, columns = positions(tile.row - tile.column, 0, like)
    first = round_down(columns, RUN)
    if not UPPER:
        return rows >= first + (RUN - 1)
    elif FILL == "upper":
        return rows <= first
    else:
        return rows < first
