"""Turns a block of quantized weights into floats, in registers."""

import triton
import triton.language as tl

from tritongemm.device.indexing import Block, Indices
from tritongemm.device.views import View, addresses


@triton.jit
def _of_each_weight(term: View, batch: tl.tuple, block: Block, GROUP: tl.constexpr) -> tl.tensor:
    """Loads one value for each run of K that no group's end can cut, and repeats it."""
    DEPTH: tl.constexpr = block.depth.numel
    RUN: tl.constexpr = min(GROUP & -GROUP, DEPTH) if GROUP else DEPTH
    groups, count = tl.arange(0, DEPTH // RUN)[:, None], 1
    if GROUP:
        groups, count = (block.k + groups * RUN) // GROUP, tl.cdiv(block.k_size, GROUP)
    pointers, mask = addresses(term, batch, block.outer, groups, block.outer_size, count)
    values = tl.load(pointers, mask, other=0)
    if values.dtype != tl.float64:
        values = values.to(tl.float32)
    if RUN < DEPTH:
        runs = values[:, None, :].broadcast_to(DEPTH // RUN, RUN, block.outer.numel)
        values = runs.reshape(DEPTH, block.outer.numel)
    return values


@triton.jit
def apply_terms(
    weights: tl.tensor, zero: tl.tensor | None, scale: tl.tensor | None, DTYPE: tl.constexpr
) -> tl.tensor:
    """`(weights - zero) * scale`, rounded once."""
    WIDE: tl.constexpr = tl.float64 if DTYPE.is_fp64() else tl.float32
    values = weights.to(WIDE)
    if zero is not None:
        values -= zero.to(WIDE)
    if scale is not None:
        values *= scale.to(WIDE)
    return values.to(DTYPE)


@triton.jit
def decode(
    weights: tl.tensor, indices: Indices, batch: tl.tuple, block: Block, DTYPE: tl.constexpr
) -> tl.tensor:
    """For a block of [K, N]."""
    GROUP: tl.constexpr = indices.group_size
    return apply_terms(
        weights,
        None if indices.b_zero is None else _of_each_weight(indices.b_zero, batch, block, GROUP),
        None if indices.b_scale is None else _of_each_weight(indices.b_scale, batch, block, GROUP),
        DTYPE,
    )
