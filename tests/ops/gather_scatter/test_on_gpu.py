"""What only a GPU shows: each fast tile, graphs, races and memory."""

from random import Random

import pytest
import torch

import tritongemm as tg
from tests.ops.gather_scatter.calls import check
from tests.ops.gather_scatter.large_calls import KINDS, adding, along_k, gathering, joining
from tests.support import bytes_beside_result, deterministic_algorithms, random
from tritongemm.bench import gather_scatter, gather_scatter_cases, timing
from tritongemm.testing import accuracy, reference

pytestmark = pytest.mark.gpu
HALF = torch.float16
scatter = tg.gather_scatter_gemm


@pytest.mark.parametrize("part", range(4))
@pytest.mark.parametrize("kind", KINDS)
def test_every_tile(kind, part):
    operation, call = kind(HALF, Random(0))
    for tile in tg.tile_configs(**call)[part::4]:
        check(operation, **call, config=tile)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int8], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_the_first_choice_for_other_types(kind, dtype):
    operation, call = kind(dtype, Random(1))
    call |= {"precision": "tf32"} if dtype == torch.float32 else {}
    check(operation, **call, config=tg.tile_configs(**call)[0])


def test_a_first_call_under_capture_replays_with_other_routing(cold_cache):
    x, up, down = (random(*s, dtype=HALF) for s in ((300, 64), (8, 64, 128), (8, 128, 64)))
    chosen, gates = torch.zeros(300, 2, dtype=torch.int64, device="cuda"), random(600)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        order, offsets = tg.sort_groups(chosen, 8)
        first = {"a": x, "b": up, "a_rows": order // 2, "offsets": offsets}
        second = {"a": scatter(**first), "b": down, "out_rows": order // 2, "offsets": offsets}
        second |= {"row_weights": gates, "out_shape": x.shape}
        y = scatter(**second)
    for low, high in ((0, 8), (3, 4), (-4, 12), (8, 9)):
        chosen.random_(low, high)
        graph.replay()
        for got, call in ((second["a"], first), (y, second)):
            assert accuracy.error_ratio(got, operation=reference.gather_scatter_gemm, **call) <= 1


def test_unchecked_calls_never_wait_for_the_gpu():
    operation, call = adding(HALF, Random(0))
    leaves = [call[name].requires_grad_() for name in ("a", "b", "row_weights", "bias")]

    def step():
        tg.sort_groups(call["out_rows"], 999)
        torch.autograd.grad(operation(**call, check_indices=False).sum(), leaves)

    step()  # tunes
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
        with pytest.raises(RuntimeError, match="synchronizing"):
            operation(**call)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_deterministic_sums_repeat_bit_for_bit():
    operation, call = adding(HALF, Random(0))
    with deterministic_algorithms():
        first = check(operation, **call, out_dtype=torch.float32)
        assert all(torch.equal(first, operation(**call, out_dtype=torch.float32)) for _ in range(9))


@pytest.mark.parametrize(
    ("kind", "out_dtype", "expected"),
    [
        (gathering, HALF, 0),
        (joining, HALF, 0),
        (along_k, HALF, 0),
        (adding, torch.float32, 0),
        (adding, HALF, 999 * 1040 * 4),
    ],
)
def test_only_narrow_repeats_take_a_buffer(kind, out_dtype, expected):
    operation, call = kind(HALF, Random(0))
    call |= {"out_dtype": out_dtype, "check_indices": False}
    call["config"] = tg.TileConfig(128, 128, 64)
    assert bytes_beside_result(lambda: operation(**call)) == expected


def test_the_benchmark_calls_every_input_set_before_it_captures():
    x, first_captured = random(4), {}

    def call(which):
        first_captured.setdefault(which, torch.cuda.is_current_stream_capturing())
        return x + 1

    timing.time_in_graphs({"ours": [lambda: call(0), lambda: call(1)]}, rounds=1)
    assert first_captured == {0: False, 1: False}


def test_the_benchmark_checks_and_weighs_a_backward():
    _, case = gather_scatter_cases._moe(512, 2, 4, 128, 256, backward=True)
    found = gather_scatter.measure_gather_scatter(case, rounds=1)
    assert found.error <= 1
    assert found.peak_bytes.keys() == {"ours", *found.peers}
