"""Works out what a cluster's inline asm needs and Gluon does not give: each load's addresses."""

import functools
from collections.abc import Iterator

from tritongemm.core.layout import Layout
from tritongemm.core.problem import Problem
from tritongemm.core.tile_config import TileConfig
from tritongemm.kernels.common.binding import TensorMap
from tritongemm.kernels.gemm import integer_mma, tiling
from tritongemm.kernels.gemm.sm90_wgmma import resources as budget
from tritongemm.kernels.gemm.sm90_wgmma.multicast import Box, Loads

SPARE_WARPS = (1, 2)  # beside the filler, in its warpgroup

# The descriptors among the kernel's parameters. Each is followed by three sizes and three strides.
_A, _B, _EXTRA = (f"wgmma_gemm_param_{index}" for index in (0, 7, 14))


def ring_offsets(problem: Problem, tile: TileConfig) -> list[int]:
    """Of the stages of a, and of b's panels. Triton lays allocations out from the largest down."""
    sides = [side for side in (tile.height, tile.block_n, tile.extra_n) if side]
    sizes = [tile.num_stages * side * budget.line_bytes(problem, tile) for side in sides]
    warpgroups = budget.count_seats(tile)
    outboxes = budget.outbox_bytes(problem, tile, budget.count_buffers(problem, tile))
    sizes += [outboxes // warpgroups] * warpgroups
    order = sorted(range(len(sizes)), key=lambda i: -sizes[i])
    return [sum(sizes[ahead] for ahead in order[: order.index(i)]) for i in range(len(sides))]


def _boxes(
    problem: Problem, tile: TileConfig, operand: Layout, side: int, rows: int, first: Box
) -> Iterator[Box]:
    """Of `side` rows in blocks of `rows`. A block's lines are cut to the width of their swizzle."""
    tensor_map = TensorMap.of(operand, problem.batch, rows, tile.block_k)
    (_, lines, length), size = tensor_map.block, operand.dtype.itemsize
    for row in range(0, side, rows):
        for cut in range(0, length, budget.ASM_LINE_BYTES // size):
            outer, depth = (row + cut, 0) if tensor_map.transposed else (row, cut)
            start = first.start + row * budget.line_bytes(problem, tile) + cut * size * lines
            yield first._replace(outer=first.outer + outer, depth=depth, start=start)


def loads(problem: Problem, tile: TileConfig) -> Loads:
    """Into the blocks as `device.ring` has them."""
    line, stage = budget.line_bytes(problem, tile), tiling.stage_bytes(problem, tile)
    of_a, of_b = (functools.partial(_boxes, problem, tile, x) for x in (problem.a, problem.b))
    if integer_mma.needs_inline_asm(problem):
        rows = budget.asm_block_lines(tile)
        a = [*of_a(tile.height, rows, Box(_A, 0, 0, tile.width * line, stage))]
        b = [*of_b(tile.width, rows, Box(_B, 0, 0, 0, stage))]
    else:
        starts, rows = ring_offsets(problem, tile), budget.warpgroup_rows(tile)
        a = [*of_a(tile.height, rows, Box(_A, 0, 0, starts[0], tile.height * line))]
        b = [*of_b(tile.block_n, tile.block_n, Box(_B, 0, 0, starts[1], tile.block_n * line))]
        if extra := tile.extra_n:
            b += of_b(extra, extra, Box(_EXTRA, tile.block_n, 0, starts[2], extra * line))
    return Loads(tuple(a), tuple(b), stage, problem.a.per_element)
