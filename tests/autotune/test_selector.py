"""The tuner by itself, on a kernel that only declares its space and key."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch
import triton

from tests.support import GPU
from tritongemm import TileConfig
from tritongemm.autotune import cache, selector, timer
from tritongemm.autotune.space import Space
from tritongemm.core.hardware import Gpu
from tritongemm.kernels.dispatch.spaces import SELECTOR

pytestmark = pytest.mark.usefixtures("cold_cache")
TILES = [TileConfig(16, 16, 16, num_stages=stages, loop="pointer") for stages in range(2, 14)]
BEST_OF_FOUR, BEST = TILES[2], TILES[9]


class Toy(NamedTuple):
    size: int = 1
    gpu: Gpu = GPU


class Bench:
    """The model likes the tiles in their order, and the clock knows better."""

    def __init__(self, drift=0.0):
        self.ran, self.timed, turns = [], [], itertools.count()
        costs = dict.fromkeys(TILES, 1.02) | {BEST_OF_FOUR: 1.0, BEST: 0.7, TILES[-1]: 5}

        def timer(call, hopeless_ms):
            call()
            self.timed.append(self.ran[-1])
            return costs[self.ran[-1]] + drift * next(turns)

        def prepare(_, tile):
            return lambda total: (self.ran.append(tile), total.add_(1))

        space = Space(
            name="toy",
            key=lambda problem: str(problem.size),
            estimates=lambda _: {tile: 1e6 + i for i, tile in enumerate(TILES)},
            broken_rules=lambda _, tile: [] if tile in TILES else ["toy: unknown"],
            prepare=prepare,
            updated=lambda _, total: total,
        )
        self.selector = selector.Tuner(space)
        self.selector.timer = timer

    def tune(self, problem=Toy(), **options):  # noqa: B008
        total = torch.zeros(1)
        choice = self.selector.tune(problem, total, **options)
        assert total == 0, "timing must leave no trace in a tensor that is updated"
        return choice.tile, choice.source


def store(folder, tile, full):
    cache.tile_file(folder, GPU).merge({"toy 1": cache.Entry(tile, full)})


def test_a_miss_times_four_tiles_once():
    bench = Bench()
    assert bench.tune() == bench.tune() == (BEST_OF_FOUR, "timed")
    assert sorted(map(TILES.index, bench.timed)) == sorted([0, 1, 2, 3] * timer.ROUNDS)


def test_the_users_cache_goes_before_the_shipped_table(cache_folder):
    bench = Bench()
    store(cache.SHIPPED_FOLDER, TILES[5], full=True)
    assert bench.tune() == (TILES[5], "shipped")
    store(cache_folder, TILES[6], full=False)
    assert bench.tune() == (TILES[6], "user")
    assert not bench.ran


def test_a_tile_that_does_not_fit_once_compiled_drops_out():
    def too_large(_):
        raise triton.OutOfResources(2, 1, "shared memory")

    bench = Bench()
    space = bench.selector.space
    bench.selector.space = space._replace(
        prepare=lambda problem, tile: (
            too_large if tile == TILES[0] else space.prepare(problem, tile)
        )
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SELECTOR, "compile_in_parallel", list)  # the toy has nothing to compile
        assert bench.tune() == (BEST_OF_FOUR, "timed")


def test_each_gpu_has_its_own_entries():
    bench = Bench()
    bench.tune()
    for other in (GPU._replace(sm_count=7), GPU._replace(capability=86)):
        assert bench.selector.choose(Toy(gpu=other)).source == "model"


def test_full_times_every_tile_and_a_slow_one_only_once(monkeypatch):
    monkeypatch.setenv("TRITONGEMM_TUNE", "Full")
    bench = Bench()
    assert bench.tune() == (BEST, "timed")
    assert set(bench.timed) == set(TILES)
    assert bench.timed.count(TILES[-1]) == 1


def test_off_reads_and_never_times_or_writes(cache_folder, monkeypatch):
    monkeypatch.setenv("TRITONGEMM_TUNE", "off")
    bench = Bench()
    assert bench.tune() == (TILES[0], "model")
    assert not bench.ran
    assert not cache_folder.exists()
    store(cache_folder, TILES[6], full=False)
    assert bench.tune() == (TILES[6], "user")


def test_deterministic_mode_takes_only_entries_that_someone_asked_for(cache_folder):
    bench = Bench()
    assert bench.tune(deterministic=True) == (TILES[0], "model")
    assert not bench.ran
    bench.tune()
    assert bench.tune(deterministic=True) == (TILES[0], "model")
    store(cache_folder, BEST, full=True)
    assert bench.tune(deterministic=True) == (BEST, "user")


def test_nothing_is_timed_under_capture(monkeypatch):
    bench = Bench()
    with monkeypatch.context() as patch:
        patch.setattr(SELECTOR, "is_capturing", lambda: True)
        assert bench.tune() == (TILES[0], "model")
    assert not bench.ran
    assert bench.tune() == (BEST_OF_FOUR, "timed")


@pytest.mark.parametrize("drift", [-0.03, 0.03])
def test_a_drifting_clock_does_not_choose_the_tile(drift):
    assert Bench(drift).tune() == (BEST_OF_FOUR, "timed")


def test_a_race_that_ends_during_a_lookup_counts_as_timed():
    bench = Bench()

    def after_a_race(*arguments):
        del bench.selector.stored
        bench.tune(Toy(1))
        return bench.selector.stored(*arguments)

    bench.selector.stored = after_a_race
    assert bench.tune(Toy(1)) == (BEST_OF_FOUR, "timed")


def test_threads_time_each_key_once():
    bench, start = Bench(), threading.Barrier(4)

    def work(size):
        start.wait()
        return bench.tune(Toy(size))

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(work, [1, 1, 2, 2])) == {(BEST_OF_FOUR, "timed")}
    assert len(bench.timed) == 2 * 4 * timer.ROUNDS


def test_a_folder_that_cannot_be_written_costs_one_warning(cache_folder):
    cache_folder.write_text("a file where the folder should be, which stops root too")
    bench = Bench()
    with pytest.warns(RuntimeWarning, match="lasts for this process only") as warned:
        assert {bench.tune(Toy(size)) for size in (1, 2, 1)} == {(BEST_OF_FOUR, "timed")}
    assert len(warned) == 1
    assert len(bench.timed) == 2 * 4 * timer.ROUNDS


def test_an_entry_that_is_no_longer_legal_is_replaced(cache_folder):
    store(cache_folder, TileConfig(8, 8, 8, loop="pointer"), full=True)
    with pytest.warns(RuntimeWarning, match="'toy 1' is ignored: toy: unknown") as warned:
        assert Bench().tune() == (BEST_OF_FOUR, "timed")
    assert len(warned) == 1
    assert Bench().tune() == (BEST_OF_FOUR, "user")
