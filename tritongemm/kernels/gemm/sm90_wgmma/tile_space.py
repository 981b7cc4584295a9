"""Expands the Hopper kernel's dense configs into all of their tiles, and ranks those.

A config is one compiled kernel. Its width, its stages and its cluster are run-time values.
"""

import dataclasses
import itertools
from collections.abc import Hashable, Iterator, Sequence

import numpy as np
import triton

from tritongemm.autotune import rules, wgmma_model
from tritongemm.autotune.space import Estimates
from tritongemm.autotune.wgmma_model import Tiles
from tritongemm.core.hardware import WGMMA
from tritongemm.core.problem import Problem
from tritongemm.core.rounding import ceil_div
from tritongemm.core.tile_config import TileConfig, tile_of
from tritongemm.kernels.gemm.sm90_wgmma import resources
from tritongemm.kernels.gemm.spec import block_k_of, tile_from

_KEPT = 24  # tiles, for the tuning space
_RESERVED_BYTES = 1024  # of shared memory, that CUDA takes for each program
FILL_THE_GPU = 0  # stands for as many K splits as give each SM one. A second kernel sums them

_known: dict[Hashable, Tiles] = {}


def _count_parts(problem: Problem, tile: TileConfig) -> int:
    """In which a consumer promotes its accumulator."""
    across = ceil_div(tile.mma_n, resources.promoted_columns(problem, tile))
    return across * resources.consumer_rows(tile) // WGMMA.m


def describe(problem: Problem, tile: TileConfig) -> Tiles:
    """One tile, as the cost model sees it."""
    subtile = resources.subtile(problem, tile)
    run = resources.consumer_rows(tile) if tile.swap else subtile
    promotions = problem.promotion_depth and tile.block_k // problem.promotion_depth
    return Tiles(
        mma_m=tile.mma_m,
        mma_n=tile.mma_n,
        swap=tile.swap,
        k_bytes=tile.block_k * problem.a.dtype.itemsize,
        stages=tile.num_stages,
        cluster_m=tile.cluster,
        cluster_n=tile.cluster_n,
        splits=tile.split_k,
        warpgroups=resources.count_warpgroups(tile),
        sms=problem.gpu.sms_in_clusters(tile.cluster_size * tile.split_k),
        deferred_n=subtile * resources.deferred_subtiles(problem, tile),
        loads_fragments=resources.fragment_registers(problem, tile) > 0,
        unaligned_run=run * resources.has_store_warps(problem),
        promotions=promotions,
        promoted_parts=promotions and promotions * _count_parts(problem, tile),
        has_column_scales=resources.scale_slots(problem, tile)[not tile.swap][0] == 1,
    )


