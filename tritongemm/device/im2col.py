"""Implicit im2col: which input pixel each row of the GEMM reads at each filter tap.

Rows follow the output's pixels, unless a 2x2 pool is fused. Then row 16g + 8x + 2j + y is corner
(y, x) of pool 4g + j. An MMA gives each lane rows that are 8 apart, so half of the pooling needs no
shuffle.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tritongemm.device.views import decode_size, round_down


class Im2col(NamedTuple):
    """A convolution's geometry. Its run-time sizes are from `encode_size`."""

    images: tl.tensor
    height: tl.tensor
    width: tl.tensor
    down: tl.tensor  # positions of the filter
    across: tl.tensor
    filter_height: tl.constexpr
    filter_width: tl.constexpr
    stride_down: tl.constexpr
    stride_across: tl.constexpr
    padding_above: tl.constexpr
    padding_left: tl.constexpr
    pooled: tl.constexpr
    # In the elements that the kernel loads: the padded length of a tap along K, and its real one.
    tap_length: tl.constexpr
    channels: tl.constexpr
    is_filter: tl.constexpr
    is_im2col: tl.constexpr  # always True; it tells this from an `Index`


@triton.jit
def _position(im2col: Im2col, rows: tl.tensor) -> tl.tuple:
    """The image, y and x of these rows' output pixels, before any pool."""
    rows = rows.to(tl.uint32)
    down, across = decode_size(im2col.down).to(tl.uint32), decode_size(im2col.across).to(tl.uint32)
    places = rows
    if im2col.pooled:
        places, down, across = rows // 16 * 4 + rows % 8 // 2, down // 2, across // 2
    line = places // across
    image = line // down
    y, x = line - image * down, places - line * across
    if im2col.pooled:
        y, x = 2 * y + rows % 2, 2 * x + rows // 8 % 2
    return image, y, x


@triton.jit
def pixel_at(im2col: Im2col, rows: tl.tensor, tap: tl.tensor) -> tl.tuple:
    """The pixel under this tap, and how many there are. Padding is -1, taken as unsigned.

    Only the last steps depend on the tap, so the compiler does the divisions once for a tile.
    """
    image, y, x = _position(im2col, rows)
    height, width = (
        decode_size(im2col.height).to(tl.uint32),
        decode_size(im2col.width).to(tl.uint32),
    )
    top = y * im2col.stride_down - im2col.padding_above
    left = x * im2col.stride_across - im2col.padding_left
    corner = (image * height + top) * width + left

    tap = tl.cast(tap, tl.uint32)
    dy, dx = tap // im2col.filter_width, tap % im2col.filter_width
    inside = (top + dy < tl.where(dy < im2col.filter_height, height, 0)) & (left + dx < width)
    pixel = tl.where(inside, corner + (dy * width + dx), 0xFFFFFFFF)
    return pixel, decode_size(im2col.images).to(tl.uint32) * height * width


@triton.jit
def tap_of(
    im2col: Im2col, outer: tl.tensor, count: tl.tensor, k: tl.tensor, depth: tl.tensor
) -> tl.tuple:
    """The operand's rows at `k + depth`, how many it has, and where along K their tap starts."""
    LENGTH: tl.constexpr = im2col.tap_length
    TAPS: tl.constexpr = im2col.filter_height * im2col.filter_width
    along = k if LENGTH % depth.numel == 0 else k + depth
    tap = along // LENGTH
    if im2col.is_filter:
        lines, limit = tl.where(tap < TAPS, outer * TAPS + tap, -1).to(tl.uint32), count * TAPS
    else:
        lines, limit = pixel_at(im2col, outer, tap)
    return lines, limit, round_down(along, LENGTH)


@triton.jit
def unpooled(im2col: Im2col | None, rows: tl.tensor, count: tl.tensor) -> tl.tuple:
    """Maps these of `count` rows to output pixels before the pool. Also gives the pixels' count."""
    if im2col is not None and im2col.pooled:
        image, y, x = _position(im2col, rows)
        down, across = decode_size(im2col.down), decode_size(im2col.across)
        return (image * down + y) * across + x, decode_size(im2col.images) * down * across
    else:
        return rows, count


@triton.jit
def count_pools(im2col: Im2col) -> tl.tensor:
    return (
        decode_size(im2col.images)
        * (decode_size(im2col.down) // 2)
        * (decode_size(im2col.across) // 2)
    )


@triton.jit
def larger(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def pool_rows(values: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """The fused 2x2 pool. It turns each 16 rows into 4."""
    GROUPS: tl.constexpr = values.shape[0] // 16
    left, right = values.reshape(GROUPS, 2, 4, 2, values.shape[1]).permute(0, 2, 3, 4, 1).split()
    if KIND == "avg":
        pools = tl.sum(left + right, 2) * 0.25
    elif values.dtype.is_floating():
        pools = tl.reduce(larger(left, right), 2, larger)
    else:
        pools = tl.max(tl.maximum(left, right), 2)
    return pools.reshape(4 * GROUPS, values.shape[1])
