"""The epilogue, which every loop and the split-K sum end in.

It takes a strip of values and the `Tile` of that strip, under Triton's layouts or under Gluon's.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tritongemm.device.epilogue.activations import activate
from tritongemm.device.epilogue.binary_metrics import WORST_KEY, key_of, score
from tritongemm.device.epilogue.casts import cast, cast_to_packed
from tritongemm.device.epilogue.packed_io import load_values, store_packed
from tritongemm.device.im2col import Im2col, count_pools, pixel_at, pool_rows, unpooled
from tritongemm.device.indexing import Index, gather_index
from tritongemm.device.modular import residues_of
from tritongemm.device.ptx.scalar import prefetch
from tritongemm.device.scheduler import Tile, part_at, resized
from tritongemm.device.subbyte.bit_planes import Encoding
from tritongemm.device.views import View, addresses, positions


class Epilogue(NamedTuple):
    a_scale: View | None
    b_scale: View | None
    bias: View | None
    c: View | None
    a_sums: View | None
    b_sums: View | None  # with a window, a row for each tap
    out_rows: Index | None
    out_columns: Index | None
    encoding: Encoding | None
    im2col: Im2col | None
    has_c: tl.constexpr  # Triton 3.6 cannot compare a packed view with None
    scaled: tl.constexpr
    scales_bias: tl.constexpr  # a_scale comes after the bias
    adds: tl.constexpr  # to what the result holds, atomically
    keeps_best: tl.constexpr  # of each row of a strip, as a key
    modular: tl.constexpr  # the first batch axis counts moduli
    activation: tl.constexpr
    pool: tl.constexpr  # of 2x2 pixels
    metric: tl.constexpr
    dtype: tl.constexpr
    out_dtype: tl.constexpr
    packing: tl.constexpr  # the result's


class Scalars(NamedTuple):
    alpha: tl.tensor
    beta: tl.tensor


class DescriptorOrView(NamedTuple):
    """Stands for a TMA descriptor or a `View`: a kernel's annotations cannot be unions."""


class Output(NamedTuple):
    """Where a TMA loop writes: to a descriptor or, if `matrices` is None, to a view."""

    target: DescriptorOrView
    matrices: tl.tuple | None
    epilogue: Epilogue
    scalars: Scalars
    strip: tl.constexpr


@triton.jit
def make_scalars(alpha: tl.tensor, beta: tl.tensor) -> Scalars:
    # The interpreter passes Python floats, which it would otherwise round to float32.
    return Scalars(alpha=tl.full((), alpha, tl.float64), beta=tl.full((), beta, tl.float64))


