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
    values = tl.load(pointers, mask, other=0).to(tl.float32)
    if RUN < DEPTH:
        runs = values[:, None, :].broadcast_to(DEPTH // RUN, RUN, block.outer.numel)
        values = runs.reshape(DEPTH, block.outer.numel)
    return values


@triton.jit
def decode(
    weights: tl.tensor, indices: Indices, batch: tl.tuple, block: Block, DTYPE: tl.constexpr
) -> tl.tensor:
    """`(weights - zero) * scale` for a block of [K, N], rounded once."""
    values = weights.to(tl.float32)
    if indices.b_zero is not None:
        values -= _of_each_weight(indices.b_zero, batch, block, indices.group_size)
    if indices.b_scale is not None:
        values *= _of_each_weight(indices.b_scale, batch, block, indices.group_size)
    return values.to(DTYPE)
