"""How a tile of the Hopper loop spends an SM's warps, registers and shared memory."""

import math
from typing import NamedTuple

from tritongemm.autotune.rules import MAX_STAGES, ResourceNeeds
from tritongemm.core.hardware import WGMMA
from tritongemm.core.problem import Problem
from tritongemm.core.rounding import ceil_div
from tritongemm.core.tile_config import TileConfig
from tritongemm.device.pipeline import STATIC_BYTES
from tritongemm.kernels.common.binding import tma_can_store
from tritongemm.kernels.gemm import integer_mma, tiling

ASM_LINE_BYTES = 128  # the widest swizzle
_BOOKKEEPING_BYTES = 2048  # barriers, and the arguments of the other warps
_MOST_ACCUMULATORS = 160  # in a thread that has 232 registers


class Crew(NamedTuple):
    """How a program's warps share the SM's registers."""

    registers: int  # for each thread that multiplies
    helper_warps: tuple[int, ...]  # any that drain each warpgroup's outbox, then the ring's filler
    helper_registers: int
    widest: int  # instruction: ptxas refuses 256 columns to a program of 16 warps


# By the count of warpgroups, and whether helpers drain the result.
_CREWS = {
    (1, False): Crew(232, (1,), 40, 256),
    (2, False): Crew(232, (1,), 40, 256),
    (3, False): Crew(160, (1,), 32, 128),
    (1, True): Crew(232, (4, 1), 56, 256),
    (2, True): Crew(216, (2, 2, 1), 40, 128),
}
# By whether a thread's accumulator takes over 64 registers. The copiers keep rows' addresses.
_COPYING_CREWS = {True: Crew(216, (4,), 72, 256), False: Crew(168, (4,), 168, 256)}


def copied(problem: Problem) -> tuple[bool, bool]:
    """Which operands warps must copy: TMA neither gathers nor gives zeros past a group's end."""
    cut = problem.k_groups > 0
    return cut or bool(problem.indices.a or problem.conv), cut or bool(problem.indices.b)


def _tma_stores(problem: Problem) -> bool:
    out = problem.out  # Gluon has no descriptor for 64-bit types
    return tma_can_store(out) and out.dtype.itemsize < 8 and not out.indexed_rows


def bypasses_outbox(problem: Problem) -> bool:
    """A convolution has no warps to spare for draining."""
    return problem.reduces or (problem.conv is not None and not _tma_stores(problem))


def is_scattered(problem: Problem) -> bool:
    return problem.is_gather_scatter and not _tma_stores(problem)


def is_drained(problem: Problem) -> bool:
    return not (problem.is_gather_scatter or bypasses_outbox(problem) or _tma_stores(problem))


def warpgroup_rows(tile: TileConfig) -> int:
    return ceil_div(tile.block_m * WGMMA.warps, tile.num_warps)


def count_seats(tile: TileConfig) -> int:
    """The warpgroups that multiply."""
    return tile.teams * tile.height // warpgroup_rows(tile)


def asm_block_lines(tile: TileConfig) -> int:
    """The lines of each block in a ring that inline asm multiplies."""
    return math.gcd(tile.block_m, tile.extra_m, tile.block_n, tile.extra_n)


def strip_width(problem: Problem, tile: TileConfig) -> int:
    """Columns per store: 8 KiB for a warpgroup, and no more than a panel."""
    if fixed := tiling.required_subtile_n(problem, tile.extra_n or tile.block_n):
        return fixed
    columns = 2**13 // (warpgroup_rows(tile) * problem.out.dtype.itemsize)
    return min(tile.extra_n or tile.block_n, max(16, columns))


def _ring_bytes(problem: Problem, tile: TileConfig) -> int:
    return tile.num_stages * tiling.stage_bytes(problem, tile)


def outbox_bytes(problem: Problem, tile: TileConfig, buffers: int) -> int:
    """Of all warpgroups."""
    size = 0 if bypasses_outbox(problem) else problem.out.dtype.itemsize
    return buffers * tile.teams * tile.height * strip_width(problem, tile) * size


def static_bytes(problem: Problem, tile: TileConfig) -> int:
    return STATIC_BYTES.value * (tile.cluster > 1 or is_drained(problem))


