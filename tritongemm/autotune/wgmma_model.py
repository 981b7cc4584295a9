"""The cost model for dense GEMMs on the Hopper kernel. It is close enough to replace timing.

The kernel has thousands of tiles, so the model works on arrays of them. A main loop runs at the
slowest of several limits, and limits that lie close together slow each other.
`tune/fit_model.py` fits the constants.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from tritongemm.core.hardware import GPUS, WGMMA
from tritongemm.core.layout import CACHE_LINE_BYTES, Layout
from tritongemm.core.problem import Problem

Array = Any  # a NumPy array with a value for each tile, or one value for all


class Tiles(NamedTuple):
    """Each field has a value for every tile."""

    mma_m: Array
    mma_n: Array
    swap: Array
    k_bytes: Array
    stages: Array
    cluster_m: Array
    cluster_n: Array
    splits: Array
    warpgroups: Array
    sms: Array  # that its clusters can fill
    deferred_n: Array  # the MMA's columns whose results are stored during the next tile
    loads_fragments: Array  # 1 where threads load the MMA's A
    unaligned_run: Array  # the results in one row of a subtile, if store warps write them; else 0
    promotions: Array  # of float8 sums, in each k-tile
    promoted_parts: Array  # for which a consumer waits, in each k-tile
    has_column_scales: Array  # 1 where each column of the MMA has a block scale of its own


class Work(NamedTuple):
    """What the tiles do on one problem, counted from the sizes alone."""

    programs: Array
    waves: Array
    mean_waves: Array  # over all SMs
    k_tiles: Array
    down: Array  # tiles
    a_rows: Array  # that a tile loads
    b_rows: Array
    a_straddles: Array  # 1 where its boxes' lines do not fill those of L2
    b_straddles: Array
    out_bytes: Array  # of a tile
    unaligned_runs: Array  # in a tile
    shared_sectors: Array  # of a tile's result, which its neighbours also write
    dram_clocks: Array  # at the card's bandwidth
    second_kernel: Array  # 1 where that sums the K splits


class Costs(NamedTuple):
    """The fitted constants: clocks, bytes a clock, or plain factors."""

    # Once for each GEMM.
    launch: float = 2150
    stage: float = 18
    whole_sm: float = 886  # the next kernel cannot start beside this one
    cluster: float = 910
    cluster_program: float = 38.1
    split: float = 439
    split_bytes: float = 13  # of partial sums
    last_store_bytes: float = 24.6
    last_unaligned_run: float = 7.73  # L2 is slow to write part of a sector
    # The limits on each k-tile.
    mma: float = 1.09  # times the instruction's nominal time
    narrow_mma: float = 17.8  # a narrow instruction waits for shared memory instead
    narrow_mma_column: float = 0.343
    split_mma: float = 0.0389  # more, where it takes two instructions to span the tile
    small_consumers: float = 0.032  # more, where several share a tile that one could hold
    k_tile: float = 225  # a consumer's barriers and branches
    issue: float = 7.92  # for each of its instructions
    fragment: float = 50.9  # loading A for one instruction, unless another consumer covers it
    sm_bytes: float = 178
    l2_bytes: float = 5230
    latency: float = 1840  # of a load, which the other stages must cover
    cluster_latency: float = 29.8
    two_way_cluster: float = 0.0355  # more, since its programs wait for others on both axes
    sharpness: float = 8.02
    # What loads cost.
    multicast: float = 0.11  # a box that another program loaded, relative to one's own
    neighbours: float = 0.676  # how often two SMs share a load without being in a cluster
    gpc_merge: float = 0.777  # the same for a, among the SMs of a GPC
    straddle: float = 0.55
    b_bytes: float = 1.03  # relative to a's, which stay in L2 from wave to wave
    # For each tile.
    tile: float = 715
    result_bytes: float = 68.4  # through the epilogue
    undeferred_bytes: float = 35
    store_bytes: float = 1210  # of all SMs together
    shared_sector: float = 0.177  # less in a cluster, whose programs write at the same time
    store_sharpness: float = 15
    idle_gain: float = 0.055  # of a last wave's idle time
    # The limits on the whole GEMM.
    dram: float = 0.918
    dram_idle: float = 0.297  # idle SMs have no loads in flight
    dram_rereads: float = 0.0941  # for each doubling of the loads that miss on one line of b
    dram_sharpness: float = 3.93


COSTS = Costs()
_HALF_AN_SM = 112_000  # bytes of stages
_SECOND_KERNEL = 2000
_PROMOTED_PART = 120  # from its last MMA to the next, without the FMAs
_COLUMN_SCALE = 4  # more for each FMA, since the scales then load after the wait
_GPC_SMS = 16
_SECTOR_BYTES = 32


def _straddles(operand: Layout, side: Array) -> Array:
    pitch = max(operand.row_stride, operand.column_stride) * operand.dtype.itemsize
    line = CACHE_LINE_BYTES if operand.rows_aligned else side * operand.dtype.itemsize
    return (pitch > CACHE_LINE_BYTES and pitch % CACHE_LINE_BYTES != 0) | (
        line % CACHE_LINE_BYTES != 0
    )


def _reads_in_place(problem: Problem) -> bool:
    """Whether it has a type that was fitted, in a layout that needs no copy."""
    operands = (problem.a, problem.b)
    if any(x.repeats or not (x.rows_aligned or x.transposed.rows_aligned) for x in operands):
        return False
    k_major = [x.rows_aligned for x in operands]
    if problem.precision == "tf32":
        return any(k_major)
    return problem.a.bits == 16 or (problem.a.bits == 8 and all(k_major))


def covers(problem: Problem) -> bool:
    """Whether it was fitted on such GEMMs and on this GPU, so that nothing needs to be timed."""
    gpu, fitted = problem.gpu, GPUS[90]
    is_known = (gpu.capability, gpu.sm_count) == (fitted.capability, fitted.sm_count)
    is_plain = problem.is_plain and problem.batch == (1,) and problem.out.rows_vectorized
    is_plain &= not problem.has_unaligned_halves
    is_huge = problem.needs_int64 or problem.max_split_length
    k_bytes = problem.k * problem.a.dtype.itemsize
    is_large = problem.n >= 512 and k_bytes >= 512 and problem.n * k_bytes >= 2**20
    return is_known and is_plain and is_large and not is_huge and _reads_in_place(problem)


def shares_sectors(problem: Problem) -> bool:
    """Whether tiles that lie side by side write to the same sectors of L2."""
    return problem.out.row_stride * problem.out.dtype.itemsize % _SECTOR_BYTES > 0


def _sides(problem: Problem, tiles: Tiles) -> tuple[Array, ...]:
    """A tile's height and width, and the counts of tiles down and across."""
    height = np.where(tiles.swap, tiles.mma_n, tiles.mma_m)
    width = tiles.mma_m + tiles.mma_n - height
    down = np.ceil(problem.m / (height * tiles.cluster_m)) * tiles.cluster_m
    across = np.ceil(problem.n / (width * tiles.cluster_n)) * tiles.cluster_n
    return height, width, down, across


