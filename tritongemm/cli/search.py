"""The full search for one product: check every tile, then time those that are right."""

import textwrap
from typing import NamedTuple

import torch

from tritongemm.cli.cases import Case
from tritongemm.cli.measure import input_sets, judge_rows
from tritongemm.hardware import INTERPRETED
from tritongemm.ops.dispatch import tuner
from tritongemm.problem import Arguments, Problem
from tritongemm.tuning.race import CALLS_IN_A_SAMPLE
from tritongemm.tuning.tile import TileConfig


class Search(NamedTuple):
    microseconds: dict[TileConfig, float]  # the winner first
    rejected: dict[TileConfig, str]  # with the reason


def search(case: Case, problem: Problem, tiles: list[TileConfig]) -> Search:
    """The first tile is timed as closely as the winner, so that the two can be compared."""
    inputs = input_sets(case, "cpu" if INTERPRETED else "cuda", CALLS_IN_A_SAMPLE)
    if problem.a.dtype != case.dtype:  # the interpreter widens bfloat16
        inputs = [(a.to(problem.a.dtype), b.to(problem.b.dtype)) for a, b in inputs]
    a, b = inputs[0]
    out = a.new_empty((*a.shape[:-1], case.n), dtype=problem.out.dtype)
    error_of = judge_rows(out.dtype, a, b, precision=case.precision)

    runners, rejected = {}, {}
    for tile in tiles:
        out.fill_(torch.nan if out.is_floating_point() else 77)  # or the last tile's result passes
        try:
            run = tuner.space.prepare(problem, tile)
            run(Arguments(a, b, out))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # compilers raise all kinds
            rejected[tile] = f"it failed with {textwrap.shorten(repr(error), 200)}"
            continue
        if (error_ratio := error_of(out)) <= 1:
            runners[tile] = run
        else:
            rejected[tile] = f"its result is wrong, by {error_ratio:.3g} times the allowed error"
    times = tuner.race(problem, runners, [Arguments(a, b, out) for a, b in inputs])
    return Search({tile: 1000 * milliseconds for tile, milliseconds in times.items()}, rejected)
