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
from tritongemm.device.ptx.scalar import prefetch, prefetch_vectors
from tritongemm.device.scheduler import Tile, resized
from tritongemm.device.views import View, addresses, has_layout, offset_of, positions, round_down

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
def _load(view: View, tile: Tile, shift: tl.tensor, like: tl.tensor) -> tl.tensor:
    """In Gluon, a kernel's next subtile starts on its way from memory too."""
    pointers, mask = _addresses(view, tile, shift, like)
    values = tl.load(pointers, mask, other=0)
    if has_layout(like.type) and like.dtype != tl.float64:
        prefetch_vectors(pointers + like.shape[1], "L2")
        if view.packing == 1:
            prefetch_vectors(pointers + like.shape[0] * view.row_stride, "L1")
    return values.to(like.dtype)


@triton.jit
def _doubled(tile: Tile) -> Tile:
    return resized(tile, tile.row, 2 * tile.column, tile.m, 2 * tile.n)


@triton.jit
def load_blocks(
    pre: View, tile: Tile, half: tl.tensor, like: tl.tensor, GATED: tl.constexpr
) -> tl.tuple:
    """What `activate` took to give this subtile of its result."""
    if GATED == "interleaved":
        both = _load(pre, _doubled(tile), 0, interleaved(like, like))
        gate, up = split_pairs(both, GATED)
        return in_layout_of(gate, like), in_layout_of(up, like)
    else:
        blocks = (_load(pre, tile, 0, like),)
        if GATED is not None:
            blocks += (_load(pre, tile, half, like),)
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
    prefetch(addresses(inputs.weights, (), rows, columns, tile.m, tile.n)[0])
    first = tile.column * (2 if inputs.gated == "interleaved" else 1) + rows * 0
    pointers = addresses(inputs.pre, (), rows, first, tile.m, tile.n)[0]
    prefetch(pointers)
    if inputs.gated == "halves":
        prefetch(pointers + inputs.half)


@triton.jit
def through_activation(
    grad: tl.tensor, inputs: BackwardInputs, context: Context, ACTIVATION: tl.constexpr
) -> tl.tensor:
    # It is rounded as autograd would, so that a kernel may hold it in the result's type.
    rounded, tile = grad.to(context.epilogue.traits.out_dtype), context.tile
    grad = rounded.to(grad.dtype)
    blocks = load_blocks(inputs.pre, tile, inputs.half, grad, ACTIVATION.gated)
    weights = tl.load(*_addresses(inputs.weights, tile, 0, grad)).to(grad.dtype)
    result = activate(blocks, ACTIVATION)
    inside = round_down(positions(0, 0, grad)[1], inputs.run) < tile.n - tile.column
    PARTS: tl.constexpr = grad.shape[1] // DOT_COLUMNS
    dots = tl.sum(tl.where(inside, grad * result, 0).reshape(grad.shape[0], PARTS, DOT_COLUMNS), 2)
    grads = times_slopes(grad * weights, blocks, ACTIVATION)
    store_blocks(grads, inputs.pre_grad, tile, inputs.half, ACTIVATION.gated)
    first, count = tile.column // DOT_COLUMNS, tl.cdiv(tile.n, DOT_COLUMNS)
    pointers, mask = _addresses(inputs.dots, resized(tile, tile.row, first, tile.m, count), 0, dots)
    tl.store(pointers, dots, mask)
    return result * weights