def count_tiles(problem: Problem, tiles: Tiles) -> Array:
    """Rounded up to whole clusters."""
    height, width, down, across = _sides(problem, tiles)
    if not problem.triangle:
        return down * across * math.prod(problem.batch)
    sides = np.array([height * tiles.cluster_m, width * tiles.cluster_n], dtype=int)
    clusters = np.vectorize(problem.count_in_triangle, otypes=[float])(*sides)
    return clusters * tiles.cluster_m * tiles.cluster_n * math.prod(problem.batch)


def count_work(problem: Problem, tiles: Tiles, second_kernel: Array) -> Work:
    gpu, m, n = problem.gpu, problem.m, problem.n
    height, width, down, across = _sides(problem, tiles)
    count = count_tiles(problem, tiles) * tiles.splits
    programs = np.minimum(count, tiles.sms)
    a_bytes, b_bytes, out_bytes = (
        x.count_bytes(problem.batch) for x in (problem.a, problem.b, problem.out)
    )
    a_rows, b_rows = np.minimum(height, m), np.minimum(width, n)
    run = tiles.unaligned_run
    is_mirrored = problem.triangle is not None and problem.triangle.fill == "both"
    return Work(
        programs=programs,
        waves=np.ceil(count / programs),
        mean_waves=count / gpu.sm_count,
        k_tiles=np.ceil(problem.k * problem.a.dtype.itemsize / (tiles.k_bytes * tiles.splits)),
        down=down,
        a_rows=a_rows,
        b_rows=b_rows,
        a_straddles=_straddles(problem.a, height),
        b_straddles=_straddles(problem.b, width),
        out_bytes=a_rows * b_rows * problem.out.dtype.itemsize * (1 + is_mirrored),
        unaligned_runs=np.where(run > 0, a_rows * b_rows / np.maximum(run, 1), 0),
        shared_sectors=a_rows * (across > 1) * shares_sectors(problem),
        dram_clocks=(a_bytes + b_bytes + out_bytes / 2) / gpu.memory_bytes_per_clock,
        second_kernel=second_kernel,
    )


def _soft_max(sharpness: float, *limits: Array) -> Array:
    return sum(limit**sharpness for limit in limits) ** (1 / sharpness)


