"""Times contenders side by side."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch

Name = TypeVar("Name")
Calls = Sequence[Callable[[], object]]

_GRAPH_MICROSECONDS = 2000  # long enough that launching the graph is noise


def _capture(calls: Calls, pool: tuple[int, int]) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):  # type: ignore[arg-type]
        for call in calls:
            call()
    return graph


def _replay_microseconds(graph: torch.cuda.CUDAGraph) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()  # keeps the GPU busy while the timed replay is queued
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return 1000 * start.elapsed_time(end)


def race(contenders: Mapping[Name, Calls], rounds: int = 15) -> dict[Name, float]:
    """Median microseconds a call, as CUDA graphs. A contender is one call on each input set.

    A card slows as it draws power, so contenders take turns, in alternating order.
    """
    pool = torch.cuda.graph_pool_handle()
    graphs, counts = {}, {}
    for name, calls in contenders.items():
        calls[0]()  # compiles and tunes
        graphs[name] = _capture(calls, pool)
        repeats = min(100, math.ceil(_GRAPH_MICROSECONDS / _replay_microseconds(graphs[name])))
        graphs[name] = _capture([*calls] * repeats, pool)
        counts[name] = len(calls) * repeats

    times: dict[Name, list[float]] = {name: [] for name in graphs}
    for turn in range(rounds):
        for name in list(graphs)[:: -1 if turn % 2 else 1]:
            times[name].append(_replay_microseconds(graphs[name]) / counts[name])
    return {name: statistics.median(samples) for name, samples in times.items()}
