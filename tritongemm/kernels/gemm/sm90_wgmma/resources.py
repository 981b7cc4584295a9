"""How a tile of the Hopper kernel spends an SM's warps, registers and shared memory."""

import math
from typing import NamedTuple

from tritongemm.autotune.rules import MAX_STAGES, ResourceNeeds
from tritongemm.core.hardware import WGMMA
from tritongemm.core.problem import Problem
from tritongemm.core.rounding import ceil_div
from tritongemm.core.tile_config import TileConfig
from tritongemm.device.pipeline import STATIC_BYTES
from tritongemm.kernels.common.tensor_map import tma_can_store
from tritongemm.kernels.gemm import integer_mma, tiling

ASM_LINE_BYTES = 128  # the widest swizzle
_BOOKKEEPING_BYTES = 2048  # barriers, and the arguments of the other warps
_MOST_ACCUMULATORS = 160  # in a thread that has 232 registers


class WarpRoles(NamedTuple):
    """How a program's warps share the SM's registers."""

    registers: int  # for each thread of a consumer
    helper_warps: tuple[int, ...]  # each consumer's store warps, if any, and then the producer
    helper_registers: int
    widest: int  # the MMA's largest N. ptxas refuses 256 in a program of 16 warps


# By the count of consumers, and whether there are store warps.
_ROLES = {
    (1, False): WarpRoles(232, (1,), 40, 256),
    (2, False): WarpRoles(232, (1,), 40, 256),
    (3, False): WarpRoles(160, (1,), 32, 128),
    (1, True): WarpRoles(232, (4, 1), 56, 256),
    (2, True): WarpRoles(216, (2, 2, 1), 40, 128),
}
# By whether a thread's accumulator takes over 64 registers. The producer keeps rows' addresses.
_GATHERING_ROLES = {True: WarpRoles(216, (4,), 72, 256), False: WarpRoles(168, (4,), 168, 256)}


def gathered(problem: Problem) -> tuple[bool, bool]:
    """Whether `cp.async` must load a, and b. TMA can neither gather nor stop at a group's end."""
    cut = problem.k_groups > 0
    return cut or bool(problem.indices.a or problem.conv), cut or bool(problem.indices.b)


def _tma_stores(problem: Problem) -> bool:
    out = problem.out  # Gluon has no descriptor for 64-bit types
    return tma_can_store(out) and out.dtype.itemsize < 8 and not out.indexed_rows


def stores_from_registers(problem: Problem) -> bool:
    """Whether results skip the epilogue buffers. A convolution has no room for store warps."""
    return problem.reduces or (problem.conv is not None and not _tma_stores(problem))


def is_scattered(problem: Problem) -> bool:
    return problem.is_gather_scatter and not _tma_stores(problem)


def has_store_warps(problem: Problem) -> bool:
    return not (problem.is_gather_scatter or stores_from_registers(problem) or _tma_stores(problem))


def warpgroup_rows(tile: TileConfig) -> int:
    return ceil_div(tile.block_m * WGMMA.warps, tile.num_warps)


def count_consumers(tile: TileConfig) -> int:
    return tile.teams * tile.height // warpgroup_rows(tile)


def asm_block_lines(tile: TileConfig) -> int:
    """The rows of each block in the stacked pipeline that inline asm multiplies."""
    return math.gcd(tile.block_m, tile.extra_m, tile.block_n, tile.extra_n)


def subtile_n(problem: Problem, tile: TileConfig) -> int:
    """Columns per epilogue subtile: 8 KiB for each consumer, and no more than a panel."""
    if fixed := tiling.required_subtile_n(problem, tile.extra_n or tile.block_n):
        return fixed
    columns = 2**13 // (warpgroup_rows(tile) * problem.out.dtype.itemsize)
    return min(tile.extra_n or tile.block_n, max(16, columns))


def _pipeline_bytes(problem: Problem, tile: TileConfig) -> int:
    return tile.num_stages * tiling.stage_bytes(problem, tile)


def epilogue_buffer_bytes(problem: Problem, tile: TileConfig, buffers: int) -> int:
    """For all consumers together."""
    size = 0 if stores_from_registers(problem) else problem.out.dtype.itemsize
    return buffers * tile.teams * tile.height * subtile_n(problem, tile) * size


def static_bytes(problem: Problem, tile: TileConfig) -> int:
    return STATIC_BYTES.value * (tile.cluster > 1 or has_store_warps(problem))


def _shared_bytes(problem: Problem, tile: TileConfig, buffers: int) -> int:
    bookkeeping = _BOOKKEEPING_BYTES + static_bytes(problem, tile)
    return (
        _pipeline_bytes(problem, tile) + epilogue_buffer_bytes(problem, tile, buffers) + bookkeeping
    )


