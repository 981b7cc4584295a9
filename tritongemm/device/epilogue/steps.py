"""The steps that an epilogue can have.

Each takes a subtile of values, what it reads at run time, the `Context` and one compile-time
option, and gives new values. No main loop needs to know of a new one.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tritongemm.device.epilogue.activation import activate
from tritongemm.device.epilogue.apply import Context, Epilogue
from tritongemm.device.epilogue.binary_metrics import WORST_KEY, margin, score
from tritongemm.device.epilogue.casts import cast, cast_to_packed
from tritongemm.device.epilogue.layouts import in_whole_sectors
from tritongemm.device.epilogue.packed_io import load_values
from tritongemm.device.epilogue.store import destinations
from tritongemm.device.im2col import Im2col, pixel_at, pool_rows, unpooled
from tritongemm.device.indexing import Index, gather_index
from tritongemm.device.modular import residues_of
from tritongemm.device.ptx.scalar import prefetch
from tritongemm.device.scheduler import Tile, resized
from tritongemm.device.views import View, addresses, addresses_from, positions


class RowSums(NamedTuple):
    """The sums of the operands' packed rows, broadcast over the result."""

    a: View | None
    b: View | None  # in a convolution, with a row for each tap
    # A value is `min + step * code`. Only `codes_to_values` needs these.
    steps: tl.tensor  # a's times b's
    a_min: tl.tensor
    b_min: tl.tensor
    constant: tl.tensor  # -K * a_min * b_min
    per_tap: tl.constexpr


class GatheredScale(NamedTuple):
    """A scale for each row of a, or for each column of b, with that operand's index."""

    scale: View
    gather: Index
    of_a: tl.constexpr


@triton.jit
def _load(view: View, tile: Tile, like: tl.tensor, OTHER: tl.constexpr = None) -> tl.tensor:
    pointers, mask = addresses_from(view, tile.batch, tile.row, tile.column, like, tile.m, tile.n)
    return tl.load(pointers, mask, OTHER).to(like.dtype)


@triton.jit
def prefetch_vector(vector: View, tile: Tile, rows: tl.tensor, columns: tl.tensor) -> None:
    prefetch(addresses(vector, tile.batch, rows, columns, tile.m, tile.n)[0])


@triton.jit
def _gathered(given: GatheredScale, tile: Tile, rows: tl.tensor, columns: tl.tensor) -> tl.tuple:
    rows, m = gather_index(given.gather if given.of_a else None, rows, tile.m)
    columns, n = gather_index(None if given.of_a else given.gather, columns, tile.n)
    return addresses(given.scale, tile.batch, rows, columns, m, n)


@triton.jit
def prefetch_gathered(
    given: GatheredScale, tile: Tile, rows: tl.tensor, columns: tl.tensor
) -> None:
    pointers, mask = _gathered(given, tile, rows, columns)
    prefetch(tl.where(mask, pointers, given.scale.base))


@triton.jit
def prefetch_sums(sums: RowSums, tile: Tile, rows: tl.tensor, columns: tl.tensor) -> None:
    if sums.a is not None:
        prefetch_vector(sums.a, tile, rows, columns)
    if sums.b is not None and not sums.per_tap:
        prefetch_vector(sums.b, tile, rows, columns)


@triton.jit
def _filter_sums(sums: View, im2col: Im2col, tile: Tile, like: tl.tensor) -> tl.tensor:
    """Each filter's sum over the taps that lie inside the image."""
    rows, columns = positions(tile.row, tile.column, like)
    total = like * 0
    for tap in range(im2col.filter_height * im2col.filter_width):
        pointers, mask = addresses(sums, tile.batch, tap + 0 * columns, columns, tap + 1, tile.n)
        pixel, count = pixel_at(im2col, rows, tap)
        total += tl.where(pixel < count, tl.load(pointers, mask), 0)
    return total


@triton.jit
def codes_to_values(
    values: tl.tensor, sums: RowSums, context: Context, OPTION: tl.constexpr
) -> tl.tensor:
    """Turns P, a product of unsigned codes, into the product of the values that they stand for.

    That is `steps * P + b_min * sum_a + a_min * sum_b - K * a_min * b_min`, so one AND instruction
    serves 0/1, ±1 and two's complement. Sums wrap, and only the result must fit int32.
    """
    shift = tl.cast(sums.constant, values.dtype)
    if sums.a is not None:
        shift += sums.b_min * _load(sums.a, context.tile, values)
    values = values * sums.steps + shift
    if sums.b is not None and sums.per_tap:
        values += sums.a_min * _filter_sums(sums.b, context.epilogue.im2col, context.tile, values)
    elif sums.b is not None:
        values += sums.a_min * _load(sums.b, context.tile, values)
    return values


