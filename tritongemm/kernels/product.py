"""A whole product: any copies, then a loop, then any split-K sum."""

import dataclasses
from collections.abc import Hashable, Iterable

from tritongemm.hardware import INTERPRETER
from tritongemm.kernels import (
    copies,
    decode,
    mma_sync,
    normalize,
    pointer,
    split_k,
    tma,
    weights,
    weights_tma,
    wgmma,
    window_sums,
)
from tritongemm.kernels.loop import Loop
from tritongemm.problem import Arguments, Problem, Runner
from tritongemm.tuning import keys, rules
from tritongemm.tuning.tile import LOOP_NAMES, PATH_NAMES, TileConfig

LOOPS: dict[str | None, Loop] = {
    "wgmma": wgmma.LOOP,
    "mma_sync": mma_sync.LOOP,
    "tma": tma.LOOP,
    "weights_tma": weights_tma.LOOP,
    "weights": weights.LOOP,
    "pointer": pointer.LOOP,
}


def as_taken(problem: Problem, tile: TileConfig) -> Problem:
    return copies.as_taken(problem, LOOPS[tile.loop], tile.path)


def with_spans(problem: Problem, tile: TileConfig) -> TileConfig:
    """The tile as it runs: split more often than it says, where int32 sums need that."""
    fewest = split_k.fewest_spans(problem, tile.block_k)
    return dataclasses.replace(tile, split_k=fewest) if tile.split_k < fewest else tile


def demands(problem: Problem, tile: TileConfig) -> rules.Demands:
    loop = LOOPS[tile.loop]
    problem = copies.on_path(problem, loop, tile.path)
    if not problem.can_split:
        return loop.demands(problem, tile)._replace(split_k=(1, 1))
    tile = with_spans(problem, tile)
    if tile.split_k == 1:
        return loop.demands(problem, tile)
    spans = loop.demands(split_k.spans_problem(problem, tile.split_k), tile)
    if tile.split_k == split_k.fewest_spans(problem, tile.block_k):
        return spans  # the limit on memory is for splits that only gain speed
    return spans._replace(workspace_bytes=split_k.workspace_bytes(problem, tile.split_k))


def obstacle(problem: Problem, name: str | None, path: str | None) -> str | None:
    """Why no tile can run in this loop on this path."""
    if name is None:
        return f"loop: it must name one of {', '.join(LOOP_NAMES)}"
    if path is None and problem.needs_path:
        return f"path: for these operands it must name one of {', '.join(PATH_NAMES)}"
    if path is not None and not problem.needs_path:
        return f"path: {path} needs a packed operand"
    if problem.decoding and path not in ("widen", "float"):
        return f"path: {path} needs integer activations; with floats it can be widen or float"
    if problem.decoding and path == "widen" and problem.a.bits > 16 and problem.gpu != INTERPRETER:
        return "path: widen needs 16-bit activations; take float"
    if path == "float" and not problem.decoding:
        return "path: float needs float activations"
    if problem.best_of and path not in ("planes", "widen"):
        return f"path: {path} would copy the database; a search takes planes or widen"
    if problem.best_of and path == "widen" and name != "pointer":
        return f"path: in {name}, widen would copy the database; take planes"
    if problem.sums_in_int64 and name != "pointer":
        return "loop: this sum needs int64 accumulators, which only pointer has"
    if path == "planes" and problem.longest_span and (problem.sums_in_int64 or problem.k >= 2**23):
        return "path: planes has int32 accumulators and row sums, which this K could overflow"
    if path == "int4" and (bits := max(problem.a.bits, problem.b.bits)) > 4:
        return f"path: int4 needs operands of at most 4 bits, and one has {bits}"
    if not (loop := LOOPS[name]).serves(copies.on_path(problem, loop, path)):
        return f"loop: {name} needs {loop.needs}"
    return None


def broken_rules(problem: Problem, tile: TileConfig) -> Iterable[str]:
    """Why this tile cannot run; nothing if it can."""
    if reason := obstacle(problem, tile.loop, tile.path):
        return [reason]
    return rules.broken_rules(problem.gpu, tile, demands(problem, tile))


def binary(problem: Problem, tile: TileConfig) -> Hashable:
    """Equal wherever the loop's compiled kernel is. Triton specialises on multiples of 16."""
    inner, tile = as_taken(problem, tile), with_spans(problem, tile)
    if tile.split_k > 1:
        inner = split_k.spans_problem(inner, tile.split_k)
    layouts: list[Hashable] = [
        (keys.layout_word(layout), layout.row_stride % 16 == 0, layout.column_stride % 16 == 0)
        for layout in (inner.a, inner.b, inner.out)
    ]
    unsplit, splits = dataclasses.replace(tile, split_k=1), tile.split_k
    if decoding := inner.decoding:
        layouts += [decoding.group_size, *(term and term.dtype for term in decoding[:2])]
    return unsplit, splits > 1, splits % 16 == 0, *layouts, LOOPS[tile.loop].variant(inner, tile)


def _for_copies(problem: Problem, tile: TileConfig) -> Problem:
    """Programs that started during a copy would crowd onto the first SMs that it frees."""
    if demands(problem, tile).residents == 1:
        return problem
    return problem._replace(gpu=problem.gpu._replace(dependent_launch=False))


def prepare(problem: Problem, tile: TileConfig) -> Runner:
    if normalize.is_needed(problem):
        normalized = prepare(normalize.normalized(problem), tile)
        return normalize.before(normalized, _for_copies(problem, tile))
    loop, taken, tile = LOOPS[tile.loop], as_taken(problem, tile), with_spans(problem, tile)
    if tile.split_k > 1:
        multiply = split_k.prepare(taken, tile.split_k, lambda spans: loop.prepare(spans, tile))
    else:
        multiply = loop.prepare(taken, tile)
    if taken.sliding and taken.sums[0]:
        multiply = window_sums.before(multiply, taken)
    if taken.read == problem.read:
        return multiply

    problem = _for_copies(problem, tile)
    copy_a = copies.prepare(problem, problem.a, taken.a, bool(taken.sums[0]))
    if tile.path == "float":
        decoded = decode.prepare(problem, taken.b)
        return lambda given: multiply(given._replace(a=copy_a(given.a, None)[0], b=decoded(given)))
    copy_b = copies.prepare(problem, problem.b, taken.b, bool(taken.sums[1]))
    copy_terms = copies.prepare_terms(problem, taken)

    def run(arguments: Arguments) -> None:
        a, a_sums = copy_a(arguments.a, arguments.sums[0])
        b, b_sums = copy_b(arguments.b, arguments.sums[1])
        decoding = copy_terms(arguments.decoding)
        multiply(arguments._replace(a=a, b=b, sums=(a_sums, b_sums), decoding=decoding))

    return run
