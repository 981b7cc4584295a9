"""An activation's backward pass, as the epilogue of the GEMM that gives its result's gradient.

That gradient then never reaches memory. The epilogue reads the pre-activation that the forward pass
kept, and for a result `y = weight * activate(pre)` it gives:

| to | what |
|---|---|
| `pre_activation_grad` | the gradient of `pre`, with its columns in the same order |
| `row_dots` | the gradient of each row's weight, in parts of `DOT_COLUMNS` columns |
| the GEMM's result | `y` again, which the next weights' gradient needs |
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tritongemm.device.epilogue.activation import activate, times_slopes
from tritongemm.device.epilogue.apply import Context
from tritongemm.device.epilogue.gating import interleaved, split_pairs
from tritongemm.device.epilogue.layouts import in_layout_of, in_whole_sectors
from tritongemm.device.ptx.scalar import prefetch, prefetch_to_l2
from tritongemm.device.scheduler import Tile, resized
from tritongemm.device.views import View, addresses, addresses_from, positions

DOT_COLUMNS = tl.constexpr(32)
_LINE_BITS = tl.constexpr(1024)


class BackwardInputs(NamedTuple):
    pre: View
    pre_grad: View
    weights: View
    dots: View
    half: tl.tensor  # the product's N
    gated: tl.constexpr


@triton.jit
def _addresses(view: View, tile: Tile, shift: tl.tensor, like: tl.tensor) -> tl.tuple:
    column, n = tile.column + shift, tile.n + shift
    return addresses_from(view, tile.batch, tile.row, column, like, tile.m, n)


@triton.jit
def _doubled(tile: Tile) -> Tile:
    return resized(tile, tile.row, 2 * tile.column, tile.m, 2 * tile.n)


@triton.jit
def load_blocks(
    pre: View, tile: Tile, half: tl.tensor, like: tl.tensor, GATED: tl.constexpr
) -> tl.tuple:
    """What `activate` took to give this subtile of its result."""
    if GATED == "interleaved":
        both = tl.load(*_addresses(pre, _doubled(tile), 0, interleaved(like, like)), other=0)
        gate, up = split_pairs(both.to(like.dtype), GATED)
        return in_layout_of(gate, like), in_layout_of(up, like)
    else:
        blocks = (tl.load(*_addresses(pre, tile, 0, like), other=0).to(like.dtype),)
        if GATED is not None:
            blocks += (tl.load(*_addresses(pre, tile, half, like), other=0).to(like.dtype),)
        return blocks


@triton.jit
def store_blocks(
    blocks: tl.tuple, target: View, tile: Tile, half: tl.tensor, GATED: tl.constexpr
) -> None:
    """The inverse of `load_blocks`."""
    if GATED == "interleaved":
        both = interleaved(*blocks)
        pointers, mask = _addresses(target, _doubled(tile), 0, both)
        tl.store(pointers, both, mask)
    else:
        for i in tl.static_range(len(blocks)):
            pointers, mask = _addresses(target, tile, i * half, blocks[i])
            tl.store(pointers, blocks[i], mask)


@triton.jit
def prefetch_backward(
    inputs: BackwardInputs, tile: Tile, rows: tl.tensor, columns: tl.tensor
) -> None:
    """The pre-activation comes from memory while the main loop runs."""
    prefetch(addresses(inputs.weights, tile.batch, rows, columns, tile.m, tile.n)[0])
    LINE: tl.constexpr = _LINE_BITS // inputs.pre.base.dtype.element_ty.primitive_bitwidth
    WIDER: tl.constexpr = 2 if inputs.gated == "interleaved" else 1
    for column in range(WIDER * tile.column, WIDER * tile.n, LINE):
        first = addresses(inputs.pre, tile.batch, rows, column + 0 * rows, tile.m, tile.n)[0]
        prefetch_to_l2(first)
        if inputs.gated == "halves":
            prefetch_to_l2(first + inputs.half)


@triton.jit
def through_activation(
    grad: tl.tensor, inputs: BackwardInputs, context: Context, ACTIVATION: tl.constexpr
) -> tl.tensor:
    grad, tile = in_whole_sectors(grad), context.tile
    blocks = load_blocks(inputs.pre, tile, inputs.half, grad, ACTIVATION.gated)
    weights = tl.load(*_addresses(inputs.weights, tile, 0, grad)).to(grad.dtype)
    grads = times_slopes(grad * weights, blocks, ACTIVATION)
    store_blocks(grads, inputs.pre_grad, tile, inputs.half, ACTIVATION.gated)

    result = activate(blocks, ACTIVATION)
    inside = positions(tile.row, tile.column, grad)[1] < tile.n
    PARTS: tl.constexpr = grad.shape[1] // DOT_COLUMNS
    dots = tl.sum(tl.where(inside, grad * result, 0).reshape(grad.shape[0], PARTS, DOT_COLUMNS), 2)
    first, count = tile.column // DOT_COLUMNS, tl.cdiv(tile.n, DOT_COLUMNS)
    pointers, mask = addresses_from(inputs.dots, tile.batch, tile.row, first, dots, tile.m, count)
    tl.store(pointers, dots, mask)
    return result * weights