def max_mma_n(problem: Problem, tile: TileConfig) -> int:
    """The most columns that one MMA instruction takes."""
    roles = _ROLES.get((count_consumers(tile), has_store_warps(problem)))
    wide = problem.a.dtype.is_floating_point or integer_mma.needs_inline_asm(problem)
    return (
        roles.widest if roles and wide else 128
    )  # Gluon's limit for int8. Asm with 256 is no faster


def line_bytes(problem: Problem, tile: TileConfig) -> int:
    a_bits, _ = problem.bits_in_a_pass
    return tile.block_k * a_bits // 8


def _has_large_blocks(problem: Problem, tile: TileConfig) -> bool:
    """Whether Triton lays the stages out with no padding, and ahead of its own scratch."""
    return (tile.extra_n or tile.block_n) >= 64 and line_bytes(problem, tile) >= 64


def resource_needs(problem: Problem, tile: TileConfig) -> ResourceNeeds:
    bits, columns = (
        integer_mma.operand_bits(problem),
        min(tile.block_n, max_mma_n(problem, tile)),
    )
    warpgroups = 2 if tile.num_warps > WGMMA.warps else 1
    third_warpgroup = warpgroups == 2 and tile.block_m == 2 * WGMMA.m and not any(gathered(problem))
    name, deepest, least_stages = WGMMA.spell(bits), 256, 2
    if integer_mma.needs_inline_asm(problem):
        name, deepest = integer_mma.spell(WGMMA, problem), 8 * ASM_LINE_BYTES // bits
        stage = max(
            1, tiling.stage_bytes(problem, tile)
        )  # the pipeline must be the largest allocation
        least_stages = max(2, epilogue_buffer_bytes(problem, tile, buffers=1) // stage + 1)
    narrowest = tiling.least_width(problem, 2 * WGMMA.n)
    panels = [width for width in (16, 32, 64, 128) if narrowest <= width < tile.block_n]
    is_dense = not (problem.is_gather_scatter or problem.conv)
    is_roomy = is_dense and not (tile.extra_m or has_store_warps(problem) or problem.reduces)
    return ResourceNeeds(
        instruction=name.replace("N", str(columns)),
        block_m=(warpgroups * WGMMA.m, 256),
        block_n=(narrowest, 256),
        block_k=(WGMMA.depth(bits), deepest),
        num_warps=(WGMMA.warps, 2 * WGMMA.warps),
        num_stages=(least_stages, MAX_STAGES),
        shared_bytes=_shared_bytes(problem, tile, buffers=1),
        accumulator_bytes=problem.accumulator.itemsize,
        extra_m=(WGMMA.m,) if third_warpgroup else (),
        extra_n=() if gathered(problem)[1] else panels,
        stored_by_tma=problem.out if tile.extra_m and has_store_warps(problem) else None,
        teams=(1, 2 if is_dense and warpgroups == 1 else 1),
        cluster=(1, 2 if is_dense and _has_large_blocks(problem, tile) else 1),
        accumulator_registers=_MOST_ACCUMULATORS if is_roomy else 0,
        residents=1,
    )


def warp_roles(problem: Problem, tile: TileConfig) -> WarpRoles:
    if any(gathered(problem)):
        return _GATHERING_ROLES[warpgroup_rows(tile) * tile.width // 128 > 64]
    return _ROLES[count_consumers(tile), has_store_warps(problem)]


def count_buffers(problem: Problem, tile: TileConfig) -> int:
    """As many as fit. They divide the subtiles, so that each subtile always has the same buffer."""
    if stores_from_registers(problem):
        return 0
    room = problem.gpu.shared_bytes - _shared_bytes(problem, tile, buffers=0)
    if integer_mma.needs_inline_asm(problem):
        room = min(room, _pipeline_bytes(problem, tile) - 1)
    subtiles = tile.width // subtile_n(problem, tile)
    divisors = (count for count in range(subtiles, 0, -1) if subtiles % count == 0)
    return next(count for count in divisors if epilogue_buffer_bytes(problem, tile, count) <= room)


def deferred_subtiles(problem: Problem, tile: TileConfig) -> int:
    """How many subtiles wait in spare registers, and are stored during the next tile."""
    if problem.count_tiles(tile.height, tile.width) <= problem.gpu.sm_count or problem.epilogue.c:
        return 0
    if problem.conv or problem.best_of or tile.teams > 1:
        return 0
    rows, subtile = warpgroup_rows(tile), subtile_n(problem, tile)
    reserved = 24 + 16 * sum(
        map(bool, (*problem.epilogue, *problem.sums))
    )  # registers for each input's loads
    spare = max(0, warp_roles(problem, tile).registers - reserved - rows * tile.width // 128)
    buffered = 1 if is_scattered(problem) else count_buffers(problem, tile)
    deferred = min(tile.width // subtile - buffered, spare // (rows * subtile // 128))
    return deferred if problem.count_k_tiles(tile.block_k) > deferred else 0
