"""Chooses a kernel and a tile for a problem, above the kernels' own autotuners.

It compares kernels by the time of the whole GEMM, with operand copies and the split-K reduction. It
also handles what Triton's autotuner does not: threads, in-place outputs, graph capture,
deterministic mode, and a cache that outlives Triton releases.
"""

import contextlib
import functools
import itertools
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import triton

from tritongemm.autotune import cache
from tritongemm.autotune.hooks import Request, SizedConfig, Source, prune_all, time_round
from tritongemm.autotune.shortlist import estimate_all, estimates_of, shortlist
from tritongemm.autotune.space import Space
from tritongemm.autotune.timer import Runners, Timer, benchmark, time_on_gpu
from tritongemm.core.hardware import INTERPRETED, Gpu
from tritongemm.core.tile_config import TileConfig
from tritongemm.runtime.binaries import compile_in_parallel

MODES = ("auto", "full", "off")
_timing_lock = threading.RLock()  # concurrent timings would disturb each other


class Choice(NamedTuple):
    tile: TileConfig
    source: Source
    to_time: tuple[TileConfig, ...] = ()  # if any are left to time, `tile` is provisional


def tune_mode() -> str:
    given = os.environ.get("TRITONGEMM_TUNE", "")
    if (mode := given.strip().lower() or "auto") not in MODES:
        raise ValueError(f"TRITONGEMM_TUNE is {given!r}; it can be {', '.join(MODES)}, or unset")
    return mode


def is_capturing() -> bool:
    return not INTERPRETED and torch.cuda.is_current_stream_capturing()


@contextlib.contextmanager
def _restoring(tensor: torch.Tensor | None) -> Iterator[None]:
    if tensor is None:
        yield
        return
    saved = tensor.clone()
    try:
        yield
    finally:
        tensor.copy_(saved)


def _fits(run: Callable[[Any], None], arguments: Any) -> bool:
    try:
        run(arguments)
    except triton.OutOfResources:  # the rules can only estimate what Triton allocates
        return False
    return True


class Selector:
    """Chooses between the kernels of a `Space`. Without a `timer` it times nothing."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self.timer: Timer | None = None if INTERPRETED else time_on_gpu
        self._timed: dict[tuple[Gpu, str], cache.Entry] = {}
        self._kept: dict[tuple[Gpu, str], TileConfig] = {}

    def forget(self) -> None:
        self._timed.clear()
        self._kept.clear()

    def keep(self, problem: Any, tile: TileConfig) -> None:
        """Notes that an untimed tile has run, so that its key's results keep their bits."""
        if not self.space.is_modelled(problem):
            self._kept.setdefault((problem.gpu, self.key(problem)), tile)

    def key(self, problem: Any) -> str:
        """The entry's name in the file of the problem's GPU."""
        return self.space.key(problem)

    def whole_space(self, problem: Any, within: float = math.inf) -> list[TileConfig]:
        """Likeliest first, up to `within` times the best estimate."""
        estimates = estimate_all(self.space, problem)
        limit = within * min(estimates.values())
        return [tile for tile, clocks in estimates.items() if clocks <= limit]

    def stored(self, problem: Any, file: cache.TileFile) -> cache.Entry | None:
        broken_rules = functools.partial(self.space.broken_rules, problem)
        keys = filter(None, (self.key(problem), self.space.bucket_key(problem)))
        return next(filter(None, (file.get(key, broken_rules) for key in keys)), None)

    def _entries(self, problem: Any) -> Iterator[tuple[cache.Entry | None, Source]]:
        # `tune` writes `_timed` and then the file, so reading in the other order cannot miss it.
        saved = self.stored(problem, cache.tile_file(cache.user_folder(), problem.gpu))
        entry = self._timed.get((problem.gpu, self.key(problem)))
        if entry and not any(self.space.broken_rules(problem, entry.tile)):
            yield entry, "timed"
        yield saved, "user"
        yield self.stored(problem, cache.tile_file(cache.SHIPPED_FOLDER, problem.gpu)), "shipped"

    def _look_up(self, problem: Any, deterministic: bool) -> SizedConfig | None:
        for entry, source in self._entries(problem):
            # Any process adds first-call entries at any time, which would change a result's bits.
            if entry and (entry.full or not deterministic):
                return SizedConfig(entry.tile, source)
        return None

    def choose(self, problem: Any, deterministic: bool = False) -> Choice:
        """The best tile that is known without running anything."""
        choice = self._best(problem, deterministic)
        return choice if deterministic else self._with_kept_bits(problem, choice)

    def _with_kept_bits(self, problem: Any, choice: Choice) -> Choice:
        kept = self._kept.get((problem.gpu, self.key(problem)))
        if not kept or any(self.space.broken_rules(problem, kept)):
            return choice
        if self.space.have_same_bits(problem, kept, choice.tile):
            return choice
        return Choice(kept, "model", choice.to_time)

    def _best(self, problem: Any, deterministic: bool) -> Choice:
        look_up = functools.partial(self._look_up, problem, deterministic)
        configs = prune_all(Request(self.space, problem, look_up))
        if configs[0].source != "model":
            return Choice(configs[0].tile, configs[0].source)
        estimates, mode = estimates_of(configs), tune_mode()
        tiles = shortlist(self.space, problem, estimates)
        if mode == "full":
            tiles = list(dict.fromkeys([*tiles, *estimates]))
        timing = self.timer and mode != "off" and not deterministic and len(tiles) > 1
        return Choice(tiles[0], "model", tuple(tiles) if timing else ())

    def tune(self, problem: Any, arguments: Any, deterministic: bool = False) -> Choice:
        """`choose`, after any timing that is due and possible. It may write the result."""
        choice = self.choose(problem, deterministic)
        if not choice.to_time or is_capturing():
            return choice
        with _timing_lock:
            choice = self.choose(problem)  # the thread that held the lock may have tuned this key
            if not choice.to_time:
                return choice
            runners = {tile: self.space.prepare(problem, tile) for tile in choice.to_time}
            updated, times = self.space.updated(problem, arguments), {}
            # Timing takes memory that the GEMM itself does not need.
            with contextlib.suppress(torch.OutOfMemoryError), _restoring(updated):
                compile_in_parallel(functools.partial(run, arguments) for run in runners.values())
                times = self.benchmark(problem, runners, [arguments])
            if not times:
                return choice
            key, tile = self.key(problem), next(iter(times))
            entry = cache.Entry(tile, tune_mode() == "full", 1000 * times[tile])
            self._timed[problem.gpu, key] = entry
        cache.tile_file(cache.user_folder(), problem.gpu).merge_or_warn({key: entry})
        return self._with_kept_bits(problem, Choice(tile, "timed"))

    def benchmark(
        self, problem: Any, runners: Runners, argument_sets: Sequence[Any]
    ) -> dict[TileConfig, float]:
        """Milliseconds for each tile that fits the GPU, the winner first."""
        assert self.timer
        tiles = [tile for tile, run in runners.items() if _fits(run, argument_sets[0])]
        in_turn = itertools.cycle(argument_sets)
        request = Request(self.space, problem, launch=lambda tile: runners[tile](next(in_turn)))
        with _timing_lock:
            return benchmark(tiles, functools.partial(time_round, request, self.timer))
