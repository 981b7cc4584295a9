"""Works out each TMA load's address in shared memory, for a cluster's inline asm.

Gluon does not give addresses, so this repeats the rule of Triton's allocator. Tests compare the
two.
"""

import functools
from collections.abc import Iterator

from tritongemm.core.layout import Layout
from tritongemm.core.problem import Problem
from tritongemm.core.tile_config import TileConfig
from tritongemm.kernels.common.tensor_map import TensorMap
from tritongemm.kernels.gemm import integer_mma, tiling
from tritongemm.kernels.gemm.sm90_wgmma import resources
from tritongemm.kernels.gemm.sm90_wgmma.multicast import Box, Multicast

SPARE_WARPS = (1, 2)  # these pad the producer's warpgroup, and only join `cluster_sync`

# The descriptors among the kernel's parameters. Each is followed by three sizes and three strides.
_A, _B, _EXTRA = (f"wgmma_gemm_param_{index}" for index in (0, 7, 14))


def stage_offsets(problem: Problem, tile: TileConfig) -> list[int]:
    """Where the stages of A and of B's panels start. Triton places the largest allocation first."""
    sides = [side for side in (tile.height, tile.block_n, tile.extra_n) if side]
    sizes = [tile.num_stages * side * resources.line_bytes(problem, tile) for side in sides]
    warpgroups = resources.count_consumers(tile)
    buffers = resources.epilogue_buffer_bytes(problem, tile, resources.count_buffers(problem, tile))
    sizes += [buffers // warpgroups] * warpgroups
    order = sorted(range(len(sizes)), key=lambda i: -sizes[i])
    return [sum(sizes[ahead] for ahead in order[: order.index(i)]) for i in range(len(sides))]


def _boxes(
    problem: Problem, tile: TileConfig, operand: Layout, side: int, rows: int, first: Box
) -> Iterator[Box]:
    """The boxes of `side` rows, in blocks of `rows`. A box is at most as wide as its swizzle."""
    tensor_map = TensorMap.of(operand, problem.batch, rows, tile.block_k)
    (_, lines, length), size = tensor_map.block, operand.dtype.itemsize
    for row in range(0, side, rows):
        for cut in range(0, length, resources.ASM_LINE_BYTES // size):
            outer, depth = (row + cut, 0) if tensor_map.transposed else (row, cut)
            start = first.start + row * resources.line_bytes(problem, tile) + cut * size * lines
            yield first._replace(outer=first.outer + outer, depth=depth, start=start)


def loads(problem: Problem, tile: TileConfig) -> Multicast:
    """The boxes that fill the buffers of `pipeline.py`."""
    line, stage = resources.line_bytes(problem, tile), tiling.stage_bytes(problem, tile)
    of_a, of_b = (functools.partial(_boxes, problem, tile, x) for x in (problem.a, problem.b))
    if integer_mma.needs_inline_asm(problem):
        rows = resources.asm_block_lines(tile)
        a = [*of_a(tile.height, rows, Box(_A, 0, 0, tile.width * line, stage))]
        b = [*of_b(tile.width, rows, Box(_B, 0, 0, 0, stage))]
    else:
        a_start, b_start, *extra_start = stage_offsets(problem, tile)
        rows = resources.warpgroup_rows(tile)
        a = [*of_a(tile.height, rows, Box(_A, 0, 0, a_start, tile.height * line))]
        b = [*of_b(tile.block_n, tile.block_n, Box(_B, 0, 0, b_start, tile.block_n * line))]
        if extra := tile.extra_n:
            b += of_b(extra, extra, Box(_EXTRA, tile.block_n, 0, extra_start.pop(), extra * line))
    return Multicast(tuple(a), tuple(b), stage, problem.a.per_element)
