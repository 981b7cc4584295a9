"""Picks the few tiles, of all kernels together, that a first call compiles and times."""

import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any

from tritongemm.autotune import cost_model
from tritongemm.autotune.hooks import Request, SizedConfig, prune_all
from tritongemm.autotune.space import Estimates, Space
from tritongemm.core.tile_config import TileConfig

MAX_CANDIDATES = 4
_SHARED_BINARIES = 11  # that a problem and its siblings may compile between them
_WORTH_TIMING = 1.25  # times the best estimate
_WORTH_COMPARING = 1.6  # the same, for the best tile of each kernel
_HOPELESS_PATH = 2.5  # times the best estimate


def estimates_of(configs: Sequence[SizedConfig]) -> Estimates:
    """Their clocks, likeliest first. Hopeless paths are left out: timing them takes minutes."""
    best: dict[tuple[str | None, str | None], float] = {}
    ranked = sorted(configs, key=lambda config: config.clocks)
    for config in ranked:
        best.setdefault((config.tile.loop, config.tile.path), config.clocks)
    return {
        config.tile: config.clocks
        for config in ranked
        if config.tile.path is None
        or best[config.tile.loop, config.tile.path] <= _HOPELESS_PATH * ranked[0].clocks
    }


def estimate_all(space: Space, problem: Any) -> Estimates:
    """The whole tuning space, whatever the caches hold."""
    return estimates_of(prune_all(Request(space, problem)))


def _by_worth(space: Space, problem: Any, estimates: Estimates) -> list[TileConfig]:
    """The tiles that are worth timing, most worth it first."""
    tiles = [*estimates]
    best = estimates[tiles[0]]
    if best < 2 * cost_model.LAUNCH:  # the launch takes most of the time, whatever the tile
        return tiles[:1]
    close = [tile for tile in tiles if estimates[tile] <= _WORTH_TIMING * best]
    # The models rank one kernel's tiles better than they compare kernels and schedules.
    rivals = [tile for tile in tiles if estimates[tile] <= _WORTH_COMPARING * best]
    leaders = {(tile.loop, tile.teams): tile for tile in reversed(rivals)}.values()
    # One binary's best tiles are so alike that timing could not tell them apart.
    distinct = {space.binary(problem, tile): tile for tile in reversed(close)}.values()
    by_worth = [*sorted(leaders, key=tiles.index), *sorted(distinct, key=tiles.index), *close]
    return [*dict.fromkeys(by_worth)][:MAX_CANDIDATES]


@functools.lru_cache(maxsize=256)
def _shared_binaries(space: Space, siblings: tuple[Any, ...]) -> set[Hashable]:
    """Every sibling's first choice, then their second choices, and so on while there is room."""
    rankings = [
        [space.binary(each, tile) for tile in _by_worth(space, each, estimate_all(space, each))]
        for each in siblings
    ]
    in_turn = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*rankings)))
    return set(itertools.islice(dict.fromkeys(in_turn), _SHARED_BINARIES))


def shortlist(space: Space, problem: Any, estimates: Estimates) -> list[TileConfig]:
    """The tiles that are worth timing, likeliest first."""
    if space.is_modelled(problem):
        return [*estimates][:1]
    shared = _shared_binaries(space, tuple(space.siblings(problem)))
    among = {
        tile: estimates[tile]
        for tile in estimates
        if shared and space.binary(problem, tile) in shared
    }
    if min(among.values(), default=math.inf) > _WORTH_TIMING * min(estimates.values()):
        among = dict(estimates)  # sharing would cost too much
    return sorted(_by_worth(space, problem, among), key=estimates.__getitem__)
