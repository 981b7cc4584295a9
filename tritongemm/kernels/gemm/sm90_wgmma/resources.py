"""How a tile of the Hopper kernel spends an SM's warps, registers and shared memory."""

import math
from collections.abc import Hashable
from typing import NamedTuple

from tritongemm.autotune.rules import MAX_STAGES, ResourceNeeds
from tritongemm.core import symbolic
from tritongemm.core.hardware import TRITON_RELEASE, WGMMA
from tritongemm.core.layout import VECTOR_BYTES, Layout
from tritongemm.core.problem import Problem
from tritongemm.core.rounding import ceil_div, next_power_of_2, round_up
from tritongemm.core.tile_config import TileConfig
from tritongemm.kernels.common.tensor_map import tma_can_store
from tritongemm.kernels.gemm import integer_mma, tiling
from tritongemm.kernels.gemm.sm90_wgmma.pipeline import (
    BARRIER_BYTES,
    MAX_EPILOGUE_BUFFERS,
    STAGE_ALIGNMENT,
)

SWIZZLE_BYTES = 128  # the widest
MAX_BOX = 256  # rows of a TMA box, and columns of an MMA
MAX_CLUSTER = 8
_BOOKKEEPING_BYTES = 2048  # barriers, Triton's scratch and alignment
_SUBTILE_BYTES = 2**13
_SPLIT_SUBTILE = 16  # narrow, so that the programs of a cluster share the sum evenly
_DERIVATIVE_STAGES = 4  # which leaves buffers for a whole tile
_GATE_RUN = 32
_MOST_ACCUMULATORS = 160  # in a thread that has 232 registers
_OTHER_REGISTERS = 40  # for addresses and counters. With too few, ptxas would serialise the MMAs
_PROMOTING_REGISTERS = 32  # for addresses, counters and scales
_EPILOGUE_REGISTERS = 32  # for a scatter's addresses, or for scales and a bias as they load


class WarpRoles(NamedTuple):
    """How a program's warps share the SM's registers."""

    registers: int  # for each thread of a consumer
    helper_warps: tuple[int, ...]  # each consumer's store warps, if any, and the first producer
    helper_registers: int
    widest: int  # the MMA's largest N. ptxas refuses 256 in a program of 16 warps
    epilogue_registers: int = 0  # for store warps that run the epilogue
    average: int | None = None  # registers for each thread, unless the program takes all there are


# By the count of consumers, and whether there are store warps.
_ROLES = {
    (1, False): WarpRoles(232, (1,), 40, 256),
    (2, False): WarpRoles(232, (1,), 40, 256),
    (3, False): WarpRoles(160, (1,), 32, 192),
    (1, True): WarpRoles(232, (4, 1), 56, 256),
    (2, True): WarpRoles(216, (2, 2, 1), 40, 192),
}
# By the count of consumers, with the most accumulator registers. These take half of the SM's
# registers, so that the next kernel can start beside this one.
_HALF_ROLES = {
    1: (WarpRoles(216, (1,), 40, 128, average=128), 64),
    2: (WarpRoles(96, (1,), 40, 64, average=80), 32),
}
# A producer that gathers keeps rows' addresses, and takes what the consumers can spare.
_GATHERING_ROLES = WarpRoles(176, (4,), 152, 256)
_WIDE_GATHERING_ROLES = WarpRoles(216, (4,), 72, 256)
_PROMOTING_GATHERING_ROLES = WarpRoles(224, (4,), 56, 256)


# For a derivative, by the count of consumers and whether the producer gathers. A spill misses L1
# beside these loads, so no role may have one.
_DERIVATIVE_ROLES = {
    (1, False): WarpRoles(216, (4, 1), 72, 256, epilogue_registers=216),
    (1, True): WarpRoles(184, (4, 4), 104, 256, epilogue_registers=216),
    (2, False): WarpRoles(136, (2, 2, 1), 40, 192, epilogue_registers=200),
    (2, True): WarpRoles(104, (2, 2, 4), 104, 128, epilogue_registers=200),
}


