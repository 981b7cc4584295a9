"""Finds a tile to run while the best one compiles in the background.

It must give the same bits, or a program's results would depend on when a compile ends.
"""

import dataclasses
from collections.abc import Hashable

from tritongemm.core.problem import Problem
from tritongemm.core.tile_config import TileConfig
from tritongemm.kernels.dispatch import candidates, precompile, whole_gemm
from tritongemm.kernels.dispatch.registry import SPECS

_have_run: dict[Hashable, TileConfig] = {}  # one tile of each compiled kernel


def _kernel_key(problem: Problem, tile: TileConfig) -> Hashable:
    """Tells kernels apart nearly as well as Triton does, at a tenth of the cost."""
    terms = [layout and layout.dtype for layout in problem.epilogue]
    activation = problem.activation, problem.gated, problem.derivative
    options = problem.precision, problem.has_alpha, *map(bool, problem.indices)
    return problem.gpu, whole_gemm.binary(problem, tile), activation, *terms, *options


def note(problem: Problem, tile: TileConfig) -> None:
    _have_run.setdefault(_kernel_key(problem, tile), tile)


def has_run(problem: Problem, tile: TileConfig) -> bool:
    return _kernel_key(problem, tile) in _have_run


def _can_stand_in(problem: Problem, tile: TileConfig, best: TileConfig) -> bool:
    return candidates.is_legal(problem, tile) and whole_gemm.have_same_bits(problem, tile, best)


def find(problem: Problem, best: TileConfig) -> TileConfig:
    """The best tile that has run. Failing that, one that compiles quickly, or else `best`."""
    alone = {"split_k": best.split_k, "cluster": 1, "cluster_n": 1}
    known = [
        dataclasses.replace(tile, **alone)  # type: ignore[arg-type]
        for tile in list(_have_run.values())
        if tile.loop == best.loop
    ]
    usable = [
        tile for tile in known if _can_stand_in(problem, tile, best) and has_run(problem, tile)
    ]
    for tile in sorted(usable, key=lambda tile: candidates.clocks_of(problem, tile)):
        if not precompile.missing_kernels(problem, tile):
            return tile
    quick = SPECS[best.loop].quick_tile(problem, best)
    return quick if _can_stand_in(problem, quick, best) else best
