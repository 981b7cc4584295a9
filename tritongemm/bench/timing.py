"""Times several implementations of one case side by side, in alternating rounds."""

import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tritongemm.autotune.timer import Candidate, time_alternating

Calls = Sequence[Callable[[], object]]

ROUNDS = 8  # even, so that a card that slows down affects every candidate's median alike
_GRAPH_MICROSECONDS = 1000  # long enough that launching the graph is noise
_GRAPH_CALLS = 3

_capture_stream = functools.cache(torch.cuda.Stream)  # cuBLAS keeps a workspace for each stream


def _capture(calls: Calls, pool: Any) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool)
    for call in calls:
        call()
    graph.capture_end()
    return graph


def _replay_microseconds(graph: torch.cuda.CUDAGraph) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()  # keeps the GPU busy while the timed replay is queued
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return 1000 * start.elapsed_time(end)


def _time_alternating(
    timers: Mapping[Candidate, Callable[[], float]], rounds: int
) -> dict[Candidate, float]:
    return time_alternating(
        list(timers), lambda names: {name: timers[name]() for name in names}, rounds
    )


def time_in_graphs(candidates: Mapping[Candidate, Calls], rounds: int) -> dict[Candidate, float]:
    """Median microseconds a call, in CUDA graphs. A candidate has a call for each input set."""
    pool = torch.cuda.graph_pool_handle()

    def timer(calls: Calls) -> Callable[[], float]:
        for call in calls:  # compiles and tunes, which no capture allows
            call()
        once = _capture(calls, pool)
        for_length = _GRAPH_MICROSECONDS / _replay_microseconds(once)
        repeats = math.ceil(max(for_length, _GRAPH_CALLS / len(calls)))
        graph = _capture([*calls] * repeats, pool)
        return lambda: _replay_microseconds(graph) / (len(calls) * repeats)

    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream()):
        return _time_alternating({name: timer(calls) for name, calls in candidates.items()}, rounds)


def time_plain_calls(candidates: Mapping[str, Calls], rounds: int) -> dict[str, float]:
    """The same without graphs, by the host's clock."""

    def microseconds(calls: Calls) -> float:
        calls[0]()
        torch.cuda.synchronize()
        start = time.perf_counter()
        for call in calls:
            call()
        torch.cuda.synchronize()
        return 1e6 * (time.perf_counter() - start) / len(calls)

    timers = {name: functools.partial(microseconds, calls) for name, calls in candidates.items()}
    return _time_alternating(timers, rounds)
