"""A whole product: any repacking, then a loop, then any split-K sum."""

import dataclasses
from collections.abc import Hashable, Iterable

from tritongemm.kernels import mma_sync, pointer, repack, split_k, tma, wgmma
from tritongemm.kernels.loop import Loop
from tritongemm.problem import Arguments, Layout, Problem, Runner
from tritongemm.tuning import keys, rules
from tritongemm.tuning.tile import LOOP_NAMES, TileConfig

LOOPS: dict[str | None, Loop] = {
    "wgmma": wgmma.LOOP,
    "mma_sync": mma_sync.LOOP,
    "tma": tma.LOOP,
    "pointer": pointer.LOOP,
}


def _as_taken(problem: Problem, loop: Loop, operand: Layout) -> Layout:
    """The operand itself, else a copy: if possible one that is not transposed."""
    along_k = repack.packed_layout(operand, problem.batch)
    along_outer = repack.packed_layout(operand.transposed, problem.batch).transposed
    copies = (along_outer, along_k) if operand.row_stride == 1 else (along_k, along_outer)
    return next(layout for layout in (operand, *copies) if loop.takes(problem, layout))


def repacked(problem: Problem, loop: Loop) -> Problem:
    """The problem with its operands as `loop` reads them."""
    return problem._replace(
        a=_as_taken(problem, loop, problem.a), b=_as_taken(problem, loop, problem.b)
    )


def demands(problem: Problem, tile: TileConfig) -> rules.Demands:
    loop = LOOPS[tile.loop]
    if tile.split_k == 1:
        return loop.demands(problem, tile)
    spans = loop.demands(split_k.spans_problem(problem, tile.split_k), tile)
    return spans._replace(workspace_bytes=split_k.workspace_bytes(problem, tile.split_k))


def broken_rules(problem: Problem, tile: TileConfig) -> Iterable[str]:
    """Why this tile cannot run; nothing if it can."""
    if tile.loop is None:
        return [f"loop: it must name one of {', '.join(LOOP_NAMES)}"]
    if not (loop := LOOPS[tile.loop]).serves(problem):
        return [f"loop: {tile.loop} needs {loop.needs}"]
    return rules.broken_rules(problem.gpu, tile, demands(problem, tile))


def binary(problem: Problem, tile: TileConfig) -> Hashable:
    """Equal wherever the loop's compiled kernel is. Triton specialises on multiples of 16."""
    loop = LOOPS[tile.loop]
    inner = repacked(problem, loop)
    if tile.split_k > 1:
        inner = split_k.spans_problem(inner, tile.split_k)
    layouts = [
        (keys.layout_word(layout), layout.row_stride % 16 == 0, layout.column_stride % 16 == 0)
        for layout in (inner.a, inner.b, inner.out)
    ]
    unsplit, splits = dataclasses.replace(tile, split_k=1), tile.split_k
    return unsplit, splits > 1, splits % 16 == 0, *layouts, loop.variant(inner, tile)


def prepare(problem: Problem, tile: TileConfig) -> Runner:
    loop = LOOPS[tile.loop]
    taken = repacked(problem, loop)
    if tile.split_k > 1:
        multiply = split_k.prepare(taken, tile.split_k, lambda spans: loop.prepare(spans, tile))
    else:
        multiply = loop.prepare(taken, tile)
    if taken == problem:
        return multiply

    if not demands(problem, tile).persistent:
        # Programs that started during a copy would crowd onto the first SMs that it frees.
        problem = problem._replace(gpu=problem.gpu._replace(dependent_launch=False))
    copy_a, copy_b = (
        (lambda operand: operand) if source == target else repack.prepare(problem, source, target)
        for source, target in ((problem.a, taken.a), (problem.b, taken.b))
    )

    def run(arguments: Arguments) -> None:
        multiply(arguments._replace(a=copy_a(arguments.a), b=copy_b(arguments.b)))

    return run
