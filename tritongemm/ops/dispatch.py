"""Which loops and tiles a dense product tries."""

import dataclasses
import itertools
from collections.abc import Iterator

from tritongemm.hardware import INTERPRETED
from tritongemm.kernels import product
from tritongemm.kernels.repack import repays_copy
from tritongemm.problem import Problem, ceil_div, floor_power_of_2
from tritongemm.tuning import model
from tritongemm.tuning.autotune import Tuner
from tritongemm.tuning.tile import TileConfig


def choose_loops(problem: Problem) -> list[str]:
    """The best loop that this GPU has for these types, and the portable one.

    A loop that cannot read an operand as it lies is left out unless a copy repays itself.
    """
    for name in () if INTERPRETED else ("wgmma", "mma_sync", "tma"):
        loop = product.LOOPS[name]
        operands = (problem.a, problem.b)
        if loop.serves(problem):
            if all(loop.takes(problem, x) or repays_copy(problem, x) for x in operands):
                return [name, "pointer"]
            break
    return ["pointer"]


def is_legal(problem: Problem, tile: TileConfig) -> bool:
    return not any(product.broken_rules(problem, tile))


def _split_counts(problem: Problem, tile: TileConfig) -> set[int]:
    """No split, and the one that fills the GPU, if each span still has two steps."""
    steps = problem.count_steps(tile.block_k)
    splits = min(problem.gpu.sm_count // problem.count_tiles(tile.height, tile.width), steps // 2)
    return {1, ceil_div(steps, ceil_div(steps, splits))} if splits > 1 else {1}


def loop_tiles(problem: Problem, name: str) -> Iterator[TileConfig]:
    """A loop's legal tiles, each with as many of its stages as fit and are of use."""
    for height, width, k_bytes, warps, stages in product.LOOPS[name].tiles(problem):
        block_k = k_bytes // problem.a.dtype.itemsize
        deepest = min(stages, 4) if problem.k <= 4 * block_k else stages
        block_m, block_n = floor_power_of_2(height), floor_power_of_2(width)
        extras = {"extra_m": height - block_m, "extra_n": width - block_n}
        tile = TileConfig(block_m, block_n, block_k, num_warps=warps, loop=name, **extras)
        for splits in _split_counts(problem, tile):
            depths = (
                dataclasses.replace(tile, num_stages=depth, split_k=splits)
                for depth in range(deepest, 1, -1)
            )
            yield from itertools.islice((t for t in depths if is_legal(problem, t)), 1)


def estimates(problem: Problem) -> dict[TileConfig, float]:
    """The model's clocks for each tile in the running. No large one is half empty."""
    clocks = {}
    for name in choose_loops(problem):
        taken = product.repacked(problem, product.LOOPS[name])
        for tile in loop_tiles(problem, name):
            if tile.height < max(128, 2 * problem.m) and tile.width < max(128, 2 * problem.n):
                clocks[tile] = model.clocks(problem, taken, tile)
    return clocks


def candidates(problem: Problem) -> list[TileConfig]:
    """The few tiles that are worth timing, likeliest first."""
    return model.shortlist(estimates(problem))


def with_loop(problem: Problem, tile: TileConfig) -> TileConfig:
    """A user's tile on the loop that it names, or else on the first that can run it."""
    reasons = ""
    for name in [tile.loop] if tile.loop else choose_loops(problem):
        placed = dataclasses.replace(tile, loop=name)
        if not (broken := "; ".join(product.broken_rules(problem, placed))):
            return placed
        reasons += f" With loop={name!r}, {broken}."
    raise ValueError(f"config {tile} cannot run.{reasons} One that can: {candidates(problem)[0]!r}")


tuned_product = Tuner(candidates, is_legal, product.prepare)
