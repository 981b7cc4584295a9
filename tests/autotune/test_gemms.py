"""Tuning, as real products meet it."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton

import tritongemm as tg
from tests.kernel_cache import forget_kernels
from tests.support import (
    DEVICE,
    GPU,
    SANITIZED,
    check_gemm,
    deterministic_algorithms,
    forget_tiles,
    ones,
    problem_on,
    random,
    run_python,
)
from tritongemm.autotune import cache, timer
from tritongemm.autotune.shortlist import MAX_CANDIDATES, estimate_all
from tritongemm.bench.cases import LAYOUTS, Case
from tritongemm.core.tile_config import parse_tile
from tritongemm.kernels.dispatch import invariant, whole_gemm
from tritongemm.kernels.dispatch.spaces import SELECTOR
from tritongemm.kernels.gemm.sm90_wgmma import tile_space
from tritongemm.ops.explain.lookup import problem_of
from tritongemm.testing import accuracy

HALF = torch.float16
SIDE = 96 if DEVICE == "cpu" else 1024  # large enough to be worth timing


def test_a_first_call_tunes_and_the_next_process_does_not(timings):
    a = ones(SIDE, SIDE)
    assert tg.explain(a, a).source == "model"
    assert not timings
    assert (tg.matmul(a, a) == SIDE).all()
    timed = tg.explain(a, a)
    assert timed.source == "timed"
    assert 1 < len(timings) / timer.ROUNDS <= 4

    timings.clear()
    forget_tiles()
    assert (tg.matmul(a, a) == SIDE).all()
    assert (tg.explain(a, a).source, tg.explain(a, a).config) == ("user", timed.config)
    assert not timings


def test_with_no_memory_for_timing_the_product_runs_and_a_later_call_tunes(timings, monkeypatch):
    def short_of_memory(call, _):
        call()
        raise torch.OutOfMemoryError

    a, c = ones(SIDE, SIDE), ones(SIDE, SIDE)
    with monkeypatch.context() as patch:
        patch.setattr(SELECTOR, "timer", short_of_memory)
        assert (tg.gemm(a, a, c, out=c) == SIDE + 1).all()
    assert tg.explain(a, a).source == "model"
    assert (tg.gemm(a, a, c, out=c) == 2 * SIDE + 1).all()
    assert tg.explain(a, a).source == "timed"


def test_a_cached_tile_is_the_one_that_runs(cache_folder, cold_cache, monkeypatch):
    a, tile = ones(32, 32), tg.TileConfig(16, 16, 16, split_k=2, loop="pointer")
    key = SELECTOR.key(problem_on("native", Case("fp32", 32, 32, 32)))
    cache.tile_file(cache_folder, GPU).merge({key: cache.Entry(tile, full=False)})
    prepared, prepare = [], whole_gemm.prepare
    monkeypatch.setattr(whole_gemm, "prepare", lambda p, t: prepared.append(t) or prepare(p, t))
    for _ in range(3):
        assert (tg.matmul(a, a) == 32).all()
    assert prepared == [tile]


def test_an_unknown_mode_is_refused_before_anything_is_written(cold_cache, monkeypatch):
    monkeypatch.setenv("TRITONGEMM_TUNE", "never")
    out = ones(4, 4)
    with pytest.raises(ValueError, match="TRITONGEMM_TUNE is 'never'; it can be auto, full, off"):
        tg.matmul(ones(4, 4), ones(4, 4), out=out)
    assert out._version == 0


def test_sizes_from_1_to_512_share_a_few_keys():
    problems = (problem_on("sm_90", Case("fp16", m, 256, 256)) for m in range(1, 513))
    assert len(set(map(SELECTOR.key, problems))) == 10


def test_on_a_known_gpu_a_layer_times_nothing_unless_asked(timings, monkeypatch):
    problem = problem_on("sm_90", Case("bf16", 391, 3584, 3584, "nt"))
    assert SELECTOR.choose(problem)[1:] == ("model", ())
    other = problem._replace(gpu=problem.gpu._replace(sm_count=114))
    assert len(SELECTOR.choose(other).to_time) > 1
    monkeypatch.setenv("TRITONGEMM_TUNE", "full")
    assert len(SELECTOR.choose(problem).to_time) > MAX_CANDIDATES


@pytest.mark.parametrize(("kind", "layout"), [("int8", "nt"), ("tf32", "nn"), ("tf32", "tt")])
def test_other_fitted_types_are_neither_timed_nor_copied(timings, kind, layout):
    problem = problem_on("sm_90", Case(kind, 8192, 8192, 8192, layout))
    tile, *rest = SELECTOR.choose(problem)
    assert rest == ["model", ()]
    assert whole_gemm.as_read(problem, tile) == problem


@pytest.mark.parametrize("out_type", ["fp32", "fp64"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_tf32_has_a_tile_though_some_ways_to_read_it_have_none(layout, out_type):
    """Those tiles that need both operands copied can neither split K nor store float64."""
    with tg.batch_invariant():
        problem = problem_on("sm_90", Case("tf32", 32, 544, 11744, layout, out_type=out_type))
    assert not any(whole_gemm.broken_rules(problem, invariant.tile_for(problem)))


def test_an_unaligned_batch_times_a_small_tile_that_copies_nothing(timings):
    problem = problem_on("sm_90", Case("bf16", 71, 382, 199, "nt", batch=177))
    tiles = [tile for tile in SELECTOR.choose(problem).to_time if tile.loop == "pointer"]
    assert all(tile.height * tile.width < 128 * 256 for tile in tiles)  # which would spill
    assert any(whole_gemm.as_read(problem, tile) == problem for tile in tiles)


@pytest.mark.parametrize("shape", [(1, 119, 1), (32, 15, 1), (220, 1, 27), (58, 1, 224)], ids=str)
def test_a_tiny_float64_product_takes_the_kernel_that_starts_soonest(timings, shape):
    tile = SELECTOR.choose(problem_on("sm_90", Case("fp64", *shape))).tile
    assert (tile.loop, tile.split_k) == ("pointer", 1)


def test_estimates_do_not_depend_on_earlier_products(monkeypatch):
    case = Case("bf16", 4096, 4096, 512, "nt")
    bias = torch.empty(case.n, device="meta")
    plain, biased = (problem_of(*case.operands("meta"), arch="sm_90", bias=x) for x in (None, bias))
    monkeypatch.setattr(tile_space, "_known", {})
    alone = estimate_all(SELECTOR.space, plain)
    monkeypatch.setattr(tile_space, "_known", {})
    assert estimate_all(SELECTOR.space, biased) != alone
    assert estimate_all(SELECTOR.space, plain) == alone


def test_a_layers_entry_serves_eight_rows_and_that_of_its_bucket_the_rest(cache_folder, cold_cache):
    exact, near = (problem_on("sm_90", Case("bf16", m, 4096, 2560, "nt")) for m in (129, 137))
    tiles = [parse_tile(f"wgmma {text}") for text in ("72x64x128 s6 swap", "192x96x64 w8 s4")]
    keys = SELECTOR.key(exact), SELECTOR.key(exact).replace("136x", "192x")
    entries = {key: cache.Entry(tile, full=True) for key, tile in zip(keys, tiles, strict=True)}
    cache.tile_file(cache_folder, exact.gpu).merge(entries)
    assert [SELECTOR.choose(problem).tile for problem in (exact, near)] == tiles


def test_the_model_reads_the_cards_bandwidth():
    h100 = problem_on("sm_90", Case("bf16", 8, 8192, 8192, "nt"))
    h200 = h100._replace(gpu=h100.gpu._replace(memory_bytes_per_clock=2430))
    slow, fast = (min(estimate_all(SELECTOR.space, problem).values()) for problem in (h100, h200))
    assert 1.2 < slow / fast < 1.43


def test_decoding_a_few_tokens_has_a_key_of_its_own():
    cases = (Case("int4-fp16", m, 256, 256, "nt") for m in (1, 8, 9, 16))
    keys = [SELECTOR.key(problem_on("sm_90", case)) for case in cases]
    assert [key.split()[-1] for key in keys] == ["8x256x256"] * 2 + ["16x256x256"] * 2


@pytest.mark.parametrize("renamed", [False, True])
def test_a_smaller_gpu_beside_an_h100s_cache(cache_folder, renamed, recwarn):
    case = Case("fp16", 4096, 4096, 4096)
    large, small = (problem_on(arch, case) for arch in ("sm_90", "sm_89"))
    entry = cache.Entry(tg.TileConfig(128, 256, 64, num_warps=8, loop="pointer"), full=True)
    cache.tile_file(cache_folder, (small if renamed else large).gpu).merge(
        {SELECTOR.key(large): entry}
    )
    tile, source, _ = SELECTOR.choose(small)
    assert tile.num_stages * (tile.block_m + tile.block_n) * tile.block_k * 2 <= 101_376
    assert source == "model"
    assert ["sm_89 has 101,376" in str(w.message) for w in recwarn] == [True] * renamed


@pytest.mark.gpu
def test_sizes_from_1_to_512_compile_a_handful_of_kernels(timings, monkeypatch):
    forget_kernels(monkeypatch)
    compiled = []
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda **kw: compiled.append(kw))
    a, b = ones(512, 1024, dtype=HALF), ones(1024, 384, dtype=HALF)
    for m in range(1, 513):
        assert (tg.matmul(a[:m], b) == 1024).all()
    assert 0 < len(timings) <= 10 * MAX_CANDIDATES * timer.ROUNDS
    assert 1 < sum(each["src"].name.endswith("_gemm") for each in compiled) <= 12


@pytest.mark.gpu
def test_a_failed_compile_does_not_break_the_next_call(cold_cache, monkeypatch):
    def fail(**_):
        raise OSError("disk full")

    forget_kernels(monkeypatch)
    a = ones(1024, 1024, dtype=torch.bfloat16)
    with monkeypatch.context() as patch:
        patch.setattr(triton.knobs.compilation, "listener", fail)
        with pytest.raises(OSError, match="disk full"):
            tg.gemm(a, a, alpha=2, activation="relu")
    assert (tg.gemm(a, a, alpha=2, activation="relu") == 2048).all()


def test_tuning_in_place_adds_once(timings):
    a, c = ones(SIDE, SIDE), ones(SIDE, SIDE)
    assert (tg.gemm(a, a, c, out=c) == SIDE + 1).all()
    assert len(timings) > 1
    assert (tg.gemm(a, a, c, out=c) == 2 * SIDE + 1).all()


@pytest.mark.gpu
def test_a_first_call_under_capture(timings):
    a, b = random(4096, 1024, dtype=HALF), random(1024, 384, dtype=HALF)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = tg.matmul(a, b)
    a.normal_()
    graph.replay()
    assert accuracy.error_ratio(out, a, b) <= 1
    assert not timings
    tg.matmul(a, b)
    assert timings, "the first call outside capture should tune"


@pytest.mark.gpu
@pytest.mark.skipif(SANITIZED, reason="its child hangs under compute-sanitizer")
def test_the_first_call_of_a_process_under_capture():
    program = """
