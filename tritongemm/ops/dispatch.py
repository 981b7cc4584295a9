"""Which loops, paths and tiles a product tries."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

import torch

from tritongemm.hardware import INTERPRETER
from tritongemm.kernels import copies, product, weights_plan
from tritongemm.kernels.repack import repays_copy
from tritongemm.problem import Arguments, Layout, Problem, Terms, ceil_div
from tritongemm.tuning import keys, model, rules
from tritongemm.tuning.space import Space
from tritongemm.tuning.tile import PATH_NAMES, WEIGHTS_LOOPS, Route, TileConfig, tile_of
from tritongemm.tuning.tuner import Tuner

_FAST_LOOPS = ("wgmma", "mma_sync", "tma")
_GATHERING_LOOPS = ("wgmma", "mma_sync")
_HOPELESS_PATH = 2.5  # times the best estimate
_MOST_ROWS_WITHOUT_A_COPY = 256  # of weights. It ends a bucket, so no stored tile crosses it
_FEW_ROWS = sorted({1, *map(keys.side_bucket, range(1, 513))})


def choose_loops(problem: Problem) -> list[str]:
    """For plain operands: the best loop that this GPU has for these types, and the portable one.

    A loop that cannot read an operand as it lies is left out unless a copy repays itself.
    """
    if problem.sliding and problem.gpu != INTERPRETER:
        serving = [name for name in _GATHERING_LOOPS if product.LOOPS[name].serves(problem)]
        return serving if serving and problem.has_short_taps else [*serving, "pointer"]
    for name in () if problem.gpu == INTERPRETER else _FAST_LOOPS:
        loop = product.LOOPS[name]
        operands = (problem.a, problem.b)
        if name == "mma_sync" and problem.a.dtype == problem.b.dtype == torch.int8:
            continue  # `tl.dot` issues the same instruction
        if loop.serves(problem):
            if all(loop.takes(problem, x) or repays_copy(problem, x) for x in operands):
                return [name, "pointer"]
            break
    return ["pointer"]


def choose_routes(problem: Problem) -> list[Route]:
    """The loops and paths in the running. The cost model, then timing, decides between them."""
    if problem.decoding:
        decoded = copies.on_path(problem, product.LOOPS["pointer"], "float")
        copying = choose_loops(decoded) if problem.m > _MOST_ROWS_WITHOUT_A_COPY else []
        readable = weights_plan.takes(problem, problem.b) or repays_copy(problem, problem.b)
        routes = [Route(name, "widen") for name in (*WEIGHTS_LOOPS * readable, "pointer")]
        routes += [Route(name, "float") for name in copying]
        return [route for route in routes if not product.obstacle(problem, *route)]
    if problem.sliding and not problem.k:  # there is nothing to copy
        return [Route("pointer", "widen" if problem.needs_path else None)]
    if not problem.has_packed_operand:
        return [Route(name) for name in choose_loops(problem)]
    routes, rates = [], problem.gpu.rates
    if problem.gpu == INTERPRETER:
        routes += [Route("pointer", "planes")]
    else:
        routes += [Route("wgmma", "planes"), Route("mma_sync", "planes")] if rates.bit else []
        routes += [Route("mma_sync", "int4")] if rates.int4 else []
        routes += [Route("mma_sync", "widen")] if 4 in (problem.a.bits, problem.b.bits) else []
    as_bytes = copies.on_path(problem, product.LOOPS["pointer"], "int8")
    routes += [Route("pointer", "widen"), *(Route(name, "int8") for name in choose_loops(as_bytes))]
    return [route for route in routes if not product.obstacle(problem, *route)]


def is_legal(problem: Problem, tile: TileConfig) -> bool:
    return not any(product.broken_rules(problem, tile))


def _split_counts(problem: Problem, tile: TileConfig) -> list[int]:
    """No split, and those that fill the GPU, if each span still has two steps."""
    if problem.out.picked_rows or problem.out.picked_columns or not problem.can_split:
        return [1]
    steps = problem.count_steps(tile.block_k)
    tiles, counts = problem.count_tiles(tile.height, tile.width), {1}
    for programs in (1, 2) if tile.loop in WEIGHTS_LOOPS else (1,):  # on an SM
        if (splits := min(programs * problem.gpu.sm_count // tiles, steps // 2)) > 1:
            counts.add(ceil_div(steps, ceil_div(steps, splits)))
    return sorted(counts)


def loop_tiles(problem: Problem, name: str, path: str | None = None) -> Iterator[TileConfig]:
    """A loop's legal tiles, each with as many of its stages as fit and are of use."""
    loop = product.LOOPS[name]
    on_path = copies.on_path(problem, loop, path)
    for height, width, block_k, warps, stages in loop.tiles(on_path):
        steps = on_path.count_steps(block_k) * math.prod(on_path.planes)
        stages = min(stages, 4) if steps <= 4 and not problem.sliding else stages
        tile = tile_of(
            height, width, block_k, num_warps=warps, num_stages=stages, loop=name, path=path
        )
        for splits in _split_counts(problem, tile):
            split = dataclasses.replace(tile, split_k=splits)
            if fitted := rules.deepest(split, functools.partial(is_legal, problem)):
                yield fitted


