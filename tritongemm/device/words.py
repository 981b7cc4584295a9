"""Packed values, to and from the words that hold them, under Triton's layouts and Gluon's.

An epilogue's values lie as the MMA left them, so unlike `quads.py` this moves none between threads.
"""

import triton
import triton.language as tl

from tritongemm.device.scheduler import Tile
from tritongemm.device.views import View, addresses, positions, with_plane

PACKED_STRIP = tl.constexpr(32)  # columns that fill whole words of any packed type


@triton.jit
def _nibble_shift(place: tl.tensor) -> tl.tensor:
    return place % 4 * 8 + place // 16 * 4


@triton.jit
def _store_words(words: tl.tensor, out: View, batch: tl.tuple, tile: Tile) -> None:
    rows, columns = positions(tile.row, tile.column // PACKED_STRIP * words.shape[1], words)
    count = tl.cdiv(tile.n, out.packing.per_word)
    pointers, mask = addresses(out, batch, rows, columns, tile.m, count)
    tl.store(pointers, words, mask)


@triton.jit
def store_packed(values: tl.tensor, out: View, tile: Tile) -> None:
    """A strip's row becomes one word for each bit of the type. Bits past N are left to clear."""
    DTYPE: tl.constexpr = out.packing.dtype
    ROWS: tl.constexpr = values.shape[0]
    tl.static_assert(values.shape[1] == PACKED_STRIP)
    place = positions(0, 0, values)[1]
    if out.packing.order == "planes":
        # A lane has every eighth column. As the bytes of one word, four of them share each step.
        codes = (values - DTYPE.min) >> DTYPE.step // 2
        quads = tl.sum((codes << place // 8 * 8).reshape(ROWS, 4, 8), 1)
        bit = positions(0, 0, quads)[1]
        PLANES: tl.constexpr = DTYPE.bits
        for plane in tl.static_range(PLANES):
            words = tl.sum((quads >> plane & 0x01010101) << bit, 1, keep_dims=True)
            _store_words(words, out, with_plane(tile.batch, plane), tile)
    else:
        fields = ((values & 0xF) << _nibble_shift(place)).reshape(ROWS, 2, 4, 4)
        _store_words(tl.sum(tl.sum(fields, 1), 2), out, tile.batch, tile)


@triton.jit
def load_values(view: View, tile: Tile, rows: tl.tensor, like: tl.tensor) -> tl.tensor:
    """These rows' elements in the strip's columns. Those of a packed view come as int32."""
    offsets = positions(0, 0, like)[1]
    columns = tile.column + offsets
    if view.packing == 0:
        pointers, mask = addresses(view, tile.batch, rows, columns, tile.m, tile.n)
        return tl.load(pointers, mask)
    else:
        DTYPE: tl.constexpr = view.packing.dtype
        count = tl.cdiv(tile.n, view.packing.per_word)
        if like.shape[1] < PACKED_STRIP:
            offsets += (tile.column % PACKED_STRIP).to(tl.int32)
        place = offsets % PACKED_STRIP
        if view.packing.order == "planes":
            first = tl.broadcast(tile.column, rows)[0]
            word = (first if like.shape[1] <= PACKED_STRIP else columns) // PACKED_STRIP
            codes = 0
            PLANES: tl.constexpr = DTYPE.bits
            for plane in tl.static_range(PLANES):
                batch = with_plane(tile.batch, plane)
                pointers, mask = addresses(view, batch, rows, word, tile.m, count)
                codes |= (tl.load(pointers, mask) >> place & 1) << plane
            return DTYPE.min + DTYPE.step * codes
        else:
            word = columns // PACKED_STRIP * 4 + place % 16 // 4
            pointers, mask = addresses(view, tile.batch, rows, word, tile.m, count)
            nibbles = tl.load(pointers, mask) >> _nibble_shift(place) & 0xF
            return (nibbles ^ DTYPE.sign_bit) + DTYPE.min