def gathered(problem: Problem) -> tuple[bool, bool]:
    """Whether `cp.async` must load a, and b. TMA can neither gather nor stop at a group's end."""
    cut = problem.k_groups > 0
    return cut or bool(problem.indices.a or problem.conv), cut or bool(problem.indices.b)


def loaded_by_tma(problem: Problem) -> tuple[bool, bool]:
    """Whether TMA loads a, and b. For groups along K, that is all but each group's last k-tile."""
    a, b = gathered(problem)
    if not problem.k_groups:
        return not a, not b
    a, b = (
        not index and x.bits == 16 and tiling.tma_can_read(problem, x)
        for x, index in ((problem.a, problem.indices.a), (problem.b, problem.indices.b))
    )
    return a, b


def _tma_stores(problem: Problem) -> bool:
    out = problem.out  # Gluon has no descriptor for 64-bit types
    return tma_can_store(out) and out.dtype.itemsize < 8 and not problem.indices.out_rows


def stores_from_registers(problem: Problem) -> bool:
    """Whether results skip the epilogue buffers. Convolutions and triangles have no store warps."""
    return problem.reduces or (bool(problem.conv or problem.triangle) and not _tma_stores(problem))


def halves_differ(problem: Problem) -> bool:
    return problem.triangle is not None and bool(problem.epilogue.c or problem.triangle.skew)


def is_scattered(problem: Problem) -> bool:
    return problem.is_gather_scatter and not (_tma_stores(problem) or problem.derivative)


def has_store_warps(problem: Problem) -> bool:
    if problem.derivative:
        return True
    return not (problem.is_gather_scatter or stores_from_registers(problem) or _tma_stores(problem))


def consumer_rows(tile: TileConfig) -> int:
    """Of the MMA's M. With 8 warps, 192 rows take a third consumer."""
    if tile.mma_m == 3 * WGMMA.m and tile.num_warps > WGMMA.warps:
        return WGMMA.m
    return ceil_div(tile.mma_m * WGMMA.warps, tile.num_warps)


def count_warpgroups(tile: TileConfig) -> int:
    """The consumers that share one tile."""
    return ceil_div(tile.mma_m, consumer_rows(tile))


def count_consumers(tile: TileConfig) -> int:
    return tile.teams * count_warpgroups(tile)