def _clocks(problem: Problem, tile: TileConfig) -> float:
    taken, demands = product.as_taken(problem, tile), product.demands(problem, tile)
    return model.clocks(problem, taken, tile, demands)


def _route_estimates(problem: Problem, route: Route) -> dict[TileConfig, float]:
    """No large tile is half empty."""
    return {
        tile: _clocks(problem, tile)
        for tile in loop_tiles(problem, *route)
        if tile.height < max(128, 2 * problem.m)
        and tile.width < 2 * max(64, problem.n, problem.best_of)
    }


def estimates(problem: Problem) -> dict[TileConfig, float]:
    """The model's clocks for each tile in the running."""
    routes = [
        found for route in choose_routes(problem) if (found := _route_estimates(problem, route))
    ]
    if problem.needs_path:  # paths lie so far apart that timing them all would take minutes
        limit = _HOPELESS_PATH * min(min(found.values()) for found in routes)
        routes = [found for found in routes if min(found.values()) <= limit]
    return {tile: clocks for found in routes for tile, clocks in found.items()}


def _other_batch_sizes(problem: Problem) -> list[Problem]:
    """A served model multiplies one weight by any few rows."""

    def with_rows(layout: Layout, rows: int) -> Layout:
        pitch = layout.row_stride or (
            layout.packing.row_size(layout.columns) if layout.packing else layout.columns
        )
        return layout._replace(rows=rows, row_stride=pitch if rows > 1 else 0)

    if problem.m > _FEW_ROWS[-1]:
        return []
    return [
        problem._replace(a=with_rows(problem.a, m), out=with_rows(problem.out, m), terms=Terms())
        for m in _FEW_ROWS
    ]


def _updated(problem: Problem, arguments: Arguments) -> torch.Tensor | None:
    c, out = arguments.terms[-1], arguments.out
    return out if problem.adds or (c is not None and c.data_ptr() == out.data_ptr()) else None


def _routes_for(problem: Problem, tile: TileConfig) -> list[Route]:
    """Every route that could run the problem: those that the tile names, then those that suit."""
    others = itertools.product(product.LOOPS, (None, *PATH_NAMES))
    routes = dict.fromkeys([*choose_routes(problem), *itertools.starmap(Route, others)])
    possible = [route for route in routes if not product.obstacle(problem, *route)]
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
    faults = "".join(f"\n  {fault}" for fault in product.broken_rules(problem, shown))
    raise ValueError(
        f"config {shown} breaks the rules for tiles:{faults}\n"
        f"The nearest legal tile is {nearest}:\n  {nearest!r}"
    )


DENSE = Space(
    name="dense",
    key=keys.product_key,
    estimates=estimates,
    broken_rules=product.broken_rules,
    prepare=product.prepare,
    updated=_updated,
    siblings=_other_batch_sizes,
    binary=product.binary,
)
INDEXED = DENSE._replace(name="indexed", key=keys.indexed_key, siblings=lambda _: ())
CONVOLUTION = INDEXED._replace(name="convolution", key=keys.convolution_key)
SCORES = INDEXED._replace(name="scores", key=keys.scores_key)
TUNERS = tuple(map(Tuner, (DENSE, INDEXED, CONVOLUTION, SCORES)))
tuner, indexed_tuner, _convolution_tuner, _scores_tuner = TUNERS


def tuner_for(problem: Problem) -> Tuner:
    if problem.sliding:
        return _convolution_tuner
    return _scores_tuner if problem.metric else indexed_tuner if problem.is_indexed else tuner
