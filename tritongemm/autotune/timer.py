"""Times kernels on the GPU, in alternating rounds.

A card's clock drifts as it heats up. Timing each config once, as Triton does, would rank them by
their order.
"""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from tritongemm.core.tile_config import TileConfig
from tritongemm.runtime.torch_internals import spin_gpu

Candidate = TypeVar("Candidate")
Runners = Mapping[TileConfig, Callable[[Any], None]]
Timer = Callable[[Callable[[], None], float], float]

ROUNDS = 4
CALLS_IN_A_SAMPLE = 4  # a lone call mostly shows how fast its code loads, and misranks tiles
_MAX_SAMPLES = 5
_ENOUGH_MS = 3  # of samples for one tile in one round
_LONGEST_SAMPLE_MS = 100  # by then the clock has settled to what the tile's power allows
_CLOCKS_TO_QUEUE_A_CALL = 250_000
_FINALISTS = 6
_CLOSE = 1.2  # times the best of the first round


def time_on_gpu(call: Callable[[], None], hopeless_ms: float) -> float:
    """Median milliseconds from a cold L2. It uses no graph, as a capture would break other threads.

    A call that takes longer than `hopeless_ms` is not measured again.
    """
    l2_bytes = torch.cuda.get_device_properties().L2_cache_size
    filler = torch.empty(l2_bytes // 4, dtype=torch.int32, device="cuda")

    def sample(count: int, calls: int) -> float:
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
        # The GPU waits while the host queues the calls, so that Python's time does not count.
        spin_gpu((count * calls + 1) * _CLOCKS_TO_QUEUE_A_CALL)
        for start, end in events:
            filler.max()  # reading evicts without leaving writes for the timed kernel to flush
            start.record()
            for _ in range(calls):
                call()
            end.record()
        end.synchronize()
        return statistics.median(start.elapsed_time(end) for start, end in events) / calls

    milliseconds = sample(1, 1)
    if hopeless_ms < milliseconds < _ENOUGH_MS:  # the host may have stalled, so look once more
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
    """Median times over several rounds, every second one in reverse order to cancel drift."""
    turns = [time_each(candidates[:: -1 if turn % 2 else 1]) for turn in range(rounds)]
    return {each: statistics.median(times[each] for times in turns) for each in candidates}


def benchmark(
    tiles: Sequence[TileConfig],
    time_each: Callable[[Sequence[TileConfig]], Mapping[TileConfig, float]],
) -> dict[TileConfig, float]:
    """Milliseconds for each tile, the winner first.

    With many tiles, a first round picks the finalists. The first tile is always one of them.
    """
    finalists, first_round, rounds = list(tiles), {}, ROUNDS
    if len(finalists) > _FINALISTS:
        first_round = _fastest_first(time_each(finalists))
        limit = _CLOSE * min(first_round.values())
        close = [tile for i, (tile, ms) in enumerate(first_round.items()) if i < 2 or ms <= limit]
        finalists = list(dict.fromkeys([finalists[0], *close[:_FINALISTS]]))
        rounds *= 2  # a long search takes the card to its power limit, where its clock swings
    # A kernel times its tiles together, so they must be neighbours for the rounds to mirror.
    kernels = [tile.loop for tile in finalists]
    finalists.sort(key=lambda tile: kernels.index(tile.loop))
    return ranking(time_alternating(finalists, time_each, rounds), first_round)


def ranking(
    final: Mapping[TileConfig, float], first_round: Mapping[TileConfig, float]
) -> dict[TileConfig, float]:
    """The finalists, fastest first, and then the rest of the first round."""
    return _fastest_first(final) | {
        tile: time for tile, time in first_round.items() if tile not in final
    }


def _fastest_first(times: Mapping[TileConfig, float]) -> dict[TileConfig, float]:
    return {tile: times[tile] for tile in sorted(times, key=times.__getitem__)}