def accumulator_widths(tile: TileConfig) -> list[int]:
    """The widths that the kernel is compiled for, with this tile's consumers."""
    rows = consumer_rows(tile)
    usual = (64, 128, 192, 256) if count_warpgroups(tile) == 3 else (64, 128, 256)
    largest = max(16, _MOST_ACCUMULATORS * 128 // rows)
    return [*(width for width in usual if width * rows <= 128 * 128), largest]


def max_n(problem: Problem, tile: TileConfig) -> int:
    """The accumulator's width. Tiles up to this width share one compiled kernel.

    Only plain GEMMs share. The others have few tiles, and k-tiles too short for a jump in each.
    """
    widths = accumulator_widths(tile) if problem.is_plain else []
    return next((width for width in widths if width >= tile.mma_n), tile.mma_n)


def _thread_registers(tile: TileConfig, columns: int) -> int:
    """What each thread needs to hold this many 32-bit columns of its consumer's rows."""
    return consumer_rows(tile) * columns // 128


def can_transpose(problem: Problem, operand: Layout, tile: TileConfig | None) -> bool:
    """Whether it is MN-major TF32, which can be the MMA's A by way of spare registers."""
    is_mn_major = operand.transposed.rows_aligned and not (operand.rows_aligned or operand.repeats)
    if not (is_mn_major and problem.is_plain and problem.precision == "tf32"):
        return False
    if tile is None:
        return True
    needed = _thread_registers(tile, max_n(problem, tile) + tile.block_k) + _OTHER_REGISTERS
    roles = _ROLES.get((count_consumers(tile), has_store_warps(problem)))
    return tile.teams == 1 and roles is not None and needed <= roles.registers


def fragment_registers(problem: Problem, tile: TileConfig) -> int:
    """Those in which a thread holds a k-tile of such an operand."""
    is_transposed = can_transpose(problem, problem.b if tile.swap else problem.a, tile)
    return _thread_registers(tile, tile.block_k) * is_transposed


def promoted_columns(problem: Problem, tile: TileConfig) -> int:
    """The widest part of the accumulator whose float8 sums fit in the spare registers."""
    if not problem.promotion_depth:
        return 0
    widest = max_n(problem, tile)
    spare = _full_roles(problem, tile).registers - _thread_registers(tile, widest)
    most = max(16, (spare - _PROMOTING_REGISTERS) // 4 * WGMMA.n)
    return round_up(ceil_div(widest, ceil_div(widest, most)), WGMMA.n)


def _mainloop_registers(problem: Problem, tile: TileConfig) -> int:
    """Those that the main loop needs beside the accumulator."""
    return fragment_registers(problem, tile) + promoted_columns(problem, tile) // 2


def _block_run(problem: Problem) -> int:
    """The rows of b that are sure to share a scale, in a tile that starts at a multiple of them."""
    quantization = problem.b.quantization
    if not (quantization and problem.is_float8) or problem.indices.b:
        return 1
    return math.gcd(quantization.block_rows, WGMMA.m)


def scale_slots(problem: Problem, tile: TileConfig) -> list[tuple[int, int]]:
    """For a's block scales and for b's: the rows that share a slot of a stage, and the slots."""
    b_run = _block_run(problem)
    if problem.in_halves:
        b_run = int(symbolic.gcd(b_run, gate_run(problem, tile), problem.n // 2))
    sides = (tile.mma_m, max_n(problem, tile))[:: -1 if tile.swap else 1]
    return [
        (run, ceil_div(side, run)) if operand.quantization else (0, 0)
        for operand, side, run in zip((problem.a, problem.b), sides, (1, b_run), strict=True)
    ]


def scale_bytes(problem: Problem, tile: TileConfig) -> int:
    """In one stage."""
    if not problem.group_size:
        return 0
    line = sum(round_up(4 * count, VECTOR_BYTES) for _, count in scale_slots(problem, tile))
    return line * ceil_div(tile.block_k, problem.promotion_depth)


def n_step(problem: Problem, swap: bool) -> int:
    """The MMA's N is a multiple of this, which also suits the swizzle and the result's vectors."""
    operand = problem.a if swap else problem.b
    along_outer = operand.row_stride == 1 or operand.transposed.rows_aligned  # so is any copy
    is_mn_major = along_outer and not operand.rows_aligned and operand.dtype.itemsize == 2
    vector = 0 if swap else VECTOR_BYTES // problem.out.dtype.itemsize * (1 + bool(problem.gated))
    coarse = is_mn_major or not problem.a.dtype.is_floating_point or problem.promotion_depth > 0
    coarse |= problem.triangle is not None  # so that its cut subtiles end on whole sectors
    pair_of_runs = 2 * _GATE_RUN * problem.in_halves
    least = tiling.least_width(problem, WGMMA.n * (1 + coarse))
    return max(least, vector, pair_of_runs, 0 if swap else _block_run(problem))


def gate_run(problem: Problem, tile: TileConfig) -> int:
    """For a gated GEMM in halves, the rows of b that come from each in turn."""
    is_wide = tile.mma_n % (4 * _GATE_RUN) == 0 == max_n(problem, tile) % (4 * _GATE_RUN)
    return _GATE_RUN * problem.in_halves * (1 + is_wide)  # fewer boxes are some 3% faster


def slice_bytes(problem: Problem, tile: TileConfig) -> int:
    """How much of K one swizzled line of a K-major operand holds."""
    return min(SWIZZLE_BYTES, tile.block_k * integer_mma.operand_bits(problem) // 8)


def pipeline_bytes(problem: Problem, tile: TileConfig) -> int:
    return tile.num_stages * tiling.stage_bytes(problem, tile)


def launch_bytes(pipeline: int, scales: int, tritons: int) -> int:
    """A launch's shared memory, from the bytes of the stages and of Triton's allocations."""
    alignment, before = STAGE_ALIGNMENT.value, tritons + scales + BARRIER_BYTES.value
    return round_up(before, alignment) + round_up(pipeline, alignment)


def can_sum_splits(problem: Problem) -> bool:
    is_dense = not (problem.is_gather_scatter or problem.conv or problem.path == "planes")
    is_whole = problem.splits == 1 and not problem.max_split_length
    is_whole &= not (problem.gated or problem.derivative or problem.triangle)
    return is_dense and is_whole and not (problem.reduces or has_store_warps(problem))


def sums_splits(problem: Problem, tile: TileConfig) -> bool:
    """Whether a cluster sums this tile's K splits, in place of a second kernel."""
    size = tile.cluster_size * tile.split_k
    if tile.split_k == 1 or tile.teams > 1 or size > MAX_CLUSTER or not can_sum_splits(problem):
        return False
    partials = round_up(tile.mma_n, _SPLIT_SUBTILE * tile.split_k) * tile.mma_m * 4
    if partials > pipeline_bytes(problem, tile):
        return False
    if problem.invariant:  # the second kernel adds in another order, unless there are just two
        return tile.split_k == 2
    tiles = problem.count_tiles(tile.height, tile.width, tile.cluster, tile.cluster_n)
    return tiles * tile.split_k <= problem.gpu.sms_in_clusters(size)


def _shared_bytes(problem: Problem, tile: TileConfig, columns: int) -> int:
    """With epilogue buffers for this many of the MMA's columns."""
    size = 0 if stores_from_registers(problem) else problem.out.dtype.itemsize
    buffers = tile.teams * tile.mma_m * columns * size // (1 + bool(problem.gated))
    scales = tile.num_stages * scale_bytes(problem, tile)
    return pipeline_bytes(problem, tile) + scales + buffers + _BOOKKEEPING_BYTES


def _preferred_subtile(problem: Problem, tile: TileConfig) -> int:
    if fixed := tiling.required_subtile_n(problem, tile.mma_n & -tile.mma_n):
        return fixed
    if problem.triangle:
        return _least_subtile(problem, tile)
    if sums_splits(problem, tile):
        return _SPLIT_SUBTILE
    if problem.in_halves:
        return 2 * gate_run(problem, tile)
    rows, widest = consumer_rows(tile), max_n(problem, tile)
    is_tight = rows * widest > 128 * 128 or (rows * widest == 128 * 128 and problem.group_size > 0)
    size = _SUBTILE_BYTES // (1 + is_tight)  # which leaves a fourth stage
    each = max(problem.out.dtype.itemsize, 2 * bool(problem.epilogue.c))  # or c's loads would spill
    columns = next_power_of_2(size // (rows * each))
    return math.gcd(widest, max(_least_subtile(problem, tile), columns))


def _least_subtile(problem: Problem, tile: TileConfig) -> int:
    if problem.triangle:  # a square
        return WGMMA.m
    return 2 * gate_run(problem, tile) or (32 if problem.gated or problem.derivative else 16)


def subtile(problem: Problem, tile: TileConfig) -> int:
    """The MMA's columns in an epilogue subtile: 8 KiB of results, unless stages need room."""
    columns = _preferred_subtile(problem, tile)
    if stores_from_registers(problem):
        return columns
    least, room = _least_subtile(problem, tile), problem.gpu.shared_bytes
    while columns > least and _shared_bytes(problem, tile, columns) > room:
        columns //= 2
    return columns


def _useful_buffers(problem: Problem, tile: TileConfig) -> int:
    if stores_from_registers(problem) or is_scattered(problem):
        return 1
    # Two serve beside a long main loop, and a fixed count spares compiles.
    is_steady = problem.is_plain and tile.teams == 1 and not has_store_warps(problem)
    most = 2 if is_steady else MAX_EPILOGUE_BUFFERS.value
    return min(most, next_power_of_2(max_n(problem, tile) // _preferred_subtile(problem, tile)))


def count_buffers(problem: Problem, tile: TileConfig) -> int:
    """A consumer's epilogue buffers: a power of two, and no more than fit."""
    count, columns = _useful_buffers(problem, tile), subtile(problem, tile)
    while count > 1 and _shared_bytes(problem, tile, count * columns) > problem.gpu.shared_bytes:
        count //= 2
    return count


def reserved_bytes(problem: Problem, tile: TileConfig, is_split: bool) -> int:
    """The shared memory that the stages should leave: two buffers, or one of partial sums."""
    if problem.triangle:  # its subtiles are large, and a stage gains more than a second buffer
        size = problem.accumulator.itemsize if is_split else problem.out.dtype.itemsize
        return tile.mma_m * _least_subtile(problem, tile) * size + _BOOKKEEPING_BYTES
    columns = _SPLIT_SUBTILE if tile.split_k > 1 else _preferred_subtile(problem, tile)
    columns *= min(2, next_power_of_2(max_n(problem, tile) // columns))
    columns //= 1 + bool(problem.gated)
    row_bytes = max(columns * problem.out.dtype.itemsize, _SPLIT_SUBTILE * 4)
    return tile.mma_m * row_bytes + _BOOKKEEPING_BYTES


def compiled_as(problem: Problem, tile: TileConfig) -> Hashable:
    """Equal for the tiles that share a compiled kernel."""
    flexible = problem.a if tile.swap else problem.b
    swizzle = not flexible.stored.rows_aligned and math.gcd(tile.mma_n, 64)
    width = tile.mma_n if gathered(problem)[not tile.swap] else max_n(problem, tile)
    shape = tile.mma_m, width, tile.block_k
    epilogue = subtile(problem, tile), count_buffers(problem, tile)
    return "wgmma", shape, tile.num_warps, tile.teams, tile.swap, tile.path, swizzle, epilogue


def _full_roles(problem: Problem, tile: TileConfig) -> WarpRoles:
    """With all of the SM's registers."""
    accumulator = _thread_registers(tile, max_n(problem, tile))
    consumers = count_consumers(tile)
    if problem.derivative:
        return _DERIVATIVE_ROLES[consumers, any(gathered(problem))]
    if any(gathered(problem)):
        if problem.promotion_depth and accumulator > 64:
            return _PROMOTING_GATHERING_ROLES
        rounds_both = all(gathered(problem)) and problem.precision == "tf32"
        return _WIDE_GATHERING_ROLES if accumulator > 64 and not rounds_both else _GATHERING_ROLES
    # The rules refuse any other count of consumers.
    return _ROLES.get((consumers, has_store_warps(problem)), _ROLES[2, False])


def warp_roles(problem: Problem, tile: TileConfig) -> WarpRoles:
    needed = _thread_registers(tile, max_n(problem, tile)) + _mainloop_registers(problem, tile)
    half, most = _HALF_ROLES.get(count_consumers(tile), (None, 0))
    stores_by_tma = not (has_store_warps(problem) or problem.reduces or is_scattered(problem))
    if half and needed <= most and stores_by_tma and not any(gathered(problem)):
        return half
    return _full_roles(problem, tile)


def float8_types(problem: Problem) -> str:
    return ".".join(x.minifloat.name for x in (problem.a, problem.b) if x.minifloat)


def resource_needs(problem: Problem, tile: TileConfig) -> ResourceNeeds:
    bits, step = integer_mma.operand_bits(problem), n_step(problem, tile.swap)
    name = WGMMA.spell(bits)
    if integer_mma.needs_inline_asm(problem):
        name = integer_mma.spell(WGMMA, problem)
    elif problem.is_float8:
        name += f".{float8_types(problem)}"
    warpgroups = 2 if tile.num_warps > WGMMA.warps else 1
    has_third = count_warpgroups(tile) == 3
    is_dense = not (problem.is_gather_scatter or problem.conv)
    is_roomy = is_dense and not (has_third or has_store_warps(problem) or problem.reduces)
    needs_rows = problem.in_halves or problem.epilogue.pre_activation  # of columns, in each warp
    if not problem.is_plain and (problem.gated or problem.derivative):  # whole subtiles
        step = max(step, 32)
    if not problem.is_plain and problem.triangle:
        step = max(step, _least_subtile(problem, tile))
    accumulators = _MOST_ACCUMULATORS if is_roomy else 128
    if problem.promotion_depth:
        accumulators = 64 if has_third else 128
    if problem.derivative:
        accumulators = 64 if any(gathered(problem)) else 96
    # The steps along the MMA's M and N. A gathered operand is a Gluon tensor, so a power of two.
    steps = [
        0 if warpgroups == 1 or any(gathered(problem)) or problem.derivative else WGMMA.m,
        0 if gathered(problem)[not tile.swap] else max(step, 16 * (tile.mma_n > MAX_BOX)),
    ]
    # In a triangle, each consumer has one MMA's rows.
    most_rows = (2 * warpgroups - 1) * WGMMA.m if problem.triangle else 256
    bounds = [(warpgroups * WGMMA.m, most_rows), (step, 320)]
    if tile.swap:
        steps.reverse()
        bounds.reverse()
    least_k = SWIZZLE_BYTES if problem.promotion_depth else WGMMA.depth(bits)
    return ResourceNeeds(
        instruction=name.replace("N", str(min(tile.mma_n, MAX_BOX))),
        block_m=bounds[0],
        block_n=bounds[1],
        block_k=(least_k, 8 * SWIZZLE_BYTES if bits == 1 else 256),
        num_warps=(WGMMA.warps, 2 * WGMMA.warps),
        num_stages=(2, _DERIVATIVE_STAGES if problem.derivative else MAX_STAGES),
        shared_bytes=_shared_bytes(problem, tile, subtile(problem, tile)),
        accumulator_bytes=problem.accumulator.itemsize,
        m_step=steps[0],
        n_step=steps[1],
        stored_by_tma=problem.out if has_third and has_store_warps(problem) else None,
        teams=(1, 2 if is_dense and warpgroups == 1 else 1),
        cluster=(1, MAX_CLUSTER if is_dense else 1),
        can_swap=not (problem.reduces or problem.conv or problem.triangle or needs_rows),
        warps=count_warpgroups(tile) * WGMMA.warps,
        accumulator_registers=accumulators,
        residents=1,
    )


def deferred_subtiles(problem: Problem, tile: TileConfig) -> int:
    """How many subtiles wait in spare registers, and are stored during the next tile."""
    if problem.conv or problem.is_search or problem.derivative or halves_differ(problem):
        return 0
    if tile.teams > 1 or sums_splits(problem, tile):
        return 0
    # A scatter's addresses, or a limit, take the registers that c leaves spare.
    if problem.epilogue.c and (is_scattered(problem) or problem.limited):
        return 0
    columns, widest = subtile(problem, tile), max_n(problem, tile)
    accumulator = _thread_registers(tile, widest)
    # From Triton 3.8 on, three consumers have less to spare: ptxas serialises their MMAs if they
    # keep 32-bit results, and spills if they keep any beside a wide accumulator.
    is_tight = problem.out.dtype.itemsize == 4 or accumulator > 64
    if TRITON_RELEASE >= (3, 8) and count_warpgroups(tile) == 3 and is_tight:
        return 0
    is_busy = is_scattered(problem) or (accumulator >= 128 and any(problem.epilogue))
    is_busy = is_busy or problem.row_groups > 0 or problem.triangle is not None
    reserved = _OTHER_REGISTERS + _EPILOGUE_REGISTERS * is_busy + _mainloop_registers(problem, tile)
    spare = warp_roles(problem, tile).registers - reserved - accumulator
    # Results for a TMA store wait as `stmatrix` takes them: 16-bit ones in pairs.
    size = problem.out.dtype.itemsize
    in_pairs = size == 2 and _tma_stores(problem) and not stores_from_registers(problem)
    in_pairs &= problem.gated != "interleaved"  # a lane's results are not neighbours
    each = _thread_registers(tile, columns) * ceil_div(size, 4) // (1 + in_pairs)
    each //= 1 + bool(problem.gated)
    return max(0, min(widest // columns, spare // each))
