"""Operand loaders, which the kernels take as compile-time parameters.

A `load_*` function gives a k-tile in registers. A `copy_*` function starts an asynchronous copy of
one into shared memory. Both operands are indexed (outer, K), where outer is M for A and N for B.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tritongemm.device.gluon_compat import async_load, tma_load
from tritongemm.device.indexing import Block
from tritongemm.device.ptx.async_copies import copy_pixel_vectors, copy_vectors
from tritongemm.device.ptx.scalar import opaque_copy
from tritongemm.device.subbyte.int8x4 import from_int8x4, read_nibbles, read_plane, read_planes
from tritongemm.device.views import (
    TmaView,
    View,
    addresses,
    batch_offset,
    coordinates,
    round_down,
)


@triton.jit
def _strided(view: View, batch: tl.tuple, block: Block) -> tl.tuple:
    # Only a scalar depends on k, so the compiler hoists the rest out of the loop.
    outer, depth, k, outer_size, k_size = block
    pointers, mask = addresses(view, batch, outer, depth, outer_size, k_size - k)
    return pointers + tl.cast(k, tl.int64) * round_down(view.column_stride, view.row_run), mask


@triton.jit
def load_strided(view: View, batch: tl.tuple, block: Block) -> tl.tensor:
    """Loads the block, with zeros outside the matrix."""
    pointers, mask = _strided(view, batch, block)
    return tl.load(pointers, mask, other=0.0)  # Triton casts no int to float8


@triton.jit
def load_without_prefetch(view: View, batch: tl.tuple, block: Block) -> tl.tensor:
    """`load_strided` for int8, in a way that stops Triton from prefetching its MMA fragments."""
    return opaque_copy(load_strided(view, batch, block))


@triton.jit
def _load_packed(view: View, batch: tl.tuple, block: Block, READ: tl.constexpr) -> tl.tensor:
    outer, depth, k, outer_size, k_size = block
    if depth.shape[0] == 1:
        return from_int8x4(READ(view, batch, outer, k, outer_size, k_size, depth.shape[1]))
    else:
        return from_int8x4(READ(view, batch, outer.T, k, outer_size, k_size, depth.shape[0])).T


@triton.jit
def load_widened(view: View, batch: tl.tuple, block: Block) -> tl.tensor:
    """Loads a packed operand and unpacks it to int8. It ignores the plane that ends `batch`."""
    READ: tl.constexpr = read_planes if view.packing.order == "planes" else read_nibbles
    return _load_packed(view, batch[: len(batch) - 1], block, READ)


@triton.jit
def load_plane(view: View, batch: tl.tuple, block: Block) -> tl.tensor:
    """Loads the bit plane that ends `batch`, as int8 zeros and ones."""
    return _load_packed(view, batch, block, read_plane)


@gluon.jit
def allocate_buffers(COUNT: gl.constexpr, BUFFER: gl.constexpr) -> gl.shared_memory_descriptor:
    """COUNT buffers in shared memory, for the copies below to fill."""
    return gl.allocate_shared_memory(
        BUFFER.dtype, [COUNT, 1, BUFFER.lines, BUFFER.length], BUFFER.layout
    )


@gluon.jit
def copy_strided(
    view: View, batch: tl.tuple, block: Block, buffer: gl.shared_memory_descriptor
) -> None:
    """Starts a `cp.async` of the block, with zeros outside the matrix."""
    pointers, mask = _strided(view, batch, block)
    async_load(buffer, pointers, mask)


@gluon.jit
def copy_to_addresses(view: View, batch: tl.tuple, block: Block, targets: tl.tensor) -> None:
    """`copy_strided` as inline asm, to an address in shared memory for each element."""
    pointers, mask = _strided(view, batch, block)
    copy_vectors(targets, pointers, mask)


@gluon.jit
def copy_pixels(view: View, batch: tl.tuple, block: Block, targets: tl.tensor) -> None:
    """`copy_to_addresses` for a convolution, whose rows change with every k-tile."""
    SIZE: gl.constexpr = view.base.dtype.element_ty.primitive_bitwidth // 8
    outer, depth, k, outer_size, k_size = block
    firsts = view.base + batch_offset(batch, view.batch_strides) + (k + depth)
    mask = outer < gl.where(k + depth < k_size, outer_size, 0)
    copy_pixel_vectors(targets, firsts, outer, view.row_stride * SIZE, mask)


@triton.jit
def load_tma(view: TmaView, batch: tl.tuple, outer: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Loads the block whose corner is (`outer`, `k`) through TMA."""
    block = view.descriptor.load(coordinates(view, batch, outer, k))
    block = block.reshape(block.shape[1], block.shape[2])
    if view.transposed:
        block = block.T
    return block


@gluon.jit
def copy_tma(
    view: TmaView, batch: tl.tuple, outer: tl.tensor, k: tl.tensor,
    arrival: gl.shared_memory_descriptor, buffer: gl.shared_memory_descriptor,
) -> None:  # fmt: skip
    """Starts a TMA copy of that block, which signals the barrier `arrival`."""
    tma_load(view.descriptor, coordinates(view, batch, outer, k), arrival, buffer)
