"""The one tuner: the user's cache, then the shipped table, then the cost model's best few.

It also sees to what Triton's autotuner does not: threads, products in place, and graph capture.
"""

import contextlib
import functools
import math
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import torch

from tritongemm.autotune import cache, timer
from tritongemm.autotune.space import Space, ranked, shortlist
from tritongemm.core.hardware import INTERPRETED, Gpu
from tritongemm.core.tile_config import TileConfig
from tritongemm.runtime.launch import compile_in_parallel

Source = Literal["user", "shipped", "model", "timed"]
MODES = ("auto", "full", "off")

_one_race_at_a_time = threading.Lock()


class Choice(NamedTuple):
    tile: TileConfig
    source: Source
    to_time: tuple[TileConfig, ...] = ()  # while there are any, `tile` is only a stopgap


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


class Tuner:
    """Chooses tiles for the kernel that `space` declares. Without a `timer` it times nothing."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self.timer: timer.Timer | None = None if INTERPRETED else timer.time_on_gpu
        self._timed: dict[tuple[Gpu, str], cache.Entry] = {}

    def forget(self) -> None:
        self._timed.clear()

    def key(self, problem: Any) -> str:
        """The entry's name in the file of the problem's GPU."""
        return f"{self.space.name} {self.space.key(problem)}"

    def whole_space(self, problem: Any, within: float = math.inf) -> list[TileConfig]:
        """Likeliest first, up to `within` times the best estimate."""
        estimates = self.space.estimates(problem)
        limit = within * min(estimates.values())
        return [tile for tile in ranked(estimates) if estimates[tile] <= limit]

    def stored(self, problem: Any, file: cache.TileFile) -> cache.Entry | None:
        return file.get(self.key(problem), functools.partial(self.space.broken_rules, problem))

    def _known(self, problem: Any) -> Iterator[tuple[cache.Entry | None, Source]]:
        # A race fills `_timed` and then the file, so reading in the other order cannot miss it.
        saved = self.stored(problem, cache.tile_file(cache.user_folder(), problem.gpu))
        entry = self._timed.get((problem.gpu, self.key(problem)))
        if entry and not any(self.space.broken_rules(problem, entry.tile)):
            yield entry, "timed"
        yield saved, "user"
        yield self.stored(problem, cache.tile_file(cache.SHIPPED_FOLDER, problem.gpu)), "shipped"

    def choose(self, problem: Any, deterministic: bool = False) -> Choice:
        """The best tile that is known without running anything."""
        for entry, source in self._known(problem):
            # Any process adds first-call entries at any time, which would change a result's bits.
            if entry and (entry.full or not deterministic):
                return Choice(entry.tile, source)
        tiles, mode = shortlist(self.space, problem), tune_mode()
        if mode == "full":
            tiles = list(dict.fromkeys([*tiles, *self.whole_space(problem)]))
        timing = self.timer and mode != "off" and not deterministic and len(tiles) > 1
        return Choice(tiles[0], "model", tuple(tiles) if timing else ())

    def tune(self, problem: Any, arguments: Any, deterministic: bool = False) -> Choice:
        """`choose`, after any timing that is due and possible. It may write the result."""
        choice = self.choose(problem, deterministic)
        if not choice.to_time or is_capturing():
            return choice
        with _one_race_at_a_time:
            choice = self.choose(problem)  # the race that this thread waited for may have told
            if not choice.to_time:
                return choice
            runners = {tile: self.space.prepare(problem, tile) for tile in choice.to_time}
            updated, times = self.space.updated(problem, arguments), {}
            # Timing takes memory that the product itself does not need.
            with contextlib.suppress(torch.OutOfMemoryError), _restoring(updated):
                compile_in_parallel(functools.partial(run, arguments) for run in runners.values())
                times = self.race(problem, runners, [arguments])
            if not times:
                return choice
            key, tile = self.key(problem), next(iter(times))
            entry = cache.Entry(tile, tune_mode() == "full", 1000 * times[tile])
            self._timed[problem.gpu, key] = entry
        cache.tile_file(cache.user_folder(), problem.gpu).merge_or_warn({key: entry})
        return Choice(tile, "timed")

    def race(
        self, problem: Any, runners: dict[TileConfig, Callable[[Any], None]], sets: list[Any]
    ) -> dict[TileConfig, float]:
        assert self.timer
        return timer.race(self.key(problem), runners, sets, self.timer)
