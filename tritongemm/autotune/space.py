"""What a kernel declares to be tuned, and which of its tiles a first call tries."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tritongemm.autotune import cost_model
from tritongemm.core.tile_config import TileConfig

MAX_CANDIDATES = 4
_SHARED_BINARIES = 11
_WORTH_TIMING = 1.25  # times the best estimate


class Space(NamedTuple):
    """Each function takes the kernel's own problem: any hashable that has a `.gpu`."""

    name: str
    key: Callable[[Any], str]  # types, layouts and sizes; the tuner adds the name and the GPU
    estimates: Callable[[Any], Mapping[TileConfig, float]]  # the legal tiles, with their clocks
    broken_rules: Callable[[Any, TileConfig], Iterable[str]]
    prepare: Callable[[Any, TileConfig], Callable[[Any], None]]  # gives a function of the arguments
    # The tensor among the arguments that is both read and written.
    updated: Callable[[Any, Any], torch.Tensor | None] = lambda *_: None
    # Problems that one program tends to meet together, and that should share compiled kernels.
    siblings: Callable[[Any], Sequence[Any]] = lambda _: ()
    # Equal wherever a problem and a tile need the same compiled kernel.
    binary: Callable[[Any, TileConfig], Hashable] = lambda _, tile: tile


def ranked(estimates: Mapping[TileConfig, float]) -> list[TileConfig]:
    return sorted(estimates, key=estimates.__getitem__)


@functools.lru_cache(maxsize=256)
def _shared_binaries(space: Space, siblings: tuple[Any, ...]) -> set[Hashable]:
    """Every sibling's first choice, then their second choices, and so on while there is room."""
    rankings = [
        [space.binary(sibling, tile) for tile in ranked(space.estimates(sibling))[:MAX_CANDIDATES]]
        for sibling in siblings
    ]
    in_turn = itertools.chain.from_iterable(zip(*rankings, strict=False))
    return set(itertools.islice(dict.fromkeys(in_turn), _SHARED_BINARIES))


def shortlist(space: Space, problem: Any) -> list[TileConfig]:
    """The few tiles that are worth timing, likeliest first."""
    estimates = space.estimates(problem)
    tiles, shared = ranked(estimates), _shared_binaries(space, tuple(space.siblings(problem)))
    tiles = [tile for tile in tiles if space.binary(problem, tile) in shared] or tiles
    best = estimates[tiles[0]]
    if best < 2 * cost_model.LAUNCH:  # no tile can win back much of a launch
        return tiles[:1]
    return [tile for tile in tiles[:MAX_CANDIDATES] if estimates[tile] <= _WORTH_TIMING * best]
