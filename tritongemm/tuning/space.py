"""What a kernel declares to be tuned, and which of its tiles a first call tries."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tritongemm.tuning import model
from tritongemm.tuning.tile import TileConfig

MAX_CANDIDATES = 4
_SHARED_KERNELS = 10
_WORTH_TIMING = 1.25  # times the best estimate


class Space(NamedTuple):
    """Each function takes the kernel's own problem: any hashable that has a `.gpu`."""

    name: str
    key: Callable[[Any], str]  # types, layouts and sizes; the tuner adds the name and the GPU
    estimates: Callable[[Any], Mapping[TileConfig, float]]  # the legal tiles, with their clocks
    broken_rules: Callable[[Any, TileConfig], Iterable[str]]
    prepare: Callable[[Any, TileConfig], Callable[[Any], None]]  # gives a function of the arguments
    # The tensor among the arguments that is both read and written.
    updated: Callable[[Any], torch.Tensor | None] = lambda _: None
    # Problems that one program tends to meet together, and that should share compiled kernels.
    siblings: Callable[[Any], Sequence[Any]] = lambda _: ()


def kernel_of(tile: TileConfig) -> TileConfig:
    """Equal for tiles that share a binary: Triton sees only whether 16 divides a split."""
    return dataclasses.replace(tile, split_k=min(tile.split_k, 2) if tile.split_k % 16 else 16)


def ranked(estimates: Mapping[TileConfig, float]) -> list[TileConfig]:
    return sorted(estimates, key=estimates.__getitem__)


@functools.lru_cache(maxsize=256)
def _shared_kernels(space: Space, siblings: tuple[Any, ...]) -> set[TileConfig]:
    """Every sibling's first choice, then their second choices, and so on while there is room."""
    rankings = [ranked(space.estimates(sibling)) for sibling in siblings]
    in_turn = itertools.chain.from_iterable(zip(*rankings, strict=False))
    return set(itertools.islice(dict.fromkeys(map(kernel_of, in_turn)), _SHARED_KERNELS))


def shortlist(space: Space, problem: Any) -> list[TileConfig]:
    """The few tiles that are worth timing, likeliest first."""
    estimates = space.estimates(problem)
    tiles, shared = ranked(estimates), _shared_kernels(space, tuple(space.siblings(problem)))
    tiles = [tile for tile in tiles if kernel_of(tile) in shared] or tiles
    best = estimates[tiles[0]]
    if best < 1.5 * model.LAUNCH:  # no tile can win back much of a launch
        return tiles[:1]
    return [tile for tile in tiles[:MAX_CANDIDATES] if estimates[tile] <= _WORTH_TIMING * best]
