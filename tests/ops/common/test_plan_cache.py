"""Calls that share a plan still get every check, and the right result."""

import gc
import weakref
from random import Random

import pytest
import torch

import tritongemm as tg
from tests.ops.gather_scatter.calls import check, draw_index, index
from tests.support import DEVICE, DTYPES, check_gemm, forget_plans, ones, random, relaid
from tritongemm.ops.common import plan_cache
from tritongemm.testing import accuracy

# Each is one bucket. On a GPU the larger ones reach the Hopper kernel and its fitted model.
BUCKETS = [range(17, 33), range(33, 65)] + [range(993, 1025), range(2049, 2113)] * (DEVICE != "cpu")


@pytest.fixture
def traces(monkeypatch):
    """One entry for each time that a call is planned. Nothing is timed."""
    seen, trace = [], plan_cache._trace
    monkeypatch.setenv("TRITONGEMM_TUNE", "off")
    monkeypatch.setattr(plan_cache, "_trace", lambda *each: seen.append(each[1]) or trace(*each))
    forget_plans()
    yield seen
    forget_plans()


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(30))
def test_random_sizes_addresses_and_alignments(seed, traces):
    rng = Random(seed)
    dtype, ranges = rng.choice([torch.float16, *DTYPES]), [rng.choice(BUCKETS) for _ in range(3)]
    orders = [rng.choice([[0, 1], [1, 0]]) for _ in range(2)]
    terms = [name for name in ("a_scale", "bias", "c") if rng.random() < 0.3]
    for _ in range(8):
        m, n, k = (rng.choice(each[7::8] if rng.random() < 0.7 else each) for each in ranges)
        a, b = (
            relaid(random(*shape, dtype=dtype), order, offset=rng.random() < 0.1)
            for shape, order in zip([(m, k), (k, n)], orders, strict=True)
        )
        shapes = {"a_scale": (m, 1), "bias": (n,), "c": (m, n)}
        options = {name: random(*shapes[name]) for name in terms}
        check_gemm(a, b, out_dtype=torch.float32, **options)
        assert accuracy.error_ratio(tg.gemm(a, b, **options), a, b, **options) <= 1


@pytest.mark.parametrize("moving", ["batch", "m", "n", "k"])
def test_any_size_may_move(moving, traces):
    for step in (34, 38, 42, 46):
        sizes = {"batch": 3, "m": 20, "n": 24, "k": 28, moving: step}
        sizes["batch"] = 33 + (step - 34) // 4 * 2 if moving == "batch" else 3
        batch, m, n, k = sizes.values()
        a, b = random(batch, m, k), random(batch, k, n)
        assert accuracy.error_ratio(tg.matmul(a, b), a, b) <= 1
    assert len(traces) == 1


def test_a_shared_plan_checks_each_calls_shapes(traces):
    def call(m=20, k=40, b_k=40, scales=20, out_rows=20):
        a_scale, out = ones(scales), ones(out_rows, 24)
        return tg.gemm(ones(m, k), ones(b_k, 24), a_scale=a_scale, out=out)

    call()
    assert (call(m=22, scales=22, out_rows=22) == 40).all()
    assert len(traces) == 1
    for wrong, message in [
        ({"b_k": 44}, "inner sizes, 40 and 44"),
        ({"scales": 22}, r"a_scale has shape \[22\]"),
        ({"out_rows": 22}, r"out has shape \[22, 24\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            call(**wrong)


def test_a_shared_plan_checks_each_calls_memory(traces):
    memory, b = ones(60, 24), ones(24, 24)
    tg.matmul(memory[:18], b, out=memory[20:38])
    with pytest.raises(ValueError, match="out shares memory with a"):
        tg.matmul(memory[:22], b, out=memory[20:42])
    assert len(traces) == 1
    tg.matmul(ones(18, 24), b, out=memory.as_strided((18, 24), (1, 20)))
    with pytest.raises(ValueError, match="elements share memory"):
        tg.matmul(ones(22, 24), b, out=memory.as_strided((22, 24), (1, 20)))


def test_index_counts_and_limits_may_move(traces):
    rng, b = Random(0), random(3, 40, 24)
    for rows, count, height in [(30, 50, 21), (22, 37, 19), (27, 61, 18)]:
        call = {
            "a": random(rows, 40), "b": b, "a_rows": index(draw_index(rng, count, rows)),
            "offsets": index([5, 5, count - 2]), "out_shape": (height, 24),
            "out_rows": index(draw_index(rng, count, height)), "row_weights": random(count),
        }  # fmt: skip
        check(tg.gather_scatter_gemm, **call)
    call["out_rows"][0] = 18
    with pytest.raises(IndexError, match="below 18"):
        tg.gather_scatter_gemm(**call)
    assert len(traces) == 1


def test_a_database_may_grow(traces):
    queries, rows = (torch.rand(count, 96, device=DEVICE) < 0.5 for count in (3, 700))
    for count in (644, 676, 700):
        scores, _ = tg.binary_topk(tg.pack(queries, tg.uint1), tg.pack(rows[:count], tg.uint1), 5)
        distances = (queries[:, None] != rows[:count]).sum(2)
        assert scores.tolist() == distances.topk(5, largest=False).values.tolist()
    assert len(traces) == 1


def test_memory_for_plans_is_bounded(traces, monkeypatch):
    for cache in plan_cache.caches:
        monkeypatch.setattr(cache, "limit", 3)
    for m in (18, 19, 20, 21, 22, 18):
        assert (tg.matmul(ones(m, 40), ones(40, 24)) == 40).all()
    assert max(map(len, plan_cache.caches)) == 3
    assert len(traces) == 1


def test_a_plan_keeps_no_tensor_alive(traces):
    a, b = ones(18, 40), ones(40, 24)
    alive = [weakref.ref(x) for x in (a, b, tg.matmul(a, b), tg.gemm(a, b, alpha=2))]
    del a, b
    gc.collect()
    assert not any(each() is not None for each in alive)
