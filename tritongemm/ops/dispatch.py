"""Which loops and tiles a dense product tries."""

import dataclasses
import functools
from collections.abc import Iterator

import torch

from tritongemm.hardware import INTERPRETER
from tritongemm.kernels import product
from tritongemm.kernels.repack import repays_copy
from tritongemm.problem import Arguments, Layout, Problem, Terms, ceil_div
from tritongemm.tuning import keys, model, rules
from tritongemm.tuning.space import Space
from tritongemm.tuning.tile import TileConfig, tile_of
from tritongemm.tuning.tuner import Tuner

_FAST_LOOPS = ("wgmma", "mma_sync", "tma")
_FEW_ROWS = sorted({1, *map(keys.side_bucket, range(1, 513))})


def choose_loops(problem: Problem) -> list[str]:
    """The best loop that this GPU has for these types, and the portable one.

    A loop that cannot read an operand as it lies is left out unless a copy repays itself.
    """
    for name in () if problem.gpu == INTERPRETER else _FAST_LOOPS:
        loop = product.LOOPS[name]
        operands = (problem.a, problem.b)
        if loop.serves(problem):
            if all(loop.takes(problem, x) or repays_copy(problem, x) for x in operands):
                return [name, "pointer"]
            break
    return ["pointer"]


def is_legal(problem: Problem, tile: TileConfig) -> bool:
    return not any(product.broken_rules(problem, tile))


def _split_counts(problem: Problem, tile: TileConfig) -> list[int]:
    """No split, and the one that fills the GPU, if each span still has two steps."""
    steps = problem.count_steps(tile.block_k)
    splits = min(problem.gpu.sm_count // problem.count_tiles(tile.height, tile.width), steps // 2)
    return [1, ceil_div(steps, ceil_div(steps, splits))] if splits > 1 else [1]


def loop_tiles(problem: Problem, name: str) -> Iterator[TileConfig]:
    """A loop's legal tiles, each with as many of its stages as fit and are of use."""
    for height, width, k_bytes, warps, stages in product.LOOPS[name].tiles(problem):
        block_k = k_bytes // problem.a.dtype.itemsize
        stages = min(stages, 4) if problem.k <= 4 * block_k else stages
        tile = tile_of(height, width, block_k, num_warps=warps, num_stages=stages, loop=name)
        for splits in _split_counts(problem, tile):
            split = dataclasses.replace(tile, split_k=splits)
            if fitted := rules.deepest(split, functools.partial(is_legal, problem)):
                yield fitted


def estimates(problem: Problem) -> dict[TileConfig, float]:
    """The model's clocks for each tile in the running. No large one is half empty."""
    clocks = {}
    for name in choose_loops(problem):
        taken = product.repacked(problem, product.LOOPS[name])
        for tile in loop_tiles(problem, name):
            if tile.height < max(128, 2 * problem.m) and tile.width < max(128, 2 * problem.n):
                clocks[tile] = model.clocks(problem, taken, tile, product.demands(problem, tile))
    return clocks


def _other_batch_sizes(problem: Problem) -> list[Problem]:
    """A served model multiplies one weight by any few rows."""

    def with_rows(layout: Layout, rows: int) -> Layout:
        pitch = layout.row_stride or layout.columns
        return layout._replace(rows=rows, row_stride=pitch if rows > 1 else 0)

    if problem.m > _FEW_ROWS[-1]:
        return []
    return [
        problem._replace(a=with_rows(problem.a, m), out=with_rows(problem.out, m), terms=Terms())
        for m in _FEW_ROWS
    ]


def _updated(arguments: Arguments) -> torch.Tensor | None:
    c, out = arguments.terms[-1], arguments.out
    return out if c is not None and c.data_ptr() == out.data_ptr() else None


def _loops_for(problem: Problem, tile: TileConfig) -> list[str]:
    """Every loop that could run the problem: the tile's own first, then those that suit."""
    names = dict.fromkeys([tile.loop, *choose_loops(problem), *_FAST_LOOPS])
    return [name for name in names if name and product.LOOPS[name].serves(problem)]


def nearest_legal(problem: Problem, tile: TileConfig) -> TileConfig:
    return rules.nearest_legal(
        tile, _loops_for(problem, tile), functools.partial(is_legal, problem)
    )


def with_loop(problem: Problem, tile: TileConfig) -> TileConfig:
    """A user's tile on the loop that it names, or else on the first that can run it."""
    loops = [tile.loop] if tile.loop else _loops_for(problem, tile)
    placed = {name: dataclasses.replace(tile, loop=name) for name in loops}
    if legal := [each for each in placed.values() if is_legal(problem, each)]:
        return legal[0]
    nearest = nearest_legal(problem, tile)
    shown = placed[tile.loop or str(nearest.loop)]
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
tuner = Tuner(DENSE)
