"""Dequantizes in float32, in plain Triton. It is the portable twin of `dequantize_half2.py`."""

import triton
import triton.language as tl

from tritongemm.device.indexing import Block
from tritongemm.device.mainloop_inputs import MainloopInputs, OperandInputs
from tritongemm.device.subbyte.minifloats import values_of
from tritongemm.device.views import View, addresses


@triton.jit
def _load_groups(
    view: View, batch: tl.tuple, block: Block, groups: tl.tensor, count: tl.tensor,
    ROWS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    rows, row_count = block.outer // ROWS, (block.outer_size + (ROWS - 1)) // ROWS
    loaded = tl.load(*addresses(view, batch, rows, groups, row_count, count), other=0)
    values = values_of(loaded, view)
    return values if values.dtype == tl.float64 else values.to(tl.float32)


@triton.jit
def _scale_of_k_tile(
    operand: OperandInputs, batch: tl.tuple, block: Block, k: tl.tensor
) -> tl.tensor:
    if operand.scale is None:
        return tl.full((), 1, tl.float32)
    else:
        group = k // operand.group_size + tl.zeros((1, 1), tl.int32)
        count = tl.cdiv(block.k_size, operand.group_size)
        scale = _load_groups(operand.scale, batch, block, group, count, operand.block_rows)
        return scale.to(tl.float32)


@triton.jit
def block_scales(
    inputs: MainloopInputs, batch: tl.tuple, a: Block, b: Block, k: tl.tensor
) -> tl.tensor:
    """The product of both operands' scales, for a k-tile that lies within one group."""
    return _scale_of_k_tile(inputs.a, batch, a, k) * _scale_of_k_tile(inputs.b, batch, b, k)


@triton.jit
def _load_per_group(view: View, batch: tl.tuple, block: Block, operand: OperandInputs) -> tl.tensor:
    """A scale or zero point for each element. It loads one for each run of K within a group."""
    GROUP: tl.constexpr = operand.group_size
    DEPTH: tl.constexpr = block.depth.numel
    RUN: tl.constexpr = min(GROUP & -GROUP, DEPTH) if GROUP else DEPTH
    groups, count = tl.arange(0, DEPTH // RUN)[:, None], 1
    if GROUP:
        groups, count = (block.k + groups * RUN) // GROUP, tl.cdiv(block.k_size, GROUP)
    values = _load_groups(view, batch, block, groups, count, operand.block_rows)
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
    """Turns a `[K, M or N]` block of an operand's values into the floats that they stand for."""
    return apply_scale_and_zero(
        values,
        None if operand.zero is None else _load_per_group(operand.zero, batch, block, operand),
        None if operand.scale is None else _load_per_group(operand.scale, batch, block, operand),
        DTYPE,
    )
