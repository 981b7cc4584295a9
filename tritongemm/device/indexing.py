"""Indices that a kernel reads from memory.

An index is taken as unsigned, so the one comparison that masks a matrix's edge also masks -1 and
every other bad value. Gathering therefore changes a block's coordinates, and no loader. So does
a convolution, whose `Im2col` works out the indices.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tritongemm.device.im2col import Im2col, tap_of
from tritongemm.device.views import View, round_down, decode_size


class Index(NamedTuple):
    base: tl.tensor
    stride: tl.tensor
    slot_stride: tl.tensor
    encoded_limit: tl.tensor  # from `encode_size`
    width: tl.constexpr  # unless 0, each position has several slots, for rows of this length
    along_k: tl.constexpr
    is_im2col: tl.constexpr  # tells it from a `Im2col`


class Indices(NamedTuple):
    """All that a loop reads besides its operands and its epilogue."""

    a: Index | None  # or, for both, a `Im2col`
    b: Index | None
    row_offsets: Index | None
    k_offsets: Index | None
    k_weights: View | None
    b_scale: View | None
    b_zero: View | None
    group_size: tl.constexpr  # of those two
    grouped: tl.constexpr


class Block(NamedTuple):
    """An operand's elements at (`outer`, `k + depth`). They exist below the two sizes."""

    outer: tl.tensor
    depth: tl.tensor
    k: tl.tensor
    outer_size: tl.tensor
    k_size: tl.tensor


@triton.jit
def entries(index: Index, positions: tl.tensor) -> tl.tensor:
    return index.base + tl.cast(positions, tl.int64) * index.stride


@triton.jit
def _read(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    found = tl.load(pointers, mask, other=-1)
    return found.to(tl.uint32 if found.dtype == tl.int32 else tl.uint64, bitcast=True)


@triton.jit
def gather_index(index: Index | None, positions: tl.tensor, count: tl.tensor) -> tl.tuple:
    """The lines that these of `count` positions stand for, and how many lines there are."""
    if index is None:
        return positions, count
    else:
        return _read(entries(index, positions), positions < count), decode_size(index.encoded_limit)


@triton.jit
def last_end(ends: Index | None, groups: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Where the last group ends, as the scheduler reads the offsets."""
    if ends is None:
        return size
    else:
        lanes = tl.arange(0, 256)
        most = tl.zeros_like(lanes).to(ends.base.dtype.element_ty)
        for first in range(0, groups, lanes.numel):
            found = tl.load(entries(ends, first + lanes), first + lanes < groups, other=0)
            most = tl.maximum(most, found)
        return tl.minimum(tl.max(most), size).to(size.dtype)


@triton.jit
def first_block(
    index: Index | None,
    outer: tl.tensor,
    depth: tl.tensor,
    outer_size: tl.tensor,
    k_size: tl.tensor,
) -> Block:
    """What a tile's steps share. An index that does not change along K is read here, once."""
    if index is not None and not index.is_im2col and not index.along_k and not index.width:
        outer, outer_size = gather_index(index, outer, outer_size)
    return Block(outer, depth, 0, outer_size, k_size)


@triton.jit
def _joined(index: Index, first: Block, k: tl.tensor) -> Block:
    """Spelled so that Triton sees that a vector's elements share a slot, and are aligned."""
    WIDTH: tl.constexpr = index.width
    along = k if WIDTH % first.depth.numel == 0 else k + first.depth
    slots = entries(index, first.outer) + (along // WIDTH).to(tl.int64) * index.slot_stride
    within = round_down(along, min(WIDTH & -WIDTH, 16)) < first.k_size
    outer = _read(slots, first.outer < tl.where(within, first.outer_size, 0))
    limit = decode_size(index.encoded_limit)
    return Block(outer, first.depth, k - round_down(along, WIDTH), limit, tl.cast(WIDTH, tl.int32))


@triton.jit
def _slid(im2col: Im2col, first: Block, k: tl.tensor) -> Block:
    outer, limit, start = tap_of(im2col, first.outer, first.outer_size, k, first.depth)
    return Block(outer, first.depth, k - start, limit, tl.cast(im2col.channels, tl.int32))


@triton.jit
def block_at(index: Index | None, first: Block, k: tl.tensor) -> Block:
    if index is not None and index.is_im2col:
        return _slid(index, first, k)
    elif index is not None and index.width:
        return _joined(index, first, k)
    elif index is not None and index.along_k:
        depth, k_size = gather_index(index, k + first.depth, first.k_size)
        return Block(first.outer, depth, 0, first.outer_size, k_size)
    else:
        return Block(first.outer, first.depth, k, first.outer_size, first.k_size)
