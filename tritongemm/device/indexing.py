"""Gathering: indices that a kernel reads from memory.

An index is read as unsigned, so the comparison that masks a matrix's edge also masks -1 and every
other bad value. Gathering therefore only changes a block's coordinates, and needs no loader of its
own. A convolution works the same way, with indices that `im2col.py` computes.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tritongemm.device.im2col import Im2col, tap_of
from tritongemm.device.views import decode_size, round_down


class Index(NamedTuple):
    """A vector of indices, or a table `[M, V]` of them that joins V gathered rows into one."""

    base: tl.tensor
    stride: tl.tensor
    slot_stride: tl.tensor
    encoded_limit: tl.tensor  # from `encode_size`
    width: tl.constexpr  # for a table, the length of each gathered row; otherwise 0
    along_k: tl.constexpr
    is_im2col: tl.constexpr  # always False; an `Im2col` may stand wherever an `Index` does


class Block(NamedTuple):
    """The coordinates of one k-tile of an operand: `(outer, k + depth)`, masked by the two sizes.

    `outer` runs along M for a, and along N for b.
    """

    outer: tl.tensor
    depth: tl.tensor
    k: tl.tensor
    outer_size: tl.tensor
    k_size: tl.tensor


@triton.jit
def entries(index: Index, positions: tl.tensor) -> tl.tensor:
    """Pointers to the index's entries at these positions."""
    return index.base + tl.cast(positions, tl.int64) * index.stride


@triton.jit
def _read(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    found = tl.load(pointers, mask, other=-1)
    return found.to(tl.uint32 if found.dtype == tl.int32 else tl.uint64, bitcast=True)


@triton.jit
def gather_index(index: Index | None, positions: tl.tensor, count: tl.tensor) -> tl.tuple:
    """Looks up `positions`, of which `count` exist. Gives the indices and their upper bound."""
    if index is None:
        return positions, count
    else:
        return _read(entries(index, positions), positions < count), decode_size(index.encoded_limit)


@triton.jit
def last_end(ends: Index | None, groups: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Where the last group ends. Like the scheduler, it takes the offsets' running maximum."""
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
    index: Index | None, outer: tl.tensor, depth: tl.tensor, outer_size: tl.tensor,
    k_size: tl.tensor,
) -> Block:  # fmt: skip
    """The coordinates that all k-tiles share. An index along M or N is read here, once per tile."""
    if index is not None and not index.is_im2col and not index.along_k and not index.width:
        outer, outer_size = gather_index(index, outer, outer_size)
    return Block(outer, depth, 0, outer_size, k_size)


@triton.jit
def _joined(index: Index, first: Block, k: tl.tensor) -> Block:
    """For a table. It is written so that Triton sees each vector as aligned, and in one row."""
    WIDTH: tl.constexpr = index.width
    along = k if WIDTH % first.depth.numel == 0 else k + first.depth
    slots = entries(index, first.outer) + (along // WIDTH).to(tl.int64) * index.slot_stride
    within = round_down(along, min(WIDTH & -WIDTH, 16)) < first.k_size
    outer = _read(slots, first.outer < tl.where(within, first.outer_size, 0))
    limit = decode_size(index.encoded_limit)
    return Block(outer, first.depth, k - round_down(along, WIDTH), limit, tl.cast(WIDTH, tl.int32))


@triton.jit
def _im2col_block(im2col: Im2col, first: Block, k: tl.tensor) -> Block:
    outer, limit, start = tap_of(im2col, first.outer, first.outer_size, k, first.depth)
    return Block(outer, first.depth, k - start, limit, tl.cast(im2col.channels, tl.int32))


@triton.jit
def block_at(index: Index | None, first: Block, k: tl.tensor) -> Block:
    """The coordinates of the k-tile that starts at `k`."""
    if index is not None and index.is_im2col:
        return _im2col_block(index, first, k)
    elif index is not None and index.width:
        return _joined(index, first, k)
    elif index is not None and index.along_k:
        depth, k_size = gather_index(index, k + first.depth, first.k_size)
        return Block(first.outer, depth, 0, first.outer_size, k_size)
    else:
        return Block(first.outer, first.depth, k, first.outer_size, first.k_size)
