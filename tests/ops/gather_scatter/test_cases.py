"""Indexed calls whose right result is known."""

import pytest
import torch

import tritongemm as tg
from tests.ops.gather_scatter.calls import check, check_sort, index
from tests.support import (
    DEVICE,
    deterministic_algorithms,
    every_dtype,
    ones,
    poisoned,
    random,
    sparse_zeros,
    tensor,
)
from tritongemm.autotune import cost_model
from tritongemm.ops.explain.lookup import problem_of

HALF, DOUBLE = torch.float16, torch.float64
scatter = tg.gather_scatter_gemm


@pytest.mark.parametrize(
    ("config", "fault"),
    [
        (None, None),
        (tg.TileConfig(128, 128, 16, num_warps=8), None),
        (tg.TileConfig(128, 128, 16), "registers: with 4 warps"),
        (tg.TileConfig(128, 128, 8), "block_k is 8 and must be"),
    ],
    ids=str,
)
def test_a_tiny_float64_product_runs_or_names_a_tile_that_does(config, fault):
    call = {name: random(4, 4, dtype=DOUBLE) for name in "abc"}
    call |= {"a_rows": index([3, 1]), "out_rows": index([0, 2])}
    if fault:
        with pytest.raises(ValueError, match=fault) as refused:
            scatter(**call, config=config)
        config = eval(str(refused.value).splitlines()[-1].strip(), vars(tg))
    check(scatter, **call, config=config)


def test_a_gathered_row_past_int32():
    a = sparse_zeros(524_289 * 4096, torch.int8).view(-1, 4096)[:, :16]
    a[-1] = 1
    got = scatter(a, ones(16, 16, dtype=torch.int8), a_rows=index([524_288, 0]))
    assert got.tolist() == [[16] * 16, [0] * 16]
    assert tg.gather_k_gemm(a.T, a, a_cols=index([524_288]), b_rows=index([524_288])).all()


def test_a_scattered_row_past_int32():
    out = sparse_zeros(524_289 * 4096, torch.int8).view(-1, 4096)[:, :16]
    a = ones(16, 16, dtype=torch.int8)
    scatter(a[:1], a, out_rows=index([524_288]), out=out, unique=True)
    assert out[-1].tolist() == [16] * 16


def test_an_expert_past_int32():
    b = sparse_zeros(257 * 2048 * 4096, torch.int8).view(257, 2048, 4096)[:, :16, :16].mT
    b[256] = 1
    got = scatter(ones(2, 16, dtype=torch.int8), b, offsets=index([1] * 256 + [2]))
    assert got.tolist() == [[0] * 16, [16] * 16]


@every_dtype
def test_an_empty_group_and_rows_past_the_last(dtype):
    b = tensor([1, 2, 3], dtype).view(3, 1, 1).repeat(1, 16, 16)
    call = {"a": ones(7, 16, dtype=dtype), "b": b, "offsets": index([2, 2, 5])}
    assert scatter(**call)[:, 0].tolist() == [16, 16, 48, 48, 48, 0, 0]
    kept = scatter(**call, out=-ones(7, 16))
    assert kept[:, 0].tolist() == [16, 16, 48, 48, 48, -1, -1]
    spans = tg.gather_k_gemm(call["a"].T, call["a"], offsets=call["offsets"])
    assert spans[:, 0, 0].tolist() == [2, 0, 3]


@pytest.mark.parametrize("unique", [False, True])
def test_only_what_is_hit_takes_beta(unique):
    c = tensor([[5], [torch.nan], [7]])
    call = {"out_rows": index([1]), "unique": unique}
    assert scatter(ones(1, 2), ones(2, 1), c, beta=0, **call).tolist() == [[5], [2], [7]]
    call["out_rows"] = index([2])
    assert scatter(ones(1, 2), ones(2, 1), c, beta=2, **call)[::2].tolist() == [[5], [16]]


def test_a_row_gathered_as_minus_1_gets_the_bias_and_never_wraps():
    a = tensor([[1], [torch.nan]])
    got = scatter(a, ones(1, 1), a_rows=index([0, -1]), bias=tensor([10]))
    assert got.tolist() == [[11], [10]]


@pytest.mark.parametrize("dtype", [HALF, torch.bfloat16], ids=str)
def test_repeats_sum_at_accumulator_width(dtype):
    a = ones(65, 1, dtype=dtype)
    a[0] = 16384  # beside which this type cannot hold another 1
    call = {"out_rows": index([0] * 65), "out_shape": (1, 1), "c": -a[:1]}
    assert scatter(a, a[1:2], **call).item() == 64
    with deterministic_algorithms():
        assert scatter(a, a[1:2], **call).item() == 64


