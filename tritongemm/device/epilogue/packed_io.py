"""Stores and loads packed values in the epilogue, under Triton's layouts and Gluon's.

The values lie in registers as the MMA left them. Unlike `subbyte/int8x4.py`, this works in that
layout, and does not go through shared memory.
"""

import triton
import triton.language as tl

from tritongemm.device.scheduler import Tile
from tritongemm.device.views import View, addresses, positions, with_plane

PACKED_SUBTILE_N = tl.constexpr(32)  # columns that fill whole words of any packed type


@triton.jit
def _nibble_shift(place: tl.tensor) -> tl.tensor:
    return place % 4 * 8 + place // 16 * 4


@triton.jit
def _store_words(
    words: tl.tensor, out: View, batch: tl.tuple, tile: Tile, COUNT: tl.constexpr
) -> None:
    """Stores the first COUNT words of each row."""
    rows, columns = positions(tile.row, tile.column // out.packing.per_word, words)
    end = tl.cdiv(tile.n, out.packing.per_word)
    pointers, mask = addresses(out, batch, rows, columns, tile.m, end)
    if words.shape[1] > COUNT:
        mask &= positions(0, 0, words)[1] < COUNT
    tl.store(pointers, words, mask)


@triton.jit
def _transpose_pairs(words: tl.tensor) -> tl.tensor:
    """In each byte, pair of bits j of a row's word i trades places with pair i of word j."""
    words = words.to(tl.uint32)
    lane = tl.broadcast(positions(0, 0, words)[1], words)[0]
    for step in tl.static_range(1, 3):
        is_first = lane & step == 0
        theirs = tl.gather(words, lane ^ step, 1)
        turn = tl.where(is_first, 2 * step, 32 - 2 * step).to(tl.uint32)
        kept = (0x33333333 if step == 1 else 0x0F0F0F0F) << tl.where(is_first, 0, 2 * step)
        words = words & kept | (theirs << turn | theirs >> 32 - turn) & ~kept
    return words.to(tl.int32)


@triton.jit
def _store_planes(values: tl.tensor, out: View, tile: Tile) -> None:
    """An MMA's lane has two of every eight columns, which are a pair of bits in each byte.

    It gathers its pairs of up to four words in one, and so shuffles once for all of them.
    """
    DTYPE: tl.constexpr = out.packing.dtype
    PLANES: tl.constexpr = DTYPE.bits
    ROWS: tl.constexpr = values.shape[0]
    WORDS: tl.constexpr = values.shape[1] // PACKED_SUBTILE_N
    codes = (values - DTYPE.min) >> DTYPE.step // 2
    codes <<= positions(0, 0, codes)[1] % PACKED_SUBTILE_N // 8 * 8
    per_byte = tl.sum(codes.reshape(ROWS, WORDS, 4, 8), 2).reshape(ROWS, WORDS * 8)
    for plane in tl.static_range(PLANES):
        two_planes = per_byte if PLANES <= 2 else per_byte >> plane // 2 * 2 & 0x03030303
        two_planes <<= positions(0, 0, per_byte)[1] // 8 * 2
        bits = tl.sum(two_planes.reshape(ROWS, WORDS, 8), 1) >> plane % 2 & 0x55555555
        pairs = tl.sum((bits << positions(0, 0, bits)[1] % 2).reshape(ROWS, 4, 2), 2)
        if WORDS == 1:
            words = tl.sum(pairs << 2 * positions(0, 0, pairs)[1], 1, keep_dims=True)
        else:
            words = _transpose_pairs(pairs)
        _store_words(words, out, with_plane(tile.batch, plane), tile, WORDS)


@triton.jit
def store_packed(values: tl.tensor, out: View, tile: Tile) -> None:
    """Packs and stores a subtile. `row_sums.py` later clears the bits past column N."""
    if out.packing.order == "planes":
        _store_planes(values, out, tile)
    else:
        fields = (values & 0xF) << _nibble_shift(positions(0, 0, values)[1])
        words = tl.sum(tl.sum(fields.reshape(values.shape[0], 2, 4, 4), 1), 2)
        _store_words(words, out, tile.batch, tile, 4)


@triton.jit
def load_values(view: View, tile: Tile, rows: tl.tensor, like: tl.tensor) -> tl.tensor:
    """Loads these rows in the subtile's columns. A packed view's values come as int32."""
    offsets = positions(0, 0, like)[1]
    columns = tile.column + offsets
    if view.packing == 0:
        pointers, mask = addresses(view, tile.batch, rows, columns, tile.m, tile.n)
        return tl.load(pointers, mask)
    else:
        DTYPE: tl.constexpr = view.packing.dtype
        count = tl.cdiv(tile.n, view.packing.per_word)
        if like.shape[1] < PACKED_SUBTILE_N:
            offsets += (tile.column % PACKED_SUBTILE_N).to(tl.int32)
        place = offsets % PACKED_SUBTILE_N
        if view.packing.order == "planes":
            first = tl.broadcast(tile.column, rows)[0]
            word = (first if like.shape[1] <= PACKED_SUBTILE_N else columns) // PACKED_SUBTILE_N
            codes = 0
            PLANES: tl.constexpr = DTYPE.bits
            for plane in tl.static_range(PLANES):
                batch = with_plane(tile.batch, plane)
                pointers, mask = addresses(view, batch, rows, word, tile.m, count)
                codes |= (tl.load(pointers, mask) >> place & 1) << plane
            return DTYPE.min + DTYPE.step * codes
        else:
            word = columns // PACKED_SUBTILE_N * 4 + place % 16 // 4
            pointers, mask = addresses(view, tile.batch, rows, word, tile.m, count)
            nibbles = tl.load(pointers, mask) >> _nibble_shift(place) & 0xF
            return (nibbles ^ DTYPE.sign_bit) + DTYPE.min
