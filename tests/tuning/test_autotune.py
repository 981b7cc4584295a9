import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton

import tritongemm as tg
from tests.support import DEVICE, check_gemm, ones, random, run_python
from tritongemm import reference
from tritongemm.hardware import GPUS
from tritongemm.kernels import product
from tritongemm.ops import dispatch
from tritongemm.ops.dense import make_plan
from tritongemm.tuning import autotune, model

HALF = torch.float16


@pytest.fixture
def timings(monkeypatch, cold_cache):
    """One entry for each tile that gets timed."""
    seen = []

    def counted(call, quantiles):
        seen.append(call)
        return autotune._time(call, quantiles)

    monkeypatch.setattr(dispatch.tuned_product._autotuner, "do_bench", counted)
    return seen


def problem_on(capability, m, n, k):
    a, b = (torch.empty(shape, dtype=HALF, device=DEVICE) for shape in [(m, k), (k, n)])
    return make_plan((a, b, None, None, None, None)).problem._replace(gpu=GPUS[capability])


def test_sizes_from_1_to_512_share_a_few_keys():
    assert len({autotune.tuning_key(problem_on(90, m, 256, 256)) for m in range(1, 513)}) <= 7


def test_a_smaller_gpu_has_its_own_key_and_tiles_that_fit():
    large, small = (problem_on(capability, 4096, 4096, 4096) for capability in (90, 89))
    assert autotune.tuning_key(large) != autotune.tuning_key(small)
    for tile in dispatch.candidates(small):
        assert tile.num_stages * (tile.block_m + tile.block_n) * tile.block_k * 2 <= 101_376


@pytest.mark.parametrize("drift", [-0.03, 0.03])
def test_a_drifting_clock_does_not_choose_the_tile(drift):
    costs = {tg.TileConfig(16, 16, 16, num_stages=i): 1.02 - 0.02 * (i == 2) for i in (1, 2, 3)}
    ran, turns = [], itertools.count()

    def drifting(call, quantiles):
        call()
        return [costs[ran[-1]] + drift * next(turns)] * len(quantiles)

    tuner = autotune.Tuner(dispatch.candidates, dispatch.is_legal, product.prepare)
    tuner._autotuner.do_bench = drifting
    runners = {tile: lambda _, tile=tile: ran.append(tile) for tile in costs}
    assert tuner._race("key", runners, None).num_stages == 2


@pytest.mark.gpu
def test_sizes_from_1_to_512_compile_a_handful_of_kernels(timings, monkeypatch):
    compiled = []
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda **kw: compiled.append(kw))
    a, b = ones(512, 1024, dtype=HALF), ones(1024, 1024, dtype=HALF)
    for m in range(1, 513):
        assert (tg.matmul(a[:m], b) == 1024).all()
    assert 0 < len(timings) <= 7 * model.MAX_CANDIDATES * autotune.ROUNDS
    assert len(compiled) <= 20


@pytest.mark.gpu
def test_a_failed_compile_does_not_break_the_next_call(cold_cache, monkeypatch):
    def fail(**_):
        raise OSError("disk full")

    a = ones(1024, 1024, dtype=torch.bfloat16)
    with monkeypatch.context() as patch:
        patch.setattr(triton.knobs.compilation, "listener", fail)
        with pytest.raises(OSError, match="disk full"):
            tg.gemm(a, a, alpha=2, activation="relu")
    assert (tg.gemm(a, a, alpha=2, activation="relu") == 2048).all()


@pytest.mark.gpu
def test_tuning_in_place_adds_once(timings):
    a, c = ones(1024, 1024), ones(1024, 1024)
    assert (tg.gemm(a, a, c, out=c) == 1025).all()
    assert len(timings) > 1
    assert (tg.gemm(a, a, c, out=c) == 2049).all()


@pytest.mark.gpu
def test_a_first_call_under_capture(timings):
    a, b = random(1024, 1024, dtype=HALF), random(1024, 1024, dtype=HALF)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = tg.matmul(a, b)
    a.normal_()
    graph.replay()
    assert reference.error_ratio(out, a, b) <= 1
    assert not timings
    tg.matmul(a, b)
    assert timings, "the first call outside capture should tune"


@pytest.mark.gpu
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


def test_threads_on_a_cold_cache(cold_cache):
    side = 32 if DEVICE == "cpu" else 1024
    b, start = random(side, side, dtype=HALF), threading.Barrier(4)

    def work(m):
        start.wait()
        check_gemm(random(m, side, dtype=HALF), b)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [1, 17, side // 2, side]))


@pytest.mark.gpu
def test_a_new_threads_first_cuda_work_is_a_known_product():
    a, out = ones(2048, 2048, dtype=HALF), ones(2048, 2048, dtype=HALF)
    tg.matmul(a, a, out=out).zero_()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(tg.matmul, a, a, out=out).result()
    assert (out == 2048).all()


@pytest.mark.gpu
def test_deterministic_mode_times_nothing(timings):
    torch.use_deterministic_algorithms(True)
    try:
        check_gemm(random(1024, 1024, dtype=HALF), random(1024, 1024, dtype=HALF))
    finally:
        torch.use_deterministic_algorithms(False)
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
