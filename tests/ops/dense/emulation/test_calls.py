"""Emulation under the rest of `gemm`'s arguments, in panels, and beside the native kernel."""

import random as pyrandom

import pytest
import torch

import tritongemm as tg
from tests.ops.syrk.calls import check_syrk, matrix
from tests.support import (
    DEVICE,
    any_layout,
    bytes_beside_result,
    check_gemm,
    deterministic_algorithms,
    draw,
    forget_tiles,
    poisoned,
    random,
)
from tritongemm.core.tile_config import parse_tile
from tritongemm.ops.dense import emulation, emulation_panels
from tritongemm.ops.explain.lookup import problem_of
from tritongemm.testing import accuracy

F64 = torch.float64


def normal(*shape):
    return random(*shape, dtype=F64)


def cube(side, k=None):
    return [
        torch.empty(s, dtype=F64, device="meta") for s in ((side, k or side), (k or side, side))
    ]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.sweep
def test_any_strides_and_terms(seed, forced):
    rng = pyrandom.Random(seed)
    m, n, k = rng.randint(1, 40), rng.randint(1, 40), rng.randint(60, 128)
    a, b, c = (draw(rng, shape, F64) for shape in ((m, k), (k, n), (m, n)))
    terms = {
        "a_scale": random(m),
        "b_scale": normal(n),
        "bias": random(n),
        "alpha": 0.1,
        "beta": -3,
    }
    out = poisoned((m, n), rng.choice([F64, torch.float32]), **any_layout(rng, 2))
    activation = rng.choice([None, "relu", "gelu"])
    check_gemm(a, b, c, out=out, activation=activation, precision="emulated", **terms)
    assert forced


@pytest.mark.sweep
def test_batches_that_broadcast(forced):
    a, b = normal(2, 1, 5, 70), normal(2, 70, 4) * normal(2, 1, 1).mul(9).exp()
    check_gemm(a, b, bias=normal(2, 1, 4), precision="emulated")
    assert len(forced) == 4


def test_one_bad_matrix_sends_the_whole_call_to_the_native_kernel(forced):
    a, b, c = normal(2, 5, 70), normal(2, 70, 4), normal(2, 5, 4)
    a[1, 4] *= 2.0**-600
    with deterministic_algorithms():  # as the native kernel's tile is chosen
        expected = tg.gemm(a, b, c)
    assert torch.equal(tg.gemm(a, b, c, out=c, precision="emulated"), expected)
    assert not forced


@pytest.mark.parametrize(("m", "n", "k", "count"), [(130, 129, 64, 4), (9, 8, 300, 1)])
@pytest.mark.sweep
def test_panels_change_no_bit(m, n, k, count, forced, monkeypatch):
    a, b, c = normal(m, k), normal(k, n), normal(m, n)
    whole = check_gemm(a, b, c, precision="emulated")
    monkeypatch.setattr(emulation_panels, "MOST_BYTES", 18 * 3 * 128**2)
    monkeypatch.setattr(emulation_panels, "MAX_PANEL_K", 128)
    forget_tiles()
    assert torch.equal(tg.gemm(a, b, c, out=c, precision="emulated"), whole)
    assert len(forced) == 1 + count


