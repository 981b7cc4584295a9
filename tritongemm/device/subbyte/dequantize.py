"""Dequantizes in float32, in plain Triton. It is the portable twin of `dequantize_half2.py`."""

import triton
import triton.language as tl

from tritongemm.device.indexing import Block
from tritongemm.device.mainloop_inputs import OperandInputs
from tritongemm.device.views import View, addresses


@triton.jit
def _load_per_group(view: View, batch: tl.tuple, block: Block, GROUP: tl.constexpr) -> tl.tensor:
    """A scale or zero point for each element. It loads one for each run of K within a group."""
    DEPTH: tl.constexpr = block.depth.numel
    RUN: tl.constexpr = min(GROUP & -GROUP, DEPTH) if GROUP else DEPTH
    groups, count = tl.arange(0, DEPTH // RUN)[:, None], 1
    if GROUP:
        groups, count = (block.k + groups * RUN) // GROUP, tl.cdiv(block.k_size, GROUP)
    pointers, mask = addresses(view, batch, block.outer, groups, block.outer_size, count)
    values = tl.load(pointers, mask, other=0)
    if values.dtype != tl.float64:
        values = values.to(tl.float32)
    if RUN < DEPTH:
        runs = values[:, None, :].broadcast_to(DEPTH // RUN, RUN, block.outer.numel)
        values = runs.reshape(DEPTH, block.outer.numel)
    return values


@triton.jit
def apply_scale_and_zero(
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
def dequantize_block(
    values: tl.tensor, operand: OperandInputs, batch: tl.tuple, block: Block, DTYPE: tl.constexpr
) -> tl.tensor:
    """Turns a `[K, M or N]` block of an operand's integers into floats."""
    GROUP: tl.constexpr = operand.group_size
    return apply_scale_and_zero(
        values,
        None if operand.zero is None else _load_per_group(operand.zero, batch, block, GROUP),
        None if operand.scale is None else _load_per_group(operand.scale, batch, block, GROUP),
        DTYPE,
    )
