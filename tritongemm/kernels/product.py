"""A whole product: any repacking, then a loop, then any split-K sum."""

from collections.abc import Iterable

from tritongemm.kernels import mma_sync, pointer, repack, split_k, tma, wgmma
from tritongemm.kernels.loop import Loop, within
from tritongemm.problem import Arguments, Layout, Problem, Runner
from tritongemm.tuning.tile import TileConfig

LOOPS: dict[str | None, Loop] = {
    "wgmma": wgmma.LOOP,
    "mma_sync": mma_sync.LOOP,
    "tma": tma.LOOP,
    "pointer": pointer.LOOP,
}
MAX_SPLITS = 256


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


def broken_rules(problem: Problem, tile: TileConfig) -> Iterable[str]:
    """Why this tile cannot run; nothing if it can."""
    loop = LOOPS[tile.loop]
    if not loop.serves(problem):
        yield f"the {tile.loop} loop needs {loop.needs}"
        return
    if (tile.extra_m or tile.extra_n) and not loop.extras:
        yield f"extra_m and extra_n must be 0 in the {tile.loop} loop"
    if tile.split_k > 1:
        yield from within("split_k", tile.split_k, 1, MAX_SPLITS)
        if (needed := split_k.workspace_bytes(problem, tile.split_k)) > split_k.MAX_WORKSPACE_BYTES:
            yield f"its partial sums need {needed:,} bytes and may have 64 MiB; lower split_k"
        problem = split_k.spans_problem(problem, tile.split_k)
    yield from loop.broken_rules(problem, tile)


def prepare(problem: Problem, tile: TileConfig) -> Runner:
    loop = LOOPS[tile.loop]
    taken = repacked(problem, loop)
    if tile.split_k > 1:
        multiply = split_k.prepare(taken, tile.split_k, lambda spans: loop.prepare(spans, tile))
    else:
        multiply = loop.prepare(taken, tile)
    if taken == problem:
        return multiply

    copy_a, copy_b = (
        (lambda operand: operand) if source == target else repack.prepare(problem, source, target)
        for source, target in ((problem.a, taken.a), (problem.b, taken.b))
    )

    def run(arguments: Arguments) -> None:
        multiply(arguments._replace(a=copy_a(arguments.a), b=copy_b(arguments.b)))

    return run