@pytest.mark.parametrize(("dtype", "fill"), [(torch.float32, "both"), (torch.complex128, "upper")])
@pytest.mark.sweep
def test_a_triangle_skips_the_panels_above_it(dtype, fill, forced, monkeypatch):
    a, c = matrix(dtype, 130, 150), matrix(dtype, 130, 130)
    whole = check_syrk(a, c, fill=fill, precision="emulated")
    monkeypatch.setattr(emulation_panels, "MOST_BYTES", 18 * 3 * 128**2 // (2 - dtype.is_complex))
    monkeypatch.setattr(emulation_panels, "MAX_PANEL_K", 128)
    forget_tiles()
    assert torch.equal(tg.syrk(a, c, fill=fill, out=c, precision="emulated"), whole)
    assert len(forced) == (1 + 3) * (1 + dtype.is_complex)


@pytest.mark.parametrize(
    "tile", ["pointer 16x16x32 split 3", *["mma_sync 64x64x16 s3 split 2"] * (DEVICE == "cuda")]
)
def test_the_native_kernel_and_its_helpers_run_only_when_they_must(tile, forced):
    a, b = random(2, 40, 200), random(200, 30)
    for count in (2, 0):
        c = poisoned((2, 40, 30), torch.float32, pitch_multiple=4).copy_(random(2, 40, 30))
        check_gemm(
            a, b.expand(2, -1, -1).clone(), c, out=c, precision="emulated", config=parse_tile(tile)
        )
        assert len(forced) == count
        forced.clear()
        a[1, 3] = torch.eye(200, device=DEVICE)[0] * 1e30
        b[0] *= 1e-30


@pytest.mark.parametrize(("free", "count"), [(18 * 3 * 128**2, 2), (2**16, 0)])
def test_little_free_memory(free, count, forced, monkeypatch):
    empty = torch.empty

    def within_memory(*sizes, **options):
        if options.get("dtype") == torch.int8 and sizes[0] > free:
            raise torch.OutOfMemoryError
        return empty(*sizes, **options)

    monkeypatch.setattr(torch, "empty", within_memory)
    check_gemm(normal(130, 64), normal(64, 3), precision="emulated")
    tg.gemm(normal(130, 64), normal(64, 3), precision="emulated")  # by the short path
    assert len(forced) == 2 * count
    if not count:  # the native kernel's bits would differ
        with deterministic_algorithms(), pytest.raises(torch.OutOfMemoryError):
            tg.matmul(normal(130, 64), normal(64, 3), precision="emulated")


@pytest.mark.parametrize(
    ("side", "k"), [(16384, 16384), (10**5, 10**5), (10**6, 500), (999, 10**8)]
)
def test_the_workspace_stays_under_8_gib(side, k):
    panel = next(emulation_panels.Panel.fitting(problem_of(*cube(side, k), arch="sm_90"), 18))
    assert sum(panel.lengths) <= 7.5 * 2**30
    assert min(panel.m, panel.n) >= min(side, 2048)


def test_a_small_product_is_native(emulated):
    a, b = normal(9, 70), normal(70, 8)
    assert torch.equal(tg.matmul(a, b, precision="emulated"), tg.matmul(a, b))
    assert not emulated


@pytest.mark.parametrize(
    ("arch", "side", "gains"),
    [("sm_90", 3200, False), ("sm_90", 8192, True), ("sm_89", 128, False), ("sm_89", 1024, True)],
)
def test_explain_says_what_will_decide(arch, side, gains):
    plan, native = (tg.explain(*cube(side), arch=arch, precision=x) for x in ("emulated", None))
    assert (plan.config, native.most_moduli) == (native.config, 0)
    assert (plan.most_moduli >= 14) == gains
    assert (f"14 to {plan.most_moduli} int8 products" if gains else "too small") in str(plan)
    assert "emulation" not in str(native)


def test_more_moduli_than_pay_take_the_native_kernel(emulated, monkeypatch):
    monkeypatch.setattr(emulation.cost_model, "most_moduli", lambda _: 14)
    d = torch.tensor([32.0, 1], device=DEVICE).repeat(35)  # it needs 15 or 16
    check_gemm(normal(9, 70) * d, normal(70, 8) / d[:, None], precision="emulated")
    assert not emulated


@pytest.mark.sweep
def test_gradients_are_emulated_too(forced):
    leaves = normal(50, 60).requires_grad_(), normal(60, 40).requires_grad_()
    results, grad = (
        (tg.matmul(*leaves, precision="emulated"), leaves[0] @ leaves[1]),
        normal(50, 40),
    )
    ours, exact = (torch.autograd.grad(y, leaves, grad) for y in results)
    torch.testing.assert_close(ours, exact, rtol=1e-12, atol=1e-12)
    assert len(forced) == 3


def test_complex128_is_emulated_as_its_parts_are(forced):
    a, b = (torch.randn(s, dtype=torch.complex128, device=DEVICE) for s in ((9, 40), (40, 8)))
    assert accuracy.error_ratio(tg.matmul(a, b, precision="emulated"), a, b) <= 1
    assert forced


def test_a_gather_scatter_gemm_is_native(forced):
    a, b, rows = normal(9, 70), normal(70, 8), torch.tensor([3, 1], device=DEVICE)
    got = tg.gather_scatter_gemm(a, b, a_rows=rows, precision="emulated")
    assert torch.equal(got, tg.gather_scatter_gemm(a, b, a_rows=rows))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, F64], ids=str)
@pytest.mark.parametrize("is_warm", [True, False])
def test_a_graph_decides_again_at_each_replay(is_warm, dtype, forced):
    a, b = random(600, 500, dtype=dtype), random(500, 700, dtype=dtype)
    if is_warm:
        tg.matmul(a, b, precision="emulated")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = tg.matmul(a, b, precision="emulated")
    for bits in (0, 30, -25, -5):
        a[:, ::2] *= 2.0**bits
        b[::2] *= 2.0**-bits
        graph.replay()
        assert torch.equal(got, tg.matmul(a, b, precision="emulated"))
        assert accuracy.error_ratio(got, a, b) <= 1
    first, more, again = forced[is_warm:]
    assert first == again < more


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, F64], ids=str)
def test_the_host_never_waits(dtype, cold_cache):
    a = random(6000, 6000, dtype=dtype)
    assert tg.explain(a, a, precision="emulated").most_moduli
    tg.matmul(a, a, precision="emulated")  # tunes
    torch.cuda.set_sync_debug_mode("error")
    try:
        tg.matmul(a, a, precision="emulated")
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
def test_a_large_product_is_emulated_unasked_within_its_workspace(emulated, monkeypatch):
    monkeypatch.setattr(emulation_panels, "MOST_BYTES", 2**30)
    a, b = normal(8200, 8000), normal(8000, 7999)
    assert bytes_beside_result(lambda: tg.matmul(a, b, precision="emulated")) <= 2**30 + 2**26
    assert set(emulated) == {14}
    assert accuracy.error_ratio(tg.matmul(a, b, precision="emulated")[::41], a[::41], b) <= 1
