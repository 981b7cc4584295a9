"""The tiles that the Hopper loop offers to the tuner."""

import dataclasses

from tritongemm.core.problem import Problem
from tritongemm.core.rounding import ceil_div
from tritongemm.core.tile_config import TileConfig
from tritongemm.kernels.gemm import integer_mma, tiling
from tritongemm.kernels.gemm.sm90_wgmma.resources import ASM_LINE_BYTES

# height, width, bytes of K, warps, stages
_TILES: tuple[tiling.TileRow, ...] = (
    (128, 256, 128, 8, 4),
    (256, 128, 128, 8, 4),
    (128, 320, 64, 8, 7),
    (192, 256, 64, 8, 7),
    (192, 192, 128, 8, 4),
    (192, 128, 128, 8, 5),
    (192, 96, 128, 8, 6),
    (128, 192, 128, 8, 5),
    (128, 96, 128, 8, 7),
    (64, 96, 256, 4, 5),
    (256, 64, 128, 8, 5),
    (128, 128, 128, 8, 6),
    (128, 128, 128, 4, 6),
    (128, 64, 256, 8, 4),
    (128, 64, 128, 8, 8),
    (64, 128, 256, 4, 4),
    (64, 128, 128, 4, 8),
    (64, 64, 256, 4, 6),
    (64, 32, 256, 4, 8),
)
# A filter of bits is a few hundred bytes long, and long steps would run far past its end.
_CONVOLUTION_TILES: tuple[tiling.TileRow, ...] = tuple(
    (height, width, k_bytes, warps, 512 // k_bytes)
    for height, width, warps in [
        (128, 256, 8),
        (256, 128, 8),
        (128, 128, 8),
        (256, 64, 8),
        (64, 64, 4),
    ]
    for k_bytes in (128, 64, 32)
    if height * k_bytes <= 2**14
)
# Beside 256 columns, a third warpgroup has no registers for a whole block's sums.
_SEARCH_TILES = (*(row for row in _TILES if row[:2] != (192, 256)), (64, 256, 128, 4, 5))

# By height, width and warps: each form's teams and cluster. Any other tile has one of each.
_FORMS = {
    **dict.fromkeys([(128, 256, 8), (256, 128, 8), (192, 192, 8), (128, 192, 8)], ((1, 1), (1, 2))),
    (128, 320, 8): ((1, 2),),
    (128, 128, 4): ((2, 1), (2, 2)),
}


def tiles(problem: Problem) -> list[tiling.TileRow]:
    rows = _CONVOLUTION_TILES if problem.conv else _SEARCH_TILES if problem.best_of else _TILES
    if integer_mma.needs_inline_asm(problem):  # the same bytes in flight, in shorter lines
        shortened = [
            (m, n, min(k, ASM_LINE_BYTES), w, s * ceil_div(k, ASM_LINE_BYTES))
            for m, n, k, w, s in rows
        ]
        rows = tuple(dict.fromkeys(shortened))
    return tiling.in_elements(rows, integer_mma.operand_bits(problem))


def forms(tile: TileConfig) -> list[TileConfig]:
    listed = _FORMS.get((tile.height, tile.width, tile.num_warps), ((1, 1),))
    return [dataclasses.replace(tile, teams=teams, cluster=cluster) for teams, cluster in listed]
