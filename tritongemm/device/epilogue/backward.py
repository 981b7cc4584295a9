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
from tritongemm.device.epilogue.layouts import in_layout_of
from tritongemm.device.scheduler import Tile, resized
from tritongemm.device.views import View, addresses, offset_of, positions, round_down

DOT_COLUMNS = tl.constexpr(16)


class BackwardInputs(NamedTuple):
    pre: View
    pre_grad: View
    weights: View
    dots: View
    half: tl.tensor  # the product's N
    run: tl.constexpr  # N is a multiple of this, which spares masks
    gated: tl.constexpr


@triton.jit
def _addresses(view: View, tile: Tile, shift: tl.tensor, like: tl.tensor) -> tl.tuple:
    """Rows count from the matrix's top, so that no offset is the same in each tile, and hoisted."""
    rows, columns = positions(tile.row, 0, like)
    pointers, mask = addresses(view, (), rows, columns, tile.m, tile.n - tile.column)
    return pointers + offset_of(view, 0, tile.column + shift), mask


@triton.jit
def _doubled(tile: Tile) -> Tile:
    return resized(tile, tile.row, 2 * tile.column, tile.m, 2 * tile.n)


@triton.jit
def load_pre(
    pre: View, tile: Tile, half: tl.tensor, like: tl.tensor, GATED: tl.constexpr
) -> tl.tuple:
    """The pre-activation of this subtile of the result, as it lies in memory."""
    if GATED == "interleaved":
        return (tl.load(*_addresses(pre, _doubled(tile), 0, interleaved(like, like)), other=0),)
    else:
        loaded: tl.tuple = (tl.load(*_addresses(pre, tile, 0, like), other=0),)
        if GATED is not None:
            loaded += (tl.load(*_addresses(pre, tile, half, like), other=0),)
        return loaded


@triton.jit
def as_blocks(loaded: tl.tuple, like: tl.tensor, GATED: tl.constexpr) -> tl.tuple:
    """What `activate` takes, from what `load_pre` gives."""
    if GATED == "interleaved":
        gate, up = split_pairs(loaded[0].to(like.dtype), GATED)
        return in_layout_of(gate, like), in_layout_of(up, like)
    else:
        blocks: tl.tuple = ()
        for i in tl.static_range(len(loaded)):
            blocks += (loaded[i].to(like.dtype),)
        return blocks


@triton.jit
def store_blocks(
    blocks: tl.tuple, target: View, tile: Tile, half: tl.tensor, GATED: tl.constexpr
) -> None:
    """The inverse of `load_pre` and `as_blocks`."""
    if GATED == "interleaved":
        both = interleaved(*blocks)
        pointers, mask = _addresses(target, _doubled(tile), 0, both)
        tl.store(pointers, both, mask)
    else:
        for i in tl.static_range(len(blocks)):
            pointers, mask = _addresses(target, tile, i * half, blocks[i])
            tl.store(pointers, blocks[i], mask)


@triton.jit
def load_inputs(inputs: BackwardInputs, tile: Tile, like: tl.tensor) -> tl.tuple:
    """All that `differentiate` reads, so that a kernel can start those loads early."""
    weights = tl.load(*_addresses(inputs.weights, tile, 0, like))
    return weights, load_pre(inputs.pre, tile, inputs.half, like, inputs.gated)


@triton.jit
def differentiate(
    grad: tl.tensor, loaded: tl.tuple, inputs: BackwardInputs, tile: Tile, ACTIVATION: tl.constexpr
) -> tl.tensor:
    """Stores both gradients, and gives `y`."""
    weights, blocks = loaded[0].to(grad.dtype), as_blocks(loaded[1], grad, inputs.gated)
    result = activate(blocks, ACTIVATION)
    inside = round_down(positions(0, 0, grad)[1], inputs.run) < tile.n - tile.column
    PARTS: tl.constexpr = grad.shape[1] // DOT_COLUMNS
    dots = tl.sum(tl.where(inside, grad * result, 0).reshape(grad.shape[0], PARTS, DOT_COLUMNS), 2)
    grads = times_slopes(grad * weights, blocks, ACTIVATION)
    store_blocks(grads, inputs.pre_grad, tile, inputs.half, inputs.gated)
    parts = resized(
        tile, tile.row, tile.column // DOT_COLUMNS, tile.m, tl.cdiv(tile.n, DOT_COLUMNS)
    )
    pointers, mask = _addresses(inputs.dots, parts, 0, dots)
    tl.store(pointers, dots, mask)
    return result * weights


@triton.jit
def through_activation(
    grad: tl.tensor, inputs: BackwardInputs, context: Context, ACTIVATION: tl.constexpr
) -> tl.tensor:
    """The step. It rounds the gradient as autograd would, and as the Hopper kernel must."""
    grad = grad.to(context.epilogue.traits.out_dtype).to(grad.dtype)
    loaded = load_inputs(inputs, context.tile, grad)
    return differentiate(grad, loaded, inputs, context.tile, ACTIVATION)
