"""Fits a kernel's `triton.Config`s to a problem, and finds the kernel for a user's tile."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import triton

from tritongemm.autotune import cost_model, keys, rules, wgmma_model
from tritongemm.autotune.space import Estimates
from tritongemm.core.problem import Problem
from tritongemm.core.rounding import ceil_div
from tritongemm.core.tile_config import PATH_NAMES, WEIGHT_ONLY_KERNELS, Route, TileConfig
from tritongemm.kernels.dispatch import operand_copies, whole_gemm
from tritongemm.kernels.dispatch.registry import KERNELS, SPECS, kernels_for
from tritongemm.kernels.dispatch.routes import choose_routes
from tritongemm.kernels.gemm.spec import applies_to
from tritongemm.runtime.triton_internals import configs_of


def is_legal(problem: Problem, tile: TileConfig) -> bool:
    return not any(whole_gemm.broken_rules(problem, tile))


def _programs_on_an_sm(problem: Problem, tile: TileConfig) -> tuple[int, ...]:
    """The occupancies that split-K should aim at. Without a pipeline, only others hide a wait."""
    if tile.loop in WEIGHT_ONLY_KERNELS or tile.height == 1:
        return 1, 2
    if tile.loop == "mma_sync" and problem.a.dtype.is_floating_point:
        return 1, 2, 3, 5  # float64's MMAs are slow, so splits that even out the waves cost little
    waits = tile.loop == "pointer" and cost_model.loads_singly(whole_gemm.as_read(problem, tile))
    return (1, 4) if waits else (1,)


def _split_counts(problem: Problem, tile: TileConfig) -> list[int]:
    """No split, and the splits that fill the GPU while each still has two k-tiles."""
    picked = problem.out.indexed_rows or problem.out.indexed_columns
    in_order = problem.invariant and problem.accumulator.is_floating_point
    if (
        picked
        or in_order
        or problem.derivative
        or not problem.can_split
        or tile.teams * tile.cluster > 1
    ):
        return [1]
    k_tiles = problem.count_k_tiles(tile.block_k)
    tiles, counts = problem.count_tiles(tile.height, tile.width), {1}
    for programs in _programs_on_an_sm(problem, tile):
        if (
            splits := min(programs * problem.gpu.sm_count // tiles, k_tiles // 2, rules.MAX_SPLITS)
        ) > 1:
            counts.add(ceil_div(k_tiles, ceil_div(k_tiles, splits)))
    return sorted(counts)


def _sized(
    problem: Problem, route: Route, configs: Sequence[triton.Config]
) -> Iterator[TileConfig]:
    """The legal tiles that these configs give, each with the stages that fit and are of use."""
    spec = SPECS[route.loop]
    on_path = operand_copies.on_path(problem, spec, route.path)
    applying = (config for config in configs if applies_to(on_path, config))
    for tile in dict.fromkeys(spec.size_config(on_path, config) for config in applying):
        k_tiles = on_path.count_k_tiles(tile.block_k) * math.prod(on_path.planes)
        stages = min(tile.num_stages, 4) if k_tiles <= 4 and not problem.conv else tile.num_stages
        tile = dataclasses.replace(tile, num_stages=stages, **route._asdict())
        for splits in _split_counts(problem, tile):
            split = dataclasses.replace(tile, split_k=splits) if splits > 1 else tile
            if fitted := rules.deepest(split, functools.partial(is_legal, problem)):
                yield fitted


def kernel_tiles(problem: Problem, name: str, path: str | None = None) -> Iterator[TileConfig]:
    """All of one kernel's legal tiles for this problem, however unlikely."""
    return _sized(problem, Route(name, path), configs_of(kernels_for(problem)[name]))


def clocks_of(problem: Problem, tile: TileConfig) -> float:
    read, needs = whole_gemm.as_read(problem, tile), whole_gemm.resource_needs(problem, tile)
    return cost_model.clocks(problem, read, whole_gemm.with_required_splits(problem, tile), needs)


