"""Stores the epilogue's values through pointers: dense, scattered, atomic, packed or mirrored."""

import triton
import triton.language as tl

from tritongemm.device.epilogue.apply import Epilogue, Scalars, apply_epilogue, split_subtiles
from tritongemm.device.epilogue.gating import result_tile
from tritongemm.device.epilogue.packed_io import store_packed
from tritongemm.device.epilogue.triangle import (
    half_of,
    in_half,
    is_filled,
    meets_diagonal,
    reaches_triangle,
)
from tritongemm.device.im2col import count_pools
from tritongemm.device.indexing import gather_index
from tritongemm.device.scheduler import Tile, part_at, resized
from tritongemm.device.views import View, addresses, offset_of, positions


@triton.jit
def destinations(view: View, epilogue: Epilogue, tile: Tile, like: tl.tensor) -> tl.tuple:
    """`addresses` in the result, or in c, of the places that this subtile goes to."""
    # Counted from the corner, a thread's columns lie at constant offsets from one address.
    corner = tile.column if epilogue.out_columns is None else 0
    rows, columns = positions(tile.row, tile.column - corner, like)
    rows, m = gather_index(epilogue.out_rows, rows, tile.m)
    columns, n = gather_index(epilogue.out_columns, columns, tile.n - corner)
    pointers, mask = addresses(view, tile.batch, rows, columns, m, n)
    return pointers + offset_of(view, 0, corner), mask


@triton.jit
def store_or_add(
    values: tl.tensor, pointers: tl.tensor, mask: tl.tensor, ATOMIC_ADD: tl.constexpr
) -> None:
    if ATOMIC_ADD:
        tl.atomic_add(pointers, values, mask, sem="relaxed")
    else:
        tl.store(pointers, values, mask)


@triton.jit
def store_subtile(values: tl.tensor, out: View, epilogue: Epilogue, tile: Tile) -> None:
    tile = result_tile(tile, epilogue.traits.gated)
    if epilogue.traits.pooled:
        tile = resized(tile, tile.row // 4, tile.column, count_pools(epilogue.im2col), tile.n)
    if epilogue.traits.keeps_best:
        WIDTH: tl.constexpr = values.shape[1]
        tile = resized(tile, tile.row, tile.column // WIDTH, tile.m, tl.cdiv(tile.n, WIDTH))
        # With `keep_dims`, an MMA's layout would store each value once for every column it had.
        values = tl.min(values.reshape(values.shape[0], 1, WIDTH), 2)
    if epilogue.traits.packing is None:
        pointers, mask = destinations(out, epilogue, tile, values)
        store_or_add(values, pointers, mask, epilogue.traits.atomic_add)
    else:
        store_packed(values, out, tile)


@triton.jit
def store_half(
    values: tl.tensor, out: View, epilogue: Epilogue, tile: Tile, on_diagonal: tl.tensor,
    UPPER: tl.constexpr,
) -> None:  # fmt: skip
    """Stores what `half_of` gave. Only the vectors that the diagonal cuts go one by one."""
    FILL: tl.constexpr = epilogue.traits.fill
    pointers, mask = destinations(out, epilogue, tile, values)
    is_whole = in_half(tile, values, out.column_run, FILL, UPPER)
    tl.store(pointers, values, mask & is_whole)
    if out.column_run > 1 and on_diagonal:
        tl.store(pointers, values, mask & in_half(tile, values, 1, FILL, UPPER) & ~is_whole)


@triton.jit
def _write_halves(
    acc: tl.tensor, out: View, epilogue: Epilogue, scalars: Scalars, tile: Tile
) -> None:
    for upper in tl.static_range(2):
        if is_filled(epilogue.traits.fill, upper):
            values, half = half_of(acc, tile, epilogue.traits.skew, upper)
            values = apply_epilogue(values, epilogue, scalars, half)
            store_half(values, out, epilogue, half, meets_diagonal(tile, acc.shape[1]), upper)


@triton.jit
def apply_epilogue_and_store(
    values: tl.tensor, out: View, epilogue: Epilogue, scalars: Scalars, tile: Tile,
    SUBTILE_N: tl.constexpr,
) -> None:  # fmt: skip
    """The whole epilogue of one tile, a subtile at a time."""
    subtiles = split_subtiles(values, SUBTILE_N)
    for i in tl.static_range(len(subtiles)):
        part = part_at(tile, 0, i * SUBTILE_N)
        if epilogue.traits.fill is None:
            store_subtile(apply_epilogue(subtiles[i], epilogue, scalars, part), out, epilogue, part)
        elif reaches_triangle(part, values.shape[0]):
            _write_halves(subtiles[i], out, epilogue, scalars, part)
