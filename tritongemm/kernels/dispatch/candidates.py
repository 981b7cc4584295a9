"""The tiles that a product's routes offer, and the route for a user's tile."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

from tritongemm.autotune import cost_model, rules
from tritongemm.core.problem import Problem
from tritongemm.core.rounding import ceil_div
from tritongemm.core.tile_config import PATH_NAMES, WEIGHT_ONLY_KERNELS, Route, TileConfig, tile_of
from tritongemm.kernels.dispatch import operand_copies, whole_gemm
from tritongemm.kernels.dispatch.routes import choose_routes

_HOPELESS_PATH = 2.5  # times the best estimate


def is_legal(problem: Problem, tile: TileConfig) -> bool:
    return not any(whole_gemm.broken_rules(problem, tile))


def _programs_on_an_sm(problem: Problem, tile: TileConfig) -> tuple[int, ...]:
    """Where no pipeline hides a program's waits, others must."""
    if tile.loop in WEIGHT_ONLY_KERNELS:
        return 1, 2
    waits = tile.loop == "pointer" and cost_model.loads_singly(whole_gemm.as_read(problem, tile))
    return (1, 4) if waits else (1,)


def _split_counts(problem: Problem, tile: TileConfig) -> list[int]:
    """No split, and those that fill the GPU, if each span still has two steps."""
    picked = problem.out.indexed_rows or problem.out.indexed_columns
    if picked or not problem.can_split or tile.teams * tile.cluster > 1:
        return [1]
    steps = problem.count_k_tiles(tile.block_k)
    tiles, counts = problem.count_tiles(tile.height, tile.width), {1}
    for programs in _programs_on_an_sm(problem, tile):
        if (splits := min(programs * problem.gpu.sm_count // tiles, steps // 2)) > 1:
            counts.add(ceil_div(steps, ceil_div(steps, splits)))
    return sorted(counts)


def kernel_tiles(problem: Problem, name: str, path: str | None = None) -> Iterator[TileConfig]:
    """A loop's legal tiles, each with as many of its stages as fit and are of use."""
    loop = whole_gemm.KERNELS[name]
    on_path = operand_copies.on_path(problem, loop, path)
    for height, width, block_k, warps, stages in loop.tiles(on_path):
        steps = on_path.count_k_tiles(block_k) * math.prod(on_path.planes)
        stages = min(stages, 4) if steps <= 4 and not problem.conv else stages
        tile = tile_of(
            height, width, block_k, num_warps=warps, num_stages=stages, loop=name, path=path
        )
        for form in loop.forms(tile):
            for splits in _split_counts(problem, form):
                split = dataclasses.replace(form, split_k=splits)
                if fitted := rules.deepest(split, functools.partial(is_legal, problem)):
                    yield fitted


def _clocks(problem: Problem, tile: TileConfig) -> float:
    taken, demands = whole_gemm.as_read(problem, tile), whole_gemm.demands(problem, tile)
    return cost_model.clocks(problem, taken, whole_gemm.with_required_splits(problem, tile), demands)


def _is_filled(problem: Problem, tile: TileConfig) -> bool:
    """No large tile is half empty, each team has a tile, and clusters take most of the GPU."""
    waves = problem.count_tiles(tile.height, tile.width) / problem.gpu.sm_count
    return (
        tile.height < max(128, 2 * problem.m)
        and tile.width < 2 * max(64, problem.n, problem.best_of)
        and waves > tile.teams - 1
        and (tile.cluster == 1 or (waves > 0.7 and problem.m > tile.height))
    )


def _route_estimates(problem: Problem, route: Route) -> dict[TileConfig, float]:
    tiles = filter(functools.partial(_is_filled, problem), kernel_tiles(problem, *route))
    return {tile: _clocks(problem, tile) for tile in tiles}


def estimates(problem: Problem) -> dict[TileConfig, float]:
    """The model's clocks for each tile in the running."""
    routes = [
        found for route in choose_routes(problem) if (found := _route_estimates(problem, route))
    ]
    if problem.needs_path:  # paths lie so far apart that timing them all would take minutes
        limit = _HOPELESS_PATH * min(min(found.values()) for found in routes)
        routes = [found for found in routes if min(found.values()) <= limit]
    return {tile: clocks for found in routes for tile, clocks in found.items()}


def _routes_for(problem: Problem, tile: TileConfig) -> list[Route]:
    """Every route that could run the problem: those that the tile names, then those that suit."""
    others = itertools.product(whole_gemm.KERNELS, (None, *PATH_NAMES))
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
        by_clocks = functools.partial(_clocks, problem)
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
