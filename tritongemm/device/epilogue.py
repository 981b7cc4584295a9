"""The epilogue, which every loop and the split-K sum end in.

It makes no tensors of its own, so it runs under Triton's layouts and under Gluon's.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tritongemm.device.activations import activate
from tritongemm.device.casts import cast, cast_to_packed
from tritongemm.device.indexing import Index, follow
from tritongemm.device.planes import Encoding
from tritongemm.device.ptx import prefetch
from tritongemm.device.scheduler import Tile
from tritongemm.device.views import View, addresses, with_plane

PACKED_STRIP = tl.constexpr(32)  # columns that fill whole words of any packed result


class Epilogue(NamedTuple):
    a_scale: View | None
    b_scale: View | None
    bias: View | None
    c: View | None
    a_sums: View | None
    b_sums: View | None
    out_rows: Index | None
    out_columns: Index | None
    encoding: Encoding | None
    scaled: tl.constexpr
    scales_bias: tl.constexpr  # a_scale comes after the bias
    adds: tl.constexpr  # to what the result holds, atomically
    activation: tl.constexpr
    dtype: tl.constexpr
    out_dtype: tl.constexpr
    packing: tl.constexpr  # the result's


class Scalars(NamedTuple):
    alpha: tl.tensor
    beta: tl.tensor


class Target(NamedTuple):
    """Stands for a TMA descriptor or a `View`: a kernel's annotations cannot be unions."""


class Output(NamedTuple):
    """Where a TMA loop writes: to a descriptor or, if `matrices` is None, to a view."""

    target: Target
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
def _load(
    term: View, tile: Tile, rows: tl.tensor, columns: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    pointers, mask = addresses(term, tile.batch, rows, columns, tile.m, tile.n)
    return tl.load(pointers, mask).to(DTYPE)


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
    _prefetch(epilogue.b_sums, tile, rows, columns)


@triton.jit
def _decode(
    values: tl.tensor,
    encoding: Encoding,
    epilogue: Epilogue,
    tile: Tile,
    rows: tl.tensor,
    columns: tl.tensor,
) -> tl.tensor:
    """From a product of codes to one of values."""
    shift = encoding.constant
    if epilogue.a_sums is not None:
        shift += encoding.b_min * _load(epilogue.a_sums, tile, rows, columns, tl.int32)
    values = values * encoding.steps + shift
    if epilogue.b_sums is not None:
        values += encoding.a_min * _load(epilogue.b_sums, tile, rows, columns, tl.int32)
    return values


@triton.jit
def _destinations(
    view: View, epilogue: Epilogue, tile: Tile, rows: tl.tensor, columns: tl.tensor
) -> tl.tuple:
    """`addresses` in the result or in c, of the places that these elements go to."""
    rows, m = follow(epilogue.out_rows, rows, tile.m)
    columns, n = follow(epilogue.out_columns, columns, tile.n)
    return addresses(view, tile.batch, rows, columns, m, n)


@triton.jit
def finish(
    values: tl.tensor,
    epilogue: Epilogue,
    scalars: Scalars,
    tile: Tile,
    rows: tl.tensor,
    columns: tl.tensor,
) -> tl.tensor:
    """cast(activation(alpha * a_scale * values * b_scale + bias + beta * c))"""
    DTYPE: tl.constexpr = epilogue.dtype
    if epilogue.encoding is not None:
        values = _decode(values, epilogue.encoding, epilogue, tile, rows, columns)
    values = values.to(DTYPE)
    if epilogue.scaled:
        values *= scalars.alpha.to(DTYPE)
    if epilogue.a_scale is not None and not epilogue.scales_bias:
        values *= _load(epilogue.a_scale, tile, rows, columns, DTYPE)
    if epilogue.b_scale is not None:
        values *= _load(epilogue.b_scale, tile, rows, columns, DTYPE)
    if epilogue.bias is not None:
        values += _load(epilogue.bias, tile, rows, columns, DTYPE)
    if epilogue.scales_bias:
        values *= _load(epilogue.a_scale, tile, rows, columns, DTYPE)
    if epilogue.c is not None:
        pointers, mask = _destinations(epilogue.c, epilogue, tile, rows, columns)
        values += scalars.beta.to(DTYPE) * tl.load(pointers, mask).to(DTYPE)
    values = activate(values, epilogue.activation)
    if epilogue.packing is None:
        return cast(values, epilogue.out_dtype)
    else:
        return cast_to_packed(values, epilogue.packing)


@triton.jit
def _store_packed(
    values: tl.tensor, out: View, tile: Tile, rows: tl.tensor, columns: tl.tensor
) -> None:
    """A strip's row becomes one word for each bit of the type. Bits past N are left to clear."""
    DTYPE: tl.constexpr = out.packing.dtype
    tl.static_assert(values.shape[1] == PACKED_STRIP)
    place = (columns % PACKED_STRIP).to(tl.int32)
    first = tl.min(columns, 1, keep_dims=True) // out.packing.per_word
    count = tl.cdiv(tile.n, out.packing.per_word)
    WORDS: tl.constexpr = DTYPE.bits
    for i in tl.static_range(WORDS):
        if out.packing.order == "planes":
            fields = ((values - DTYPE.min) >> (i + DTYPE.step // 2) & 1) << place
            pointers, mask = addresses(out, with_plane(tile.batch, i), rows, first, tile.m, count)
        else:
            fields = (values & 0xF) << (place % 4 * 8 + place // 16 * 4)
            fields = tl.where(place % 16 // 4 == i, fields, 0)
            pointers, mask = addresses(out, tile.batch, rows, first + i, tile.m, count)
        tl.store(pointers, tl.sum(fields, 1, keep_dims=True), mask)


@triton.jit
def put(values: tl.tensor, pointers: tl.tensor, mask: tl.tensor, ADDS: tl.constexpr) -> None:
    if ADDS:
        tl.atomic_add(pointers, values, mask, sem="relaxed")
    else:
        tl.store(pointers, values, mask)


@triton.jit
def store(
    values: tl.tensor,
    out: View,
    epilogue: Epilogue,
    tile: Tile,
    rows: tl.tensor,
    columns: tl.tensor,
) -> None:
    if epilogue.packing is None:
        pointers, mask = _destinations(out, epilogue, tile, rows, columns)
        put(values, pointers, mask, epilogue.adds)
    else:
        _store_packed(values, out, tile, rows, columns)


@triton.jit
def finish_and_store(
    values: tl.tensor,
    out: View,
    epilogue: Epilogue,
    scalars: Scalars,
    tile: Tile,
    rows: tl.tensor,
    columns: tl.tensor,
) -> None:
    values = finish(values, epilogue, scalars, tile, rows, columns)
    store(values, out, epilogue, tile, rows, columns)
