"""The one tuner: `triton.autotune` over a whole product, copies and split-K sum included.

Triton's autotuner by itself is not thread-safe, reruns in-place kernels, cannot time during graph
capture, and times each tile only once. This wrapper sees to all four.
"""

import contextlib
import functools
import math
import statistics
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import triton

from tritongemm.hardware import INTERPRETED
from tritongemm.launch import compile_in_parallel
from tritongemm.problem import Arguments, Layout, Problem, Runner
from tritongemm.tuning.tile import TileConfig

ROUNDS = 4
_MAX_SAMPLES = 5
_ENOUGH_MS = 3  # of samples in one turn
_LONGEST_SAMPLE_MS = 100  # by then the clock has settled to what the tile's power allows
_CALLS_IN_A_SAMPLE = 4  # a lone call mostly shows how fast its code loads, and misranks tiles
_CLOCKS_TO_QUEUE_A_CALL = 150_000


class Choice(NamedTuple):
    tile: TileConfig
    runner: Runner
    final: bool  # False for a stopgap, taken because nothing could be timed


def _bucket(size: int) -> int:
    """Powers of two while a size fits a tile or two; beyond, steps that keep the count of waves."""
    step = max(16, triton.next_power_of_2(size) // (1 if size <= 512 else 16))
    return -(-size // step) * step


def _form(layout: Layout) -> Hashable:
    sides = (layout, layout.transposed)
    lines = [(side.column_stride == 1, side.rows_aligned, side.rows_vectorized) for side in sides]
    return layout.dtype, layout.repeats, *lines


def tuning_key(problem: Problem) -> Hashable:
    """Problems with one key are alike enough to share a tile."""
    matrices = math.prod(problem.batch)
    return (
        problem.gpu,
        *map(_form, (problem.a, problem.b, problem.out)),
        *(problem.precision, problem.activation, problem.terms.c is not None),
        *(matrices > 1 and _bucket(matrices), _bucket(problem.m), _bucket(problem.n)),
        triton.next_power_of_2(problem.k),
    )


def _time(call: Callable[[], None], quantiles: Sequence[float]) -> list[float]:
    """Median milliseconds from a cold L2. No graph: capturing would break other threads' work."""
    l2_bytes = torch.cuda.get_device_properties().L2_cache_size
    filler = torch.empty(l2_bytes // 4, dtype=torch.int32, device="cuda")

    def sample(count: int, calls: int) -> float:
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
        torch.cuda._sleep(count * calls * _CLOCKS_TO_QUEUE_A_CALL)  # keeps Python's time out
        for start, end in events:
            filler.max()  # reading evicts without leaving writes for the timed kernel to flush
            start.record()
            for _ in range(calls):
                call()
            end.record()
        end.synchronize()
        return statistics.median(start.elapsed_time(end) for start, end in events) / calls

    milliseconds = sample(1, 1)
    if calls := min(_CALLS_IN_A_SAMPLE, int(_LONGEST_SAMPLE_MS / milliseconds)):
        count = min(_MAX_SAMPLES, math.ceil(_ENOUGH_MS / (calls * milliseconds)))
        milliseconds = sample(count, calls)
    return [milliseconds] * len(quantiles)


@contextlib.contextmanager
def _restoring_c(arguments: Arguments) -> Iterator[None]:
    c, out = arguments.terms[-1], arguments.out
    saved = out.clone() if c is not None and c.data_ptr() == out.data_ptr() else None
    try:
        yield
    finally:
        if saved is not None:
            out.copy_(saved)


class _Trials:
    """Stands where `triton.autotune` expects a kernel, and runs a tile's whole product."""

    arg_names = ("key", "runners", "arguments")

    def __init__(self, operation: Callable[..., Any]) -> None:
        self.fn = operation  # names the operation under TRITON_PRINT_AUTOTUNING

    def run(
        self,
        key: Hashable,
        runners: dict[TileConfig, Runner],
        arguments: Arguments,
        *,
        tile: TileConfig,
        **_: Any,
    ) -> None:
        runners[tile](arguments)


def _as_configs(_: Any, named: dict[str, Any], **__: Any) -> list[triton.Config]:
    return [triton.Config({"tile": tile}) for tile in named["runners"]]


class Tuner:
    """Runs problems with their fastest tile.

    Args:
        candidates: the legal tiles that are worth timing, likeliest first.
        legal: whether a tile, timed on a like problem, can run this one.
        prepare: binds a problem and a tile to kernels.
    """

    def __init__(
        self,
        candidates: Callable[[Problem], list[TileConfig]],
        legal: Callable[[Problem, TileConfig], bool],
        prepare: Callable[[Problem, TileConfig], Runner],
    ) -> None:
        self._candidates, self._legal, self._prepare = candidates, legal, prepare
        self._lock = threading.Lock()
        self._fastest: dict[Hashable, TileConfig] = {}
        self._autotuner = triton.autotune(
            configs=[triton.Config({})] * 2,  # the pruning hook runs only if there are several
            key=["key"],
            prune_configs_by={"early_config_prune": _as_configs},
            do_bench=_time,
        )(_Trials(prepare))
        self._autotuner.cache_results = False  # Triton's files hold neither tiles nor launchers

    def forget(self) -> None:
        self._fastest.clear()

    def __call__(
        self, problem: Problem, arguments: Arguments, tile: TileConfig | None, deterministic: bool
    ) -> Choice:
        """Run the problem once, and tell how to run it again."""
        final = True
        if tile is None and not deterministic and not INTERPRETED:
            tile = self._timed(problem, arguments)
            final = tile is not None
        if tile is None or not self._legal(problem, tile):
            tile = self._candidates(problem)[0]
        runner = self._prepare(problem, tile)
        try:
            runner(arguments)
        except triton.OutOfResources as error:
            raise ValueError(f"config {tile} cannot run: {error}") from None
        return Choice(tile, runner, final)

    def _timed(self, problem: Problem, arguments: Arguments) -> TileConfig | None:
        key = tuning_key(problem)
        with self._lock:
            if key not in self._fastest:
                if torch.cuda.is_current_stream_capturing():
                    return None
                runners = {tile: self._prepare(problem, tile) for tile in self._candidates(problem)}
                if len(runners) == 1:
                    return next(iter(runners))
                compile_in_parallel(functools.partial(run, arguments) for run in runners.values())
                with _restoring_c(arguments):
                    self._fastest[key] = self._race(key, runners, arguments)
            return self._fastest[key]

    def _race(
        self, key: Hashable, runners: dict[TileConfig, Runner], arguments: Arguments
    ) -> TileConfig:
        """A card's clock drifts by more than tiles differ, so they take turns, there and back."""
        for run in runners.values():
            run(arguments)  # loads its kernels
        times: dict[TileConfig, list[float]] = {tile: [] for tile in runners}
        for _ in range(ROUNDS):
            self._autotuner.cache.clear()
            self._autotuner.run(key, runners, arguments)
            for config, (milliseconds, *_) in self._autotuner.configs_timings.items():
                times[config.kwargs["tile"]].append(milliseconds)
            runners = dict(reversed(runners.items()))
        return min(times, key=lambda tile: statistics.median(times[tile]))