def _loads(tiles: Tiles, work: Work, c: Costs) -> tuple[Array, Array]:
    """The cost in bytes of a program's k-tile, and how many programs load each line of b.

    Without a cluster, consecutive programs share a TPC, which merges their equal loads. A cluster
    that lies across the matrix parts those neighbours. With few tiles down, the programs of a GPC
    also load the same lines of a, and some of those loads merge too.
    """
    a = work.a_rows * tiles.k_bytes * (1 + c.straddle * work.a_straddles)
    b = work.b_rows * tiles.k_bytes * (1 + c.straddle * work.b_straddles) * c.b_bytes
    is_alone = tiles.cluster_m * tiles.cluster_n * tiles.splits == 1
    merged = is_alone * c.neighbours / 2
    a_share = (1 - merged * (work.down == 1)) / tiles.cluster_n
    a_share /= 1 + is_alone * c.gpc_merge * np.maximum(0, 1 - work.down / _GPC_SMS)
    b_share = (1 - merged * (work.down // 2 * 2 / work.down)) / tiles.cluster_m
    own = a * a_share + b * b_share
    return own + c.multicast * (a + b - own), work.down * b_share


def _once(tiles: Tiles, work: Work, c: Costs) -> Array:
    """The start and the end, which nothing overlaps."""
    size = tiles.cluster_m * tiles.cluster_n * np.where(work.second_kernel, 1, tiles.splits)
    stages = tiles.stages * tiles.k_bytes * (tiles.mma_m + tiles.mma_n)
    start = c.launch + c.stage * tiles.stages + c.whole_sm * (stages > _HALF_AN_SM)
    start += (size > 1) * c.cluster + size * c.cluster_program
    summing = c.split + 4 * tiles.mma_m * tiles.mma_n / c.split_bytes
    end = (tiles.splits > 1) * summing + work.second_kernel * _SECOND_KERNEL
    stores = work.out_bytes / c.last_store_bytes + c.last_unaligned_run * work.unaligned_runs
    return start + end + stores / tiles.splits


def _promoting(tiles: Tiles, mmas: Array) -> Array:
    """One consumer's k-tile of float8: its share of the MMAs, and then their promotion."""
    fmas = tiles.promotions * tiles.mma_m * tiles.mma_n / (128 * tiles.warpgroups)
    between = tiles.promoted_parts * _PROMOTED_PART
    between += fmas * (1 + _COLUMN_SCALE * tiles.has_column_scales)
    return (tiles.promotions > 0) * (mmas / tiles.warpgroups + between)


def clocks(tiles: Tiles, work: Work, c: Costs = COSTS) -> Array:
    """The time of the whole GEMM."""
    instructions = tiles.k_bytes / WGMMA.k_bytes * tiles.mma_m / WGMMA.m
    sharers = tiles.cluster_m * tiles.cluster_n
    loaded, b_readers = _loads(tiles, work, c)
    each = np.maximum(c.mma * tiles.mma_n / 2, c.narrow_mma + c.narrow_mma_column * tiles.mma_n)
    each *= 1 + c.split_mma * (tiles.mma_n > 256)
    each *= 1 + c.small_consumers * (tiles.warpgroups > 1) * (tiles.mma_n <= 128)
    each += c.fragment * tiles.loads_fragments / tiles.warpgroups**2
    k_tile = _soft_max(
        c.sharpness,
        instructions * each,
        _promoting(tiles, instructions * each),
        c.k_tile + c.issue * instructions / tiles.warpgroups,
        loaded / c.sm_bytes,
        loaded * work.programs / c.l2_bytes,
        (c.latency + c.cluster_latency * np.log2(sharers)) / (tiles.stages - 1),
    )
    k_tile *= 1 + c.two_way_cluster * (tiles.cluster_m > 1) * (tiles.cluster_n > 1)
    waves = work.waves - c.idle_gain * (work.waves - work.mean_waves) * (work.waves > 1)
    undeferred = np.maximum(0, 1 - tiles.deferred_n / tiles.mma_n)
    epilogue = c.tile + work.out_bytes * (1 / c.result_bytes + undeferred / c.undeferred_bytes)
    stores = work.out_bytes / c.store_bytes
    stores += c.shared_sector * work.shared_sectors / np.minimum(sharers, 4)
    mainloop = work.k_tiles * k_tile
    overlapped = _soft_max(c.store_sharpness, mainloop + epilogue, stores * work.programs)
    on_chip = mainloop + (waves - 1) * overlapped
    dram = c.dram + c.dram_idle * (1 - work.mean_waves / work.waves)
    dram += c.dram_rereads * np.log2(np.clip(b_readers, 1, 8))
    return _soft_max(c.dram_sharpness, on_chip, dram * work.dram_clocks) + _once(tiles, work, c)
