"""The exhaustive search of `tritongemm tune`: check every tile, then time those that are right."""

import functools
import textwrap
from typing import Any, NamedTuple

import torch

from tritongemm.autotune.timer import CALLS_IN_A_SAMPLE, Runners, ranking
from tritongemm.bench import timing
from tritongemm.bench.cases import Case
from tritongemm.bench.measurement import input_sets, judge_rows
from tritongemm.core.hardware import INTERPRETED
from tritongemm.core.problem import Arguments, EpilogueInputs, OperandTensors, Problem
from tritongemm.core.tile_config import TileConfig
from tritongemm.formats.tensor import data_and_sums, from_words
from tritongemm.kernels.dispatch.spaces import SELECTOR
from tritongemm.ops.common.staging import Staging
from tritongemm.ops.common.tensor_info import Operand

_SHORT_MICROSECONDS = 100
_CLOSE = 1.25  # times the best


class Timings(NamedTuple):
    microseconds: dict[TileConfig, float]  # the winner first
    rejected: dict[TileConfig, str]  # with the reason


def _arguments(a: Operand, b: Operand, out: torch.Tensor, terms: dict[str, Any]) -> Arguments:
    a_scale, b_scale = terms.get("a_scale"), terms.get("b_scale")
    weights = OperandTensors(*data_and_sums(b), b_scale, terms.get("b_zero"))
    rows = OperandTensors(*data_and_sums(a), a_scale)
    return Arguments(rows, weights, out, EpilogueInputs(a_scale, b_scale))


def _in_graphs(
    runners: Runners, sets: list[Arguments], microseconds: dict[TileConfig, float]
) -> dict[TileConfig, float]:
    """Short products are served from graphs, where split-K tiles rank up to 20% differently."""
    first, limit = next(iter(runners)), _CLOSE * min(microseconds.values())
    close = [tile for tile, time in microseconds.items() if time <= limit or tile == first]
    calls = {tile: [functools.partial(runners[tile], each) for each in sets] for tile in close}
    return ranking(timing.time_in_graphs(calls, timing.ROUNDS), microseconds)


def search(case: Case, problem: Problem, tiles: list[TileConfig]) -> Timings:
    """The first tile is timed as closely as the winner, so that the two can be compared."""
    device = "cpu" if INTERPRETED else "cuda"
    readable = Staging.on(None, ("a", "b", "b_scale")).readable  # the interpreter widens bfloat16
    inputs = [
        (readable(a, "a"), readable(b, "b")) for a, b in input_sets(case, device, CALLS_IN_A_SAMPLE)
    ]
    terms = {name: readable(term, name) for name, term in case.quantization(device).items()}
    a, b = inputs[0]
    packing = problem.out.packing
    shape = (*a.shape[:-1], packing.row_size(case.n) if packing else case.n)
    out = torch.empty(shape, dtype=problem.out.dtype, device=a.device)
    dtype = packing.dtype if packing else out.dtype
    error_of = judge_rows(dtype, a, b, precision=problem.precision, **terms)
    sets = [_arguments(*operands, out, terms) for operands in inputs]

    runners, rejected = {}, {}
    for tile in tiles:
        out.fill_(torch.nan if out.is_floating_point() else 77)  # or the last tile's result passes
        try:
            run = SELECTOR.space.prepare(problem, tile)
            run(sets[0])
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # compilers raise all kinds
            rejected[tile] = f"it failed with {textwrap.shorten(repr(error), 200)}"
            continue
        got = from_words(out, packing.dtype, case.n) if packing else out
        if (error_ratio := error_of(got)) <= 1:
            runners[tile] = run
        else:
            rejected[tile] = f"its result is wrong, by {error_ratio:.3g} times the allowed error"
    times = {tile: 1000 * ms for tile, ms in SELECTOR.benchmark(problem, runners, sets).items()}
    if times and min(times.values()) < _SHORT_MICROSECONDS:
        beyond_l2 = [_arguments(*operands, out, terms) for operands in input_sets(case)]
        times = _in_graphs(runners, beyond_l2, times)
    return Timings(times, rejected)
