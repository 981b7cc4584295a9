"""Layers on every kernel, and what only a GPU can show."""

import pytest
import torch

import tritongemm as tg
from tests.activations import UNCLAMPED_SWIGLU
from tests.ops.moe.layers import check, layer, with_gradients
from tests.support import DEVICE, GPU, random
from tritongemm.core.layout import Layout
from tritongemm.core.tile_config import parse_tile
from tritongemm.kernels.dispatch import candidates
from tritongemm.kernels.dispatch.tuned import TunedGemm
from tritongemm.kernels.moe import routing
from tritongemm.ops.moe import plan

pytestmark = pytest.mark.gpu

FORMS = {
    "halves": {"gated": "halves"},
    "gpt-oss": {"gated": "interleaved", "activation": UNCLAMPED_SWIGLU},
    "transposed halves": {"gated": "halves", "activation": "gelu_tanh"},
    "no gate": {"gated": None, "activation": "gelu"},
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "tile",
    [
        "wgmma 128x256x64 w8 s4",
        "wgmma 128x192x64 w8 s5",
        "wgmma 128x128x64 w8 s4",
        "wgmma 64x64x128 w4 s4",
        "pointer 64x64x32",
    ],
)
def test_each_kernel_with_ragged_edges(tile, form, monkeypatch, cold_cache):
    if tile.startswith("wgmma") and not GPU.wgmma:
        pytest.skip("needs sm_90")
    options, is_transposed = FORMS[form], form in ("gpt-oss", "transposed halves")
    tensors = layer(
        1500, 3, 19, 328, 336, torch.bfloat16, gated=options["gated"], transposed=is_transposed,
        biases=form == "gpt-oss",
    )  # fmt: skip
    tensors["ids"][tensors["ids"] == 7] = -1

    def forced_if_legal(problem, config, deterministic):
        is_legal = candidates.is_legal(problem, parse_tile(tile))
        return TunedGemm(problem, parse_tile(tile) if is_legal else config, deterministic)

    monkeypatch.setattr(plan, "TunedGemm", forced_if_legal)  # `config` skips the backward pass
    check(tensors, config=parse_tile(tile), **options)


@pytest.mark.parametrize("tokens", [1, 16, 64, 700, 5000])
@pytest.mark.parametrize("form", ["halves", "gpt-oss"])
def test_the_chosen_tiles(form, tokens):
    is_oss = form == "gpt-oss"
    tensors = layer(tokens, 4, 32, 1024, 384, torch.bfloat16, transposed=is_oss, biases=is_oss)
    check(tensors, **FORMS[form])


@pytest.mark.parametrize("form", ["halves", "gpt-oss"])
def test_a_wide_layer_which_copies_its_rows(form):
    is_oss = form == "gpt-oss"
    tensors = layer(700, 2, 3, 328, 1600, torch.bfloat16, transposed=is_oss, biases=is_oss)
    tensors["ids"][::7] = 3
    check(tensors, **FORMS[form])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("inner", [100, 256])
def test_other_dtypes(dtype, inner):
    check(layer(600, 2, 5, 256, inner, dtype))


def test_an_infinity_stays_with_its_own_expert():
    tensors = layer(300, 1, 4, 256, 128, torch.bfloat16)
    tensors["x"][tensors["ids"][:, 0] == 2] = torch.inf
    _, *grads = with_gradients(tg.moe, tensors, random(300, 256), ["gate_up", "down"])
    assert all(x[[0, 1, 3]].isfinite().all() for x in grads)


@pytest.mark.parametrize(
    ("slots", "experts"), [(127, 7), (1024, 128), (1025, 128), (300_000, 31), (9000, 16383)]
)
def test_routing_is_a_stable_sort(slots, experts):
    ids = torch.randint(-1, experts + 1, (slots, 1), device=DEVICE)
    offsets, tokens, rows, _ = routing.prepare(GPU, Layout.of(ids), experts)(ids, None)
    order, ends = tg.sort_groups(ids, experts)
    count = ends[-1]
    assert torch.equal(offsets, ends)
    assert torch.equal(tokens[:count], order[:count])
    assert torch.equal(rows[order[:count]], torch.arange(count, device=DEVICE).int())
    assert (rows[order[count:]] == -1).all()


def test_equal_bits_and_no_wait_for_the_gpu():
    tensors, grad = layer(3000, 8, 16, 512, 256, torch.bfloat16, biases=True), random(3000, 512)
    first = with_gradients(tg.moe, tensors, grad)
    torch.cuda.set_sync_debug_mode("error")
    try:
        others = [with_gradients(tg.moe, tensors, grad) for _ in range(5)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(all(map(torch.equal, first, each)) for each in others)


@pytest.mark.parametrize("tokens", [3, 400])
def test_a_graph_replays_with_other_ids(tokens):
    tensors = layer(tokens, 4, 32, 512, 256, torch.bfloat16)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = tg.moe(**tensors)
    tensors["ids"].random_(-1, 33)
    graph.replay()
    assert torch.equal(result, tg.moe(**tensors))


def test_batch_invariance():
    tensors = layer(900, 4, 8, 512, 256, torch.bfloat16)
    few = tensors | {name: tensors[name][5:7] for name in ("x", "ids", "weights")}
    with tg.batch_invariant():
        assert torch.equal(tg.moe(**few), tg.moe(**tensors)[5:7])


def test_compiled_by_inductor():
    check(layer(200, 2, 4, 128, 64, torch.bfloat16), torch.compile(tg.moe, fullgraph=True))
