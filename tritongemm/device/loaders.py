"""Operand loaders, which the loops take as compile-time parameters.

Both operands are indexed (outer, K), where outer is M for A and N for B.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tritongemm.device.compat import async_load, tma_load
from tritongemm.device.views import Tiled, View, addresses, coordinates, round_down


@triton.jit
def _strided(
    view: View,
    batch: tl.tuple,
    outer: tl.tensor,
    depth: tl.tensor,
    k: tl.tensor,
    outer_size: tl.tensor,
    k_size: tl.tensor,
) -> tl.tuple:
    # Only a scalar depends on k, so the compiler hoists the rest out of the loop.
    pointers, mask = addresses(view, batch, outer, depth, outer_size, k_size - k)
    return pointers + tl.cast(k, tl.int64) * round_down(view.column_stride, view.row_run), mask


@triton.jit
def load_strided(
    view: View,
    batch: tl.tuple,
    outer: tl.tensor,
    depth: tl.tensor,
    k: tl.tensor,
    outer_size: tl.tensor,
    k_size: tl.tensor,
) -> tl.tensor:
    """The elements at (`outer`, `k + depth`), zero where there are none."""
    pointers, mask = _strided(view, batch, outer, depth, k, outer_size, k_size)
    return tl.load(pointers, mask, other=0)


@gluon.jit
def fetch_strided(
    view: View,
    batch: tl.tuple,
    outer: tl.tensor,
    depth: tl.tensor,
    k: tl.tensor,
    outer_size: tl.tensor,
    k_size: tl.tensor,
    buffer: gl.shared_memory_descriptor,
) -> None:
    """Start copying the same elements into shared memory."""
    pointers, mask = _strided(view, batch, outer, depth, k, outer_size, k_size)
    async_load(buffer, pointers, mask)


@triton.jit
def load_tiled(tiled: Tiled, batch: tl.tuple, outer: tl.tensor, k: tl.tensor) -> tl.tensor:
    """The block whose corner is (`outer`, `k`)."""
    block = tiled.descriptor.load(coordinates(tiled, batch, outer, k))
    block = block.reshape(block.shape[1], block.shape[2])
    if tiled.transposed:
        block = block.T
    return block


@gluon.jit
def fetch_tiled(
    tiled: Tiled,
    batch: tl.tuple,
    outer: tl.tensor,
    k: tl.tensor,
    arrival: gl.shared_memory_descriptor,
    buffer: gl.shared_memory_descriptor,
) -> None:
    """Start copying the same block into shared memory."""
    tma_load(tiled.descriptor, coordinates(tiled, batch, outer, k), arrival, buffer)