def _is_filled(problem: Problem, tile: TileConfig) -> bool:
    """False for a large tile that is half empty, or ping-pong or clusters with too few tiles."""
    waves = problem.count_tiles(tile.height, tile.width) / problem.gpu.sm_count
    return (
        tile.height < max(128, 2 * problem.m)
        and tile.width < 2 * max(64, problem.n, problem.best_of)
        and waves > tile.teams - 1
        and (tile.cluster == 1 or (waves > 0.7 and problem.m > tile.height))
    )


def _ranked(problem: Problem, route: Route, configs: Sequence[triton.Config]) -> Estimates:
    """The best tiles by the kernel's own model, on a scale that compares with other kernels'."""
    spec = SPECS[route.loop]
    if not spec.rank:
        return {}
    is_modelled = wgmma_model.covers(problem)
    on_path = operand_copies.on_path(problem, spec, route.path)
    applying = [config for config in configs if applies_to(on_path, config)]
    by_read = collections.defaultdict(list)
    if is_modelled and problem.precision != "tf32":
        by_read[problem], applying = applying, []
    for config in applying:  # whether TF32 needs a copy depends on the tile
        widest = dataclasses.replace(spec.size_config(on_path, config), **route._asdict())
        if (read := whole_gemm.as_read(problem, widest)) == problem or not is_modelled:
            by_read[read].append(config)
    ranked: dict[TileConfig, float] = {}
    for read, alike in by_read.items():
        if is_modelled:
            sizes = [keys.resized(read, *keys.modelled_sizes(read))]
        else:
            sizes = [read, keys.largest_in_bucket(read)]
        more = cost_model.beside_kernel(problem, read)
        for tile, clocks in spec.rank(sizes, alike).items():
            ranked[dataclasses.replace(tile, path=route.path) if route.path else tile] = (
                clocks + more
            )
    if is_modelled or not ranked:  # no other kernel competes
        return ranked
    # The general model takes the MMAs' nominal rate, so its estimates of large GEMMs are lower.
    scale = min(1, min(clocks_of(problem, tile) for tile in ranked) / min(ranked.values()))
    return {tile: scale * clocks for tile, clocks in ranked.items()}


def estimate(problem: Problem, route: Route, configs: Sequence[triton.Config]) -> Estimates:
    """The cost model's clocks for each tile that these configs give on this route."""
    tiles = _sized(problem, route, [each for each in configs if "CLUSTERS" not in each.kwargs])
    estimates = {tile: clocks_of(problem, tile) for tile in tiles if _is_filled(problem, tile)}
    flexible = [each for each in configs if "CLUSTERS" in each.kwargs]
    return {**estimates, **_ranked(problem, route, flexible)}


def _routes_for(problem: Problem, tile: TileConfig) -> list[Route]:
    """Every route that could run the problem: first those that the tile names, then the likely
    ones.
    """
    others = itertools.product(KERNELS, (None, *PATH_NAMES))
    routes = dict.fromkeys([*choose_routes(problem), *itertools.starmap(Route, others)])
    possible = [route for route in routes if not whole_gemm.obstacle(problem, *route)]
    return sorted(possible, key=tile.departures)


def nearest_legal(problem: Problem, tile: TileConfig) -> TileConfig:
    return rules.nearest_legal(
        tile, _routes_for(problem, tile), functools.partial(is_legal, problem)
    )


def with_route(problem: Problem, tile: TileConfig) -> TileConfig:
    """A user's tile on the best route that agrees with it and can run it."""
    agreeing = [route for route in _routes_for(problem, tile) if not tile.departures(route)]
    placed = [dataclasses.replace(tile, **route._asdict()) for route in agreeing]
    if legal := [each for each in placed if is_legal(problem, each)]:
        by_clocks = functools.partial(clocks_of, problem)
        return min(legal, key=by_clocks) if problem.needs_path else legal[0]
    nearest = nearest_legal(problem, tile)
    shown = dataclasses.replace(
        tile, loop=tile.loop or nearest.loop, path=tile.path or nearest.path
    )
    faults = "".join(f"\n  {fault}" for fault in whole_gemm.broken_rules(problem, shown))
    raise ValueError(
        f"config {shown} breaks the rules for tiles:{faults}\n"
        f"The nearest legal tile is {nearest}:\n  {nearest!r}"
    )