import torch, tritongemm
a = torch.ones(1001, 1001, dtype=torch.half, device="cuda")
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    out = tritongemm.matmul(a, a)
graph.replay()
print(out.unique().tolist())
"""
    assert run_python("-c", program).stdout == "[1001.0]\n"


def test_threads_on_a_cold_cache(timings, cache_folder):
    b, start = random(SIDE, SIDE), threading.Barrier(4)

    def work(m):
        start.wait()
        a = random(m, SIDE)
        check_gemm(a, b)
        return tg.explain(a, b).source

    with ThreadPoolExecutor(4) as pool:
        sources = list(pool.map(work, [1, 17, SIDE // 2, SIDE]))
    (file,) = cache_folder.glob("*.json")
    assert len(json.loads(file.read_text())["tiles"]) == sources.count("timed") > 1


@pytest.mark.gpu
def test_a_new_threads_first_cuda_work_is_a_known_product():
    a, out = ones(2048, 2048, dtype=HALF), ones(2048, 2048, dtype=HALF)
    tg.matmul(a, a, out=out).zero_()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(tg.matmul, a, a, out=out).result()
    assert (out == 2048).all()


def test_deterministic_mode_times_nothing(timings):
    with deterministic_algorithms():
        check_gemm(random(SIDE, SIDE), random(SIDE, SIDE))
    assert not timings


def test_deterministic_processes_give_equal_bits():
    program = f"""
import torch, tritongemm
torch.use_deterministic_algorithms(True)
torch.manual_seed(0)
a, b = torch.randn(8, 4096, device="{DEVICE}"), torch.randn(4096, 8, device="{DEVICE}")
print(tritongemm.matmul(a, b).view(torch.int32).tolist())
"""
    first, second = (run_python("-c", program).stdout for _ in range(2))
    assert first.startswith("[[")
    assert first == second
