"""Times tiles against each other: `triton.autotune` over a whole product, copies and sums included.

By itself the autotuner times each tile once, which misranks them on a card whose clock drifts.
"""

import functools
import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
import triton

from tritongemm.core.tile_config import TileConfig

Candidate = TypeVar("Contender")
Runners = Mapping[TileConfig, Callable[[Any], None]]
Timer = Callable[[Callable[[], None], float], float]

ROUNDS = 4
CALLS_IN_A_SAMPLE = 4  # a lone call mostly shows how fast its code loads, and misranks tiles
_MAX_SAMPLES = 5
_ENOUGH_MS = 3  # of samples in one turn
_LONGEST_SAMPLE_MS = 100  # by then the clock has settled to what the tile's power allows
_CLOCKS_TO_QUEUE_A_CALL = 150_000
_FINALISTS = 6
_CLOSE = 1.2  # times the best of a heat
_HOPELESS = 2  # times the best so far, and 20 µs more for a lone call's start


def time_on_gpu(call: Callable[[], None], hopeless_ms: float) -> float:
    """Median milliseconds from a cold L2. No graph: capturing would break other threads' work."""
    l2_bytes = torch.cuda.get_device_properties().L2_cache_size
    filler = torch.empty(l2_bytes // 4, dtype=torch.int32, device="cuda")

    def sample(count: int, calls: int) -> float:
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
        torch.cuda._sleep((count * calls + 1) * _CLOCKS_TO_QUEUE_A_CALL)  # keeps Python's time out
        for start, end in events:
            filler.max()  # reading evicts without leaving writes for the timed kernel to flush
            start.record()
            for _ in range(calls):
                call()
            end.record()
        end.synchronize()
        return statistics.median(start.elapsed_time(end) for start, end in events) / calls

    milliseconds = sample(1, 1)
    if hopeless_ms < milliseconds < _ENOUGH_MS:  # or the host stalled
        milliseconds = min(milliseconds, sample(1, 1))
    calls = min(CALLS_IN_A_SAMPLE, int(_LONGEST_SAMPLE_MS / milliseconds))
    if not calls or milliseconds > hopeless_ms:
        return milliseconds
    return sample(min(_MAX_SAMPLES, math.ceil(_ENOUGH_MS / (calls * milliseconds))), calls)


def time_alternating(
    candidates: Sequence[Candidate],
    time_each: Callable[[Sequence[Candidate]], Mapping[Candidate, float]],
    rounds: int,
) -> dict[Candidate, float]:
    """Median times. A card slows as it draws power, so contenders alternate, there and back."""
    turns = [time_each(candidates[:: -1 if turn % 2 else 1]) for turn in range(rounds)]
    return {each: statistics.median(times[each] for times in turns) for each in candidates}


class _Trials:
    """Stands where `triton.autotune` expects a kernel, and runs a tile's whole product."""

    arg_names = ("key",)

    def __init__(self, runners: Runners, arguments: Iterator[Any]) -> None:
        self._runners, self._arguments = runners, arguments
        self.fn = race  # the name that TRITON_PRINT_AUTOTUNING shows

    def run(self, key: str, *, tile: TileConfig, **_: Any) -> None:
        self._runners[tile](next(self._arguments))


def _time_each(
    key: str, trials: _Trials, timer: Timer, tiles: Sequence[TileConfig]
) -> dict[TileConfig, float]:
    best = math.inf

    def bench(call: Callable[[], None], quantiles: Sequence[float]) -> list[float]:
        nonlocal best
        milliseconds = timer(call, _HOPELESS * best + 0.02)
        best = min(best, milliseconds)
        return [milliseconds] * len(quantiles)

    if len(tiles) < 2:  # which the autotuner would not time
        return {tile: timer(functools.partial(trials.run, key, tile=tile), best) for tile in tiles}
    configs = [triton.Config({"tile": tile}) for tile in tiles]
    autotuner = triton.autotune(configs, key=["key"], do_bench=bench)(trials)
    autotuner.cache_results = False  # Triton's files are tied to one build of it
    autotuner.run(key)
    return {config.kwargs["tile"]: ms for config, (ms, *_) in autotuner.configs_timings.items()}


def _loads(run: Callable[[Any], None], arguments: Any) -> bool:
    try:
        run(arguments)
    except triton.OutOfResources:  # the rules can only estimate what Triton allocates
        return False
    return True


def race(
    key: str, runners: Runners, argument_sets: Sequence[Any], timer: Timer
) -> dict[TileConfig, float]:
    """Milliseconds for each tile that fits, the winner first.

    In a large field a heat picks the finalists. The first tile is always one of them.
    """
    runners = {tile: run for tile, run in runners.items() if _loads(run, argument_sets[0])}
    trials = _Trials(runners, itertools.cycle(argument_sets))
    time_each = functools.partial(_time_each, key, trials, timer)

    finalists, heat, rounds = list(runners), {}, ROUNDS
    if len(finalists) > _FINALISTS:
        heat = _fastest_first(time_each(finalists))
        limit = _CLOSE * min(heat.values())
        close = [tile for i, tile in enumerate(heat) if i < 2 or heat[tile] <= limit]
        finalists = list(dict.fromkeys([finalists[0], *close[:_FINALISTS]]))
        rounds *= 2  # a long search takes the card to its power limit, where its clock swings
    return standings(time_alternating(finalists, time_each, rounds), heat)


def standings(
    final: Mapping[TileConfig, float], heat: Mapping[TileConfig, float]
) -> dict[TileConfig, float]:
    """The finalists, fastest first, and then the rest of the heat."""
    return _fastest_first(final) | {tile: time for tile, time in heat.items() if tile not in final}


def _fastest_first(times: Mapping[TileConfig, float]) -> dict[TileConfig, float]:
    return dict(sorted(times.items(), key=lambda item: item[1]))
