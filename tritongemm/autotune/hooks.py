"""The hooks that every GEMM kernel gives to `@triton.autotune`.

`prune_configs` narrows a kernel's configs down by the tune cache or the cost model, and `do_bench`
times what is left. `selector.py` asks each kernel's autotuner in turn, and compares the answers.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Literal

import triton

from tritongemm.autotune.space import Space
from tritongemm.autotune.timer import Timer
from tritongemm.core.tile_config import Route, TileConfig
from tritongemm.runtime.triton_internals import pruned_configs, time_configs

Source = Literal["user", "shipped", "model", "timed"]
_HOPELESS = 2  # times the best of the round. Such a config gets only one sample
_START_MS = 0.02  # that a single call may take longer to start

_stopwatch: ContextVar[Callable[[Callable[[], None]], float]] = ContextVar("stopwatch")


class SizedConfig(triton.Config):
    """A config, fitted to one problem: its types, its GPU's shared memory and any split of K."""

    def __init__(self, tile: TileConfig, source: Source, clocks: float = 0) -> None:
        super().__init__({"tile": tile}, num_warps=tile.num_warps, num_stages=tile.num_stages)
        self.tile, self.source, self.clocks = tile, source, clocks


@dataclasses.dataclass
class Request:
    """What the selector asks of the kernels' autotuners, for one problem."""

    space: Space
    problem: Any
    look_up: Callable[[], SizedConfig | None] = lambda: None  # reads the tune caches
    to_time: Sequence[TileConfig] = ()  # the tiles of this round of timing
    launch: Callable[[TileConfig], None] = lambda _: None  # runs the whole GEMM with one of them

    @functools.cached_property
    def cached(self) -> SizedConfig | None:
        return self.look_up()

    @functools.cached_property
    def routes(self) -> Sequence[Route]:
        return self.space.routes(self.problem)


def prune_configs(
    configs: Sequence[triton.Config], _: Any, *, request: Request, kernel: str
) -> list[SizedConfig]:
    """The `early_config_prune` hook. It gives the configs that this kernel should run or time.

    That is the cached one, if there is one. Otherwise it is the legal ones, each with the cost
    model's estimate. The list is empty if the problem is for other kernels.
    """
    if request.to_time:
        return [SizedConfig(tile, "model") for tile in request.to_time if tile.loop == kernel]
    if cached := request.cached:
        return [cached] if cached.tile.loop == kernel else []
    return [
        SizedConfig(tile, "model", clocks)
        for route in request.routes
        if route.loop == kernel
        for tile, clocks in request.space.estimate(request.problem, route, configs).items()
    ]


def do_bench(launch: Callable[[], None], quantiles: Sequence[float]) -> list[float]:
    """The `do_bench` hook. It times one config with the timer that `time_round` was given."""
    return [_stopwatch.get()(launch)] * len(quantiles)


PRUNE = {"early_config_prune": prune_configs}


def prune_all(request: Request) -> list[SizedConfig]:
    """What the hook leaves of every kernel's configs."""
    return [
        config
        for name, autotuner in request.space.kernels(request.problem).items()
        for config in pruned_configs(autotuner, request=request, kernel=name)
    ]


def time_round(
    request: Request, timer: Timer, tiles: Sequence[TileConfig]
) -> dict[TileConfig, float]:
    """Milliseconds for each tile, from its kernel's autotuner. One thread may do this at a time."""
    best = math.inf
    times: dict[TileConfig, float] = {}

    def stopwatch(launch: Callable[[], None]) -> float:
        nonlocal best
        milliseconds = timer(launch, _HOPELESS * best + _START_MS)
        best = min(best, milliseconds)
        return milliseconds

    request = dataclasses.replace(request, to_time=tiles)
    kernels, key = request.space.kernels(request.problem), request.space.key(request.problem)
    token = _stopwatch.set(stopwatch)
    try:
        for name in dict.fromkeys(str(tile.loop) for tile in tiles):
            first, *others = (tile for tile in tiles if tile.loop == name)
            if others:
                timed = time_configs(kernels[name], key, request=request, kernel=name)
                times |= {config.tile: milliseconds for config, milliseconds in timed.items()}
            else:  # from Triton 3.8 on, the autotuner does not time a single config
                times[first] = stopwatch(functools.partial(request.launch, first))
    finally:
        _stopwatch.reset(token)
    return times
