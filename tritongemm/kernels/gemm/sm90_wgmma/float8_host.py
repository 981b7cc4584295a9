"""The host's part of float8 in the Hopper kernel: the promotion, and where block scales lie."""

import torch

from tritongemm.core.layout import VECTOR_BYTES, Layout, Quantization
from tritongemm.core.problem import Problem
from tritongemm.core.rounding import next_power_of_2, round_up
from tritongemm.core.tile_config import TileConfig
from tritongemm.device.ptx.wgmma import Promotion
from tritongemm.kernels.convert.repack import aligned_layout
from tritongemm.kernels.gemm.sm90_wgmma import resources
from tritongemm.kernels.gemm.sm90_wgmma.pipeline import ScaleTraits


def _second_offset(problem: Problem, tile: TileConfig) -> int:
    """Where the scales of the MMA's B start in a line. Those of its A come first."""
    _, count = resources.scale_slots(problem, tile)[tile.swap]
    return round_up(4 * count, VECTOR_BYTES)


def scale_traits(problem: Problem, tile: TileConfig) -> list[ScaleTraits | None]:
    """Those of a and of b."""
    slots = resources.scale_slots(problem, tile)
    offsets = (0, _second_offset(problem, tile))[:: -1 if tile.swap else 1]
    return [
        ScaleTraits(run=run, count=count, slots=next_power_of_2(count), offset=at) if run else None
        for (run, count), at in zip(slots, offsets, strict=True)
    ]


def promotion(problem: Problem, tile: TileConfig) -> Promotion | None:
    if not (depth := problem.promotion_depth):
        return None
    (a_run, _), (b_run, _) = resources.scale_slots(problem, tile)[:: -1 if tile.swap else 1]
    return Promotion(
        depth=depth,
        columns=resources.promoted_columns(problem, tile),
        a_run=a_run,
        b_run=b_run,
        b_offset=_second_offset(problem, tile),
        line_bytes=resources.scale_bytes(problem, tile) * depth // tile.block_k,
        consumers=resources.count_warpgroups(tile),
    )


def scales_as_read(problem: Problem, operand: Layout, given: Quantization) -> Quantization:
    """`copy_words` takes float32, with a pitch that fits 32 bits.

    Scales that lie along K take a cache line each, and slow the main loop by some 5%. In a large
    GEMM that is more than a copy costs.
    """
    is_large = min(problem.m, problem.n) > 1024 and not problem.is_gather_scatter

    def readable(scales: Layout) -> Layout:
        is_slow = is_large and given.block_rows == 1 and scales.row_stride > 1
        if scales.dtype == torch.float32 and scales.row_stride < 2**29 and not is_slow:
            return scales
        floats = scales._replace(dtype=torch.float32)
        return aligned_layout(floats.transposed, problem.batch).transposed

    return given.map(readable)