def test_an_integer_sum_saturates_once():
    a = tensor([[100], [100], [-128]], torch.int8)
    call = {"out_rows": index([0, 0, 0]), "out_shape": (1, 1), "out_dtype": torch.int8}
    assert scatter(a, ones(1, 1, dtype=torch.int8), **call).item() == 72


def test_deterministic_repeats_sum_in_the_order_of_their_rows():
    a = tensor([2.0**24, 1, -(2.0**24), 1] * 40)[:, None]
    with deterministic_algorithms():
        got = scatter(a, ones(1, 1), out_rows=index([0] * 160), out_shape=(1, 1))
    assert got.item() == 1  # 2^24 swallows all before it


@pytest.mark.parametrize("unique", [False, True])
def test_tuning_in_place_adds_once(timings, monkeypatch, unique):
    monkeypatch.setenv("TRITONGEMM_TUNE", "full")
    a, c = ones(16, 16), ones(16, 16)
    call = {"out_rows": index(range(15, -1, -1)), "out": c, "unique": unique}
    assert [scatter(a, a, c, **call).unique().tolist() for _ in range(2)] == [[17], [33]]
    assert timings


def test_other_index_lengths_share_a_tuned_tile():
    a = ones(64, 64)
    keys = {
        repr(tg.explain(a, a, a_rows=index([0] * length))).splitlines()[-1]
        for length in range(1025, 2049, 97)
    }
    assert len(keys) == 1


@pytest.mark.parametrize("kept", [False, True])
def test_experts_that_hold_their_product(monkeypatch, cold_cache, kept):
    monkeypatch.setattr(cost_model, "materializing_pays", lambda *_: True)
    call = {"a": random(300, 16, dtype=HALF), "b": random(4, 16, 24, dtype=HALF)}
    call |= {"offsets": index([3, 3, 268, 290]), "row_weights": random(300)}
    call["out_rows"] = index([i * i % 23 - 1 for i in range(300)])
    call |= {"out": random(22, 24, dtype=HALF)} if kept else {"out_shape": (22, 24)}
    call["a"][290:] = torch.nan
    assert not problem_of(**call).atomic_add
    check(scatter, **call)


@pytest.mark.parametrize(
    ("tokens", "inner", "weighted", "holds"),
    [
        (8192, 768, True, True),
        (8192, 768, False, False),
        (512, 768, True, False),
        (8192, 14336, True, False),
    ],
)
def test_only_experts_whose_atomics_would_wait_for_memory_hold(tokens, inner, weighted, holds):
    with torch.device("meta"):
        a, b = torch.empty(8 * tokens, inner, dtype=HALF), torch.empty(64, inner, 4096, dtype=HALF)
        rows, offsets = (torch.empty(size, dtype=torch.int32) for size in (len(a), 64))
    call = {"out_rows": rows, "offsets": offsets, "row_weights": a[:, 0] if weighted else None}
    assert problem_of(a, b, **call, out_shape=(tokens, 4096), arch="sm_90").atomic_add != holds


def test_explain_knows_both_operations():
    a, rows = ones(8, 8), index([1, 2])
    assert "a_rows out_rows adds" in repr(tg.explain(a, a, a, a_rows=rows, out_rows=rows))
    assert "a_cols b_rows" in repr(tg.explain(a, a, a_cols=rows, b_rows=rows))
    assert "spans=2" in repr(tg.explain(a, a, offsets=rows))
    assert "groups=2" in repr(tg.explain(a, a.expand(2, 8, 8), offsets=rows))


def test_split_k_leaves_nothing_over():
    a, out = ones(4, 128), poisoned((2, 4), torch.float32)
    tile = tg.TileConfig(16, 16, 16, split_k=4)
    for _ in range(2):
        assert scatter(a, a.T, a_rows=index([3, 0]), out=out, config=tile).unique().item() == 128


@pytest.mark.parametrize("groups", [0, 1, 255, 256, 40_000])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_sort_groups(groups, dtype):
    ids = torch.randint(-2, groups + 2, (50, 6), dtype=dtype, device=DEVICE).T
    ids[0, 0] = torch.iinfo(dtype).min  # whose low bits are those of 0
    check_sort(ids, groups)


def test_sorting_no_ids():
    order, offsets = tg.sort_groups(index([]), 2)
    assert (order.tolist(), offsets.tolist()) == ([], [0, 0])
