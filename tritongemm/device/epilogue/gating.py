"""Gated results: which of b's rows a tile multiplies, and how the epilogue pairs their columns.

A gate and its partner must meet in one thread, with the weights left as they lie.

- Interleaved, they are neighbours, and an MMA gives each thread two neighbouring columns.
- In halves, they lie N/2 apart. So a tile loads b in runs, from each half in turn, and every
  epilogue subtile is a run of gates followed by their partners.

Either way, column j of the product's tiles becomes column j // 2 of the result.
"""

import triton
import triton.language as tl

from tritongemm.device.epilogue.layouts import exchange
from tritongemm.device.scheduler import Tile, resized
from tritongemm.device.views import round_down


@triton.jit
def rows_of_b(
    tile: Tile, places: tl.tensor, RUN: tl.constexpr, VECTOR: tl.constexpr = 1
) -> tl.tensor:
    """The product's column at each of these places in the tile. RUN is 0 unless in halves.

    Past the last gate come the first partners, whose results are never stored. VECTOR says
    that N/2 is a multiple of so many rows.
    """
    if RUN == 0:
        return tile.column + places
    else:
        first, half = tile.column // (2 * RUN) * RUN, round_down(tile.n // 2, VECTOR)
        return first + places // (2 * RUN) * RUN + places % RUN + places // RUN % 2 * half


@triton.jit
def result_tile(tile: Tile, GATED: tl.constexpr) -> Tile:
    """The same tile, in the result's columns."""
    if GATED is None:
        return tile
    else:
        return resized(tile, tile.row, tile.column // 2, tile.m, tile.n // 2)


@triton.jit
def split_pairs(values: tl.tensor, GATED: tl.constexpr) -> tl.tuple:
    """A subtile's gates and their partners. Only with swap-AB does it move data between lanes."""
    ROWS: tl.constexpr = values.shape[0]
    WIDTH: tl.constexpr = values.shape[1] // 2
    if GATED == "halves":
        pairs = values.reshape(ROWS, 2, WIDTH).permute(0, 2, 1)
    else:
        pairs = values.reshape(ROWS, WIDTH, 2)
    return exchange(pairs, [0, 0, 1], None).split()


@triton.jit
def interleaved(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return tl.join(gate, up).reshape(gate.shape[0], 2 * gate.shape[1])