@triton.jit
def split_columns(values: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """Cut a tile into strips. A whole large tile through the epilogue would spill registers."""
    if values.shape[1] <= WIDTH:
        return (values,)
    else:
        halves = values.reshape(values.shape[0], 2, values.shape[1] // 2)
        left, right = halves.permute(0, 2, 1).split()
        return split_columns(left, WIDTH) + split_columns(right, WIDTH)


@triton.jit
def _load(term: View, tile: Tile, like: tl.tensor, OTHER: tl.constexpr = None) -> tl.tensor:
    rows, columns = positions(tile.row, tile.column, like)
    pointers, mask = addresses(term, tile.batch, rows, columns, tile.m, tile.n)
    return tl.load(pointers, mask, OTHER).to(like.dtype)


@triton.jit
def _prefetch(term: View, tile: Tile, rows: tl.tensor, columns: tl.tensor) -> None:
    if term is not None:
        prefetch(addresses(term, tile.batch, rows, columns, tile.m, tile.n)[0])


@triton.jit
def prefetch_vectors(epilogue: Epilogue, tile: Tile, rows: tl.tensor, columns: tl.tensor) -> None:
    """Bring the terms of these rows and columns near, or each strip would wait for L2 in turn."""
    rows, columns = tl.minimum(rows, tile.m - 1), tl.minimum(columns, tile.n - 1)
    _prefetch(epilogue.a_scale, tile, rows, columns)
    _prefetch(epilogue.b_scale, tile, rows, columns)
    _prefetch(epilogue.bias, tile, rows, columns)
    _prefetch(epilogue.a_sums, tile, rows, columns)
    if epilogue.im2col is None:
        _prefetch(epilogue.b_sums, tile, rows, columns)


@triton.jit
def _filter_sums(sums: View, im2col: Im2col, tile: Tile, like: tl.tensor) -> tl.tensor:
    """Over the taps that meet no padding."""
    rows, columns = positions(tile.row, tile.column, like)
    total = like * 0
    for tap in range(im2col.filter_height * im2col.filter_width):
        pointers, mask = addresses(sums, tile.batch, tap + 0 * columns, columns, tap + 1, tile.n)
        pixel, count = pixel_at(im2col, rows, tap)
        total += tl.where(pixel < count, tl.load(pointers, mask), 0)
    return total


@triton.jit
def _decode(values: tl.tensor, encoding: Encoding, epilogue: Epilogue, tile: Tile) -> tl.tensor:
    """From a product of codes to one of values."""
    shift = tl.cast(encoding.constant, values.dtype)
    if epilogue.a_sums is not None:
        shift += encoding.b_min * _load(epilogue.a_sums, tile, values)
    values = values * encoding.steps + shift
    if epilogue.b_sums is not None and epilogue.im2col is not None:
        values += encoding.a_min * _filter_sums(epilogue.b_sums, epilogue.im2col, tile, values)
    elif epilogue.b_sums is not None:
        values += encoding.a_min * _load(epilogue.b_sums, tile, values)
    return values


@triton.jit
def _scores(shared: tl.tensor, epilogue: Epilogue, tile: Tile) -> tl.tensor:
    """A column past the last has so many ones that it is nobody's best."""
    a_ones = 0 if epilogue.a_sums is None else _load(epilogue.a_sums, tile, shared)
    b_ones = _load(epilogue.b_sums, tile, shared, WORST_KEY)
    return score(shared, a_ones, b_ones, epilogue.metric, epilogue.dtype)


@triton.jit
def _destinations(view: View, epilogue: Epilogue, tile: Tile, like: tl.tensor) -> tl.tuple:
    """`addresses` in the result or in c, of the places that these elements go to."""
    rows, columns = positions(tile.row, tile.column, like)
    rows, m = gather_index(epilogue.out_rows, rows, tile.m)
    columns, n = gather_index(epilogue.out_columns, columns, tile.n)
    return addresses(view, tile.batch, rows, columns, m, n)


@triton.jit
def _load_c(epilogue: Epilogue, tile: Tile, like: tl.tensor) -> tl.tensor:
    if epilogue.im2col is None:
        pointers, mask = _destinations(epilogue.c, epilogue, tile, like)
        return tl.load(pointers, mask)
    else:
        rows, m = unpooled(epilogue.im2col, positions(tile.row, 0, like)[0], tile.m)
        return load_values(epilogue.c, resized(tile, 0, tile.column, m, tile.n), rows, like)


@triton.jit
def finish(values: tl.tensor, epilogue: Epilogue, scalars: Scalars, tile: Tile) -> tl.tensor:
    """cast(pool(activation(alpha * a_scale * values * b_scale + bias + beta * c)))"""
    DTYPE: tl.constexpr = epilogue.dtype
    if epilogue.metric is not None:
        values = _scores(values, epilogue, tile)
    elif epilogue.encoding is not None:
        values = _decode(values, epilogue.encoding, epilogue, tile)
    values = values.to(DTYPE)
    if epilogue.has_alpha:
        values *= scalars.alpha.to(DTYPE)
    if epilogue.a_scale is not None and not epilogue.scales_bias:
        values *= _load(epilogue.a_scale, tile, values)
    if epilogue.b_scale is not None:
        values *= _load(epilogue.b_scale, tile, values)
    if epilogue.bias is not None:
        values += _load(epilogue.bias, tile, values)
    if epilogue.scales_bias:
        values *= _load(epilogue.a_scale, tile, values)
    if epilogue.has_c:
        values += scalars.beta.to(DTYPE) * _load_c(epilogue, tile, values).to(DTYPE)
    values = activate(values, epilogue.activation)
    if epilogue.pool is not None:
        values = pool_rows(values, epilogue.pool)
    if epilogue.keeps_best:
        return key_of(values)
    elif epilogue.modular:
        return residues_of(values, tile.batch[0])
    elif epilogue.packing is None:
        return cast(values, epilogue.out_dtype)
    else:
        return cast_to_packed(values, epilogue.packing)


@triton.jit
def put(values: tl.tensor, pointers: tl.tensor, mask: tl.tensor, ADDS: tl.constexpr) -> None:
    if ADDS:
        tl.atomic_add(pointers, values, mask, sem="relaxed")
    else:
        tl.store(pointers, values, mask)


@triton.jit
def store(values: tl.tensor, out: View, epilogue: Epilogue, tile: Tile) -> None:
    if epilogue.pool is not None:
        tile = resized(tile, tile.row // 4, tile.column, count_pools(epilogue.im2col), tile.n)
    if epilogue.keeps_best:
        WIDTH: tl.constexpr = values.shape[1]
        tile = resized(tile, tile.row, tile.column // WIDTH, tile.m, tl.cdiv(tile.n, WIDTH))
        # With `keep_dims`, an MMA's layout would store each value once for every column it had.
        values = tl.min(values.reshape(values.shape[0], 1, WIDTH), 2)
    if epilogue.packing is None:
        pointers, mask = _destinations(out, epilogue, tile, values)
        put(values, pointers, mask, epilogue.atomic_add)
    else:
        store_packed(values, out, tile)


@triton.jit
def finish_and_store(
    values: tl.tensor, out: View, epilogue: Epilogue, scalars: Scalars, tile: Tile,
    STRIP: tl.constexpr,
) -> None:  # fmt: skip
    strips = split_columns(values, STRIP)
    for i in tl.static_range(len(strips)):
        strip = part_at(tile, 0, i * STRIP)
        store(finish(strips[i], epilogue, scalars, strip), out, epilogue, strip)