def _shared_bytes(problem: Problem, tile: TileConfig, buffers: int) -> int:
    bookkeeping = _BOOKKEEPING_BYTES + static_bytes(problem, tile)
    return _ring_bytes(problem, tile) + outbox_bytes(problem, tile, buffers) + bookkeeping


def widest_instruction(problem: Problem, tile: TileConfig) -> int:
    """The most columns that one instruction takes."""
    crew = _CREWS.get((count_seats(tile), is_drained(problem)))
    wide = problem.a.dtype.is_floating_point or integer_mma.needs_inline_asm(problem)
    return crew.widest if crew and wide else 128  # Gluon's int8 stops there


def line_bytes(problem: Problem, tile: TileConfig) -> int:
    return tile.block_k * problem.bits_in_a_pass[0] // 8


def _has_large_blocks(problem: Problem, tile: TileConfig) -> bool:
    """Triton then lays them out with no padding, and ahead of any scratch of its own."""
    return (tile.extra_n or tile.block_n) >= 64 and line_bytes(problem, tile) >= 64


def demands(problem: Problem, tile: TileConfig) -> ResourceNeeds:
    bits, columns = (
        integer_mma.operand_bits(problem),
        min(tile.block_n, widest_instruction(problem, tile)),
    )
    warpgroups = 2 if tile.num_warps > WGMMA.warps else 1
    third_warpgroup = warpgroups == 2 and tile.block_m == 2 * WGMMA.m and not any(copied(problem))
    name, deepest, least_stages = WGMMA.spell(bits), 256, 2
    if integer_mma.needs_inline_asm(problem):
        name, deepest = integer_mma.spell(WGMMA, problem), 8 * ASM_LINE_BYTES // bits
        stage = max(1, tiling.stage_bytes(problem, tile))  # the ring must be the largest allocation
        least_stages = max(2, outbox_bytes(problem, tile, buffers=1) // stage + 1)
    narrowest = tiling.least_width(problem, 2 * WGMMA.n)
    panels = [width for width in (16, 32, 64, 128) if narrowest <= width < tile.block_n]
    is_dense = not (problem.is_gather_scatter or problem.conv)
    is_roomy = is_dense and not (tile.extra_m or is_drained(problem) or problem.reduces)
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
        extra_n=() if copied(problem)[1] else panels,
        stored_by_tma=problem.out if tile.extra_m and is_drained(problem) else None,
        teams=(1, 2 if is_dense and warpgroups == 1 else 1),
        cluster=(1, 2 if is_dense and _has_large_blocks(problem, tile) else 1),
        accumulator_registers=_MOST_ACCUMULATORS if is_roomy else 0,
        residents=1,
    )


def crew_of(problem: Problem, tile: TileConfig) -> Crew:
    if any(copied(problem)):
        return _COPYING_CREWS[warpgroup_rows(tile) * tile.width // 128 > 64]
    return _CREWS[count_seats(tile), is_drained(problem)]


def count_buffers(problem: Problem, tile: TileConfig) -> int:
    """As many as fit. A divisor of the strips, so that each strip always has the same buffer."""
    if bypasses_outbox(problem):
        return 0
    room = problem.gpu.shared_bytes - _shared_bytes(problem, tile, buffers=0)
    if integer_mma.needs_inline_asm(problem):
        room = min(room, _ring_bytes(problem, tile) - 1)
    strips = tile.width // strip_width(problem, tile)
    divisors = (count for count in range(strips, 0, -1) if strips % count == 0)
    return next(count for count in divisors if outbox_bytes(problem, tile, count) <= room)


def held_strips(problem: Problem, tile: TileConfig) -> int:
    """All SMs finish their tiles together, so a strip with no free buffer would wait on L2."""
    if problem.count_tiles(tile.height, tile.width) <= problem.gpu.sm_count or problem.epilogue.c:
        return 0
    if problem.conv or problem.best_of or tile.teams > 1:
        return 0
    rows, strip = warpgroup_rows(tile), strip_width(problem, tile)
    reserved = 24 + 16 * sum(map(bool, (*problem.epilogue, *problem.sums)))  # for each one's loads
    spare = max(0, crew_of(problem, tile).registers - reserved - rows * tile.width // 128)
    buffered = 1 if is_scattered(problem) else count_buffers(problem, tile)
    held = min(tile.width // strip - buffered, spare // (rows * strip // 128))
    return held if problem.count_k_tiles(tile.block_k) > held else 0