def _variants(problem: Problem, config: triton.Config) -> Iterator[Tiles]:
    """Each tile that shares this config's kernel."""
    gpu, options = problem.gpu, config.kwargs
    widest = tile_from(config, block_k_of(config, problem.a.bits), num_stages=2)
    if any(rules.broken_rules(gpu, widest, resources.resource_needs(problem, widest))):
        return
    step = resources.n_step(problem, widest.swap)
    if not (problem.a if widest.swap else problem.b).rows_aligned:
        step = max(step, 32)  # narrower boxes are slow
    elif widest.mma_n > resources.MAX_BOX:
        step = max(step, 16)
    described = describe(problem, widest)
    widths, scales = resources.accumulator_widths(widest), resources.scale_bytes(problem, widest)
    below = max((n for n in widths if n < widest.mma_n), default=0)
    for (down, across), splits, occupancy in itertools.product(
        options["CLUSTERS"], options.get("SPLITS", (1,)), options.get("OCCUPANCY", (1,))
    ):
        tile = dataclasses.replace(widest, cluster=down, cluster_n=across, split_k=splits or 1)
        if tile.cluster_size * splits > resources.MAX_CLUSTER or not (splits or down * across == 1):
            continue
        room = (gpu.shared_bytes + _RESERVED_BYTES) // occupancy - _RESERVED_BYTES
        room -= resources.reserved_bytes(problem, tile, is_split=splits != 1)
        sms = gpu.sms_in_clusters(tile.cluster_size * tile.split_k)
        row = described._replace(cluster_m=down, cluster_n=across, sms=sms)
        for mma_n in range(below + step, widest.mma_n + 1, step):
            stages = min(config.num_stages, room // ((row.mma_m + mma_n) * row.k_bytes + scales))
            if stages > 2:
                yield row._replace(mma_n=mma_n, stages=stages, splits=splits)


def _all_tiles(problem: Problem, configs: Sequence[triton.Config]) -> Tiles:
    """They depend on the problem's types, layouts and epilogue, and not on its sizes."""
    layouts = problem.a.rows_aligned, problem.b.rows_aligned, resources.has_store_warps(problem)
    types = problem.a.dtype, problem.out.dtype, any(problem.epilogue), bool(problem.epilogue.c)
    gate = problem.gated, bool(problem.epilogue.pre_activation)
    stores = problem.triangle, resources.stores_from_registers(problem)
    scales = [x.quantization and x.quantization.block_rows for x in (problem.a, problem.b)]
    kind = *types, *layouts, *gate, *stores, problem.promotion_depth, *scales
    key = problem.gpu, *kind, *map(id, configs)
    if key not in _known:
        rows = [row for config in configs for row in _variants(problem, config)]
        _known[key] = Tiles(*np.array(rows, dtype=np.float64).reshape(-1, len(Tiles._fields)).T)
    return _known[key]


def _invariant_splits(problem: Problem) -> int:
    """Few rows by a narrow, deep weight would leave most SMs idle, so for that every M splits K."""
    return 2 if problem.n < 1024 and problem.k >= 8192 else 1


def _tile(problem: Problem, row: Tiles) -> TileConfig:
    return tile_of(
        *((row.mma_n, row.mma_m) if row.swap else (row.mma_m, row.mma_n)),
        row.k_bytes // problem.a.dtype.itemsize,
        num_warps=WGMMA.warps * min(2, row.warpgroups),
        num_stages=row.stages,
        split_k=row.splits,
        loop="wgmma",
        cluster=row.cluster_m,
        cluster_n=row.cluster_n,
        swap=bool(row.swap),
    )


def rank(sizes: Sequence[Problem], configs: Sequence[triton.Config]) -> Estimates:
    """The clocks of the best tiles, likeliest first.

    `sizes` is the problem, and then any larger ones that will run with the same tile.
    """
    problem = sizes[0]
    tiles = _all_tiles(problem, configs)
    count = wgmma_model.count_tiles(sizes[-1], tiles)
    k_tiles = np.ceil(problem.k * problem.a.dtype.itemsize / tiles.k_bytes)
    fills = tiles.splits == FILL_THE_GPU
    splits = np.where(
        fills, np.maximum(1, np.minimum(tiles.sms // count, k_tiles // 2)), tiles.splits
    )
    if problem.invariant and problem.accumulator.is_floating_point:
        usable = ~fills & (splits == _invariant_splits(problem))
    else:
        in_cluster = resources.can_sum_splits(problem)
        fits = (splits == 1) | (in_cluster & (count * splits <= tiles.sms) & (k_tiles >= splits))
        usable = np.where(fills, splits > (resources.MAX_CLUSTER if in_cluster else 1), fits)
    if not usable.any():
        return {}
    tiles = Tiles(*(field[usable] for field in tiles._replace(splits=splits)))
    works = [wgmma_model.count_work(each, tiles, fills[usable]) for each in sizes]
    clocks, *larger = (wgmma_model.clocks(tiles, work) for work in works)
    overall = sum(larger, clocks)
    clocks = overall * (clocks.min() / overall.min())  # the level is still that of this problem
    best = np.argsort(clocks, kind="stable")[:_KEPT]
    rows = np.array(tiles)[:, best].T.astype(int).tolist()
    return {
        _tile(problem, Tiles(*row)): float(clocks[i]) for row, i in zip(rows, best, strict=True)
    }


def quick_tile(problem: Problem, tile: TileConfig) -> TileConfig:
    """A kernel holds the MMAs of every width up to its own, so a narrow one compiles fastest."""
    if not problem.is_plain or tile.split_k > 1 or (tile.mma_n <= 64 and tile.mma_m <= 128):
        return tile
    block_k = resources.SWIZZLE_BYTES // problem.a.dtype.itemsize
    sides = (64, 128) if tile.swap else (128, 64)
    return tile_of(*sides, block_k, num_warps=8, num_stages=8, loop="wgmma", swap=tile.swap)