@triton.jit
def score_bits(
    values: tl.tensor, sums: RowSums, context: Context, METRIC: tl.constexpr
) -> tl.tensor:
    """Turns counts of shared bits into Hamming or Tanimoto scores."""
    a_ones = 0 if sums.a is None else _load(sums.a, context.tile, values)
    # A column past the last gets so many ones that it is never the best.
    b_ones = _load(sums.b, context.tile, values, WORST_KEY)
    return score(values, a_ones, b_ones, METRIC, context.epilogue.traits.dtype)


@triton.jit
def compare_scores(
    values: tl.tensor, sums: RowSums, context: Context, METRIC: tl.constexpr
) -> tl.tensor:
    """Gives values that are positive where a score passes. Alpha and beta hold the threshold."""
    values = values.to(context.epilogue.traits.dtype)
    p, q = context.scalars.alpha.to(values.dtype), context.scalars.beta.to(values.dtype)
    a_ones, b_ones = _load(sums.a, context.tile, values), _load(sums.b, context.tile, values)
    return margin(values, a_ones, b_ones, p, q, METRIC)


@triton.jit
def convert(values: tl.tensor, _: tl.constexpr, context: Context, DTYPE: tl.constexpr) -> tl.tensor:
    return values.to(DTYPE)


@triton.jit
def multiply_by_alpha(
    values: tl.tensor, _: tl.constexpr, context: Context, OPTION: tl.constexpr
) -> tl.tensor:
    return values * context.scalars.alpha.to(values.dtype)


@triton.jit
def multiply_by_vector(
    values: tl.tensor, vector: View, context: Context, OPTION: tl.constexpr
) -> tl.tensor:
    return values * _load(vector, context.tile, values)


@triton.jit
def multiply_by_gathered(
    values: tl.tensor, given: GatheredScale, context: Context, OPTION: tl.constexpr
) -> tl.tensor:
    rows, columns = positions(context.tile.row, context.tile.column, values)
    pointers, mask = _gathered(given, context.tile, rows, columns)
    return values * tl.load(pointers, mask, other=0).to(values.dtype)


@triton.jit
def add_vector(
    values: tl.tensor, vector: View, context: Context, OPTION: tl.constexpr
) -> tl.tensor:
    return values + _load(vector, context.tile, values)


@triton.jit
def _load_c(c: View, epilogue: Epilogue, tile: Tile, like: tl.tensor) -> tl.tensor:
    if epilogue.im2col is None:
        pointers, mask = destinations(c, epilogue, tile, like)
        return tl.load(pointers, mask)
    else:
        rows, m = unpooled(epilogue.im2col, positions(tile.row, 0, like)[0], tile.m)
        return load_values(c, resized(tile, 0, tile.column, m, tile.n), rows, like)


@triton.jit
def add_beta_c(values: tl.tensor, c: View, context: Context, OPTION: tl.constexpr) -> tl.tensor:
    beta = context.scalars.beta.to(values.dtype)
    return values + beta * _load_c(c, context.epilogue, context.tile, values).to(values.dtype)


@triton.jit
def elementwise(
    values: tl.tensor, _: tl.constexpr, context: Context, FUNCTION: tl.constexpr
) -> tl.tensor:
    """Applies a `@triton.jit` function of the values alone."""
    return FUNCTION(values)


@triton.jit
def keep_for_backward(
    values: tl.tensor, target: View, context: Context, OPTION: tl.constexpr
) -> tl.tensor:
    kept, tile = values.to(target.base.dtype.element_ty), context.tile
    if kept.dtype.primitive_bitwidth == 16:
        kept = in_whole_sectors(kept)
    pointers, mask = addresses_from(target, tile.batch, tile.row, tile.column, kept, tile.m, tile.n)
    tl.store(pointers, kept, mask)
    return values


@triton.jit
def apply_activation(
    values: tl.tensor, _: tl.tensor, context: Context, ACTIVATION: tl.constexpr
) -> tl.tensor:
    """If gated, `values` is the gates and their partners."""
    if ACTIVATION.gated is None:
        return activate((values,), ACTIVATION)
    else:
        return activate(values, ACTIVATION)


@triton.jit
def pool_2x2(values: tl.tensor, _: tl.constexpr, context: Context, KIND: tl.constexpr) -> tl.tensor:
    return pool_rows(values, KIND)


@triton.jit
def reduce_by_modulus(
    values: tl.tensor, _: tl.constexpr, context: Context, OPTION: tl.constexpr
) -> tl.tensor:
    """For emulation, where the first batch axis selects the modulus."""
    return residues_of(values, context.tile.batch[0])


@triton.jit
def cast_result(
    values: tl.tensor, _: tl.constexpr, context: Context, DTYPE: tl.constexpr
) -> tl.tensor:
    return cast(values, DTYPE)


@triton.jit
def cast_result_to_packed(
    values: tl.tensor, _: tl.constexpr, context: Context, PACKING: tl.constexpr
) -> tl.tensor:
    return cast_to_packed(values, PACKING)
