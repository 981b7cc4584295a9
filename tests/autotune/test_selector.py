"""The selector and the hooks of `triton.autotune`, on two toy kernels."""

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
from tritongemm.autotune.hooks import PRUNE, do_bench
from tritongemm.autotune.selector import Selector
from tritongemm.autotune.space import Space
from tritongemm.core.hardware import Gpu
from tritongemm.core.tile_config import Route
from tritongemm.kernels.gemm.spec import gemm_kernel

pytestmark = pytest.mark.usefixtures("cold_cache")
TILES = [
    TileConfig(16, 16, 16, num_stages=stages, loop="tma" if stages % 4 == 3 else "pointer")
    for stages in range(2, 14)
]
BEST_OF_FOUR, BEST = TILES[2], TILES[9]


class Toy(NamedTuple):
    size: int = 1
    gpu: Gpu = GPU


def toy_kernel(name):
    configs = [triton.Config({}, num_stages=tile.num_stages) for tile in TILES if tile.loop == name]

    @triton.autotune(configs, key=["key"], prune_configs_by=PRUNE, do_bench=do_bench)
    @gemm_kernel(None)
    @triton.jit
    def toy(x):
        pass

    return toy


def estimate(problem, route, configs):
    tiles = [TileConfig(16, 16, 16, num_stages=x.num_stages, loop=route.loop) for x in configs]
    return {tile: 1e6 + tile.num_stages for tile in tiles}


class Bench:
    """The model likes the tiles in their order, and the clock knows better."""

    def __init__(self, drift=0.0):
        self.ran, self.timed, turns = [], [], itertools.count()
        costs = dict.fromkeys(TILES, 1.02) | {BEST_OF_FOUR: 1.0, BEST: 0.7, TILES[-1]: 5}

        def clock(call, hopeless_ms):
            call()
            self.timed.append(self.ran[-1])
            return costs[self.ran[-1]] + drift * next(turns)

        def prepare(_, tile):
            return lambda total: (self.ran.append(tile), total.add_(1))

        self.kernels = {name: toy_kernel(name) for name in ("pointer", "tma")}
        space = Space(
            key=lambda problem: f"toy {problem.size}",
            kernels=lambda _: self.kernels,
            routes=lambda _: [Route(name) for name in self.kernels],
            estimate=estimate,
            broken_rules=lambda _, tile: [] if tile in TILES else ["toy: unknown"],
            prepare=prepare,
            updated=lambda _, total: total,
        )
        self.selector = Selector(space)
        self.selector.timer = clock

    def tune(self, problem=Toy(), **options):  # noqa: B008
        total = torch.zeros(1)
        choice = self.selector.tune(problem, total, **options)
        assert total == 0, "timing must leave no trace in a tensor that is updated"
        return choice.tile, choice.source


def store(folder, tile, full):
    cache.tile_file(folder, GPU).merge({"toy 1": cache.Entry(tile, full)})


@pytest.mark.each_triton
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
        patch.setattr(selector, "compile_in_parallel", list)  # the toy has nothing to compile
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
        patch.setattr(selector, "is_capturing", lambda: True)
        assert bench.tune() == (TILES[0], "model")
    assert not bench.ran
    assert bench.tune() == (BEST_OF_FOUR, "timed")


@pytest.mark.parametrize("drift", [-0.03, 0.03])
@pytest.mark.each_triton
def test_a_drifting_clock_does_not_choose_the_tile(drift):
    assert Bench(drift).tune() == (BEST_OF_FOUR, "timed")


def test_timing_that_ends_during_a_lookup_counts_as_timed():
    bench = Bench()

    def after_timing(*arguments):
        del bench.selector.stored
        bench.tune(Toy(1))
        return bench.selector.stored(*arguments)

    bench.selector.stored = after_timing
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


@pytest.mark.each_triton
def test_each_kernels_autotuner_times_its_own_configs(monkeypatch, capsys):
    monkeypatch.setattr(triton.knobs.autotuning, "print", True)
    bench = Bench()
    bench.tune()
    timed = {config.tile for config in bench.kernels["pointer"].configs_timings}
    assert timed == {TILES[0], TILES[2], TILES[3]}
    assert "Triton autotuning for function toy" in capsys.readouterr().out


def test_the_decorators_configs_are_the_space():
    bench = Bench()
    bench.kernels["pointer"].configs.pop(0)
    assert bench.selector.whole_space(Toy()) == TILES[1:]


@pytest.mark.each_triton
def test_tritons_own_cache_of_results_is_not_used():
    bench = Bench()
    for kernel in bench.kernels.values():
        kernel.cache_results = True  # as TRITON_CACHE_AUTOTUNING=1 sets it
    assert bench.tune() == (BEST_OF_FOUR, "timed")
    assert len(bench.timed) == 4 * timer.ROUNDS
