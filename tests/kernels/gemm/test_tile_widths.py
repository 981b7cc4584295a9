"""The Hopper kernel's run-time widths, with and without swap-AB."""

import pytest
import torch

import tritongemm as tg
from tests.ops.gather_scatter.calls import check, index
from tests.support import DEVICE, GPU, check_gemm, poisoned, random
from tritongemm.bench.cases import LAYOUTS, Case
from tritongemm.core.tile_config import parse_tile

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPU.wgmma, reason="needs sm_90")]
both_ways = pytest.mark.parametrize("swap", [False, True], ids=["plain", "swap"])


def tile_with(mma_m, mma_n, swap, rest):
    sides = f"{mma_n}x{mma_m}" if swap else f"{mma_m}x{mma_n}"
    return parse_tile(f"wgmma {sides}x{rest}{' swap' * swap}")


@both_ways
@pytest.mark.parametrize(
    ("mma_m", "widest", "rest"),
    [(64, 256, "128 s2"), (128, 256, "64 w8 s3"), (192, 256, "32 w8 s3"), (256, 160, "64 w8 s2")],
)
def test_every_width_and_its_edge(mma_m, widest, rest, swap):
    for width in range(8, widest + 1, 8):
        sizes = (2 * width + width // 16 * 8, 3 * mma_m - 72)
        a, b = Case("bf16", *sizes[:: 1 if swap else -1], 296, "nt").operands(DEVICE)
        check_gemm(a, b, config=tile_with(mma_m, width, swap, rest))


@both_ways
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("width", [80, 96, 288])
def test_every_layout_and_swizzle(width, layout, swap):
    a, b = Case("fp16", 616, 648, 200, layout, batch=2).operands(DEVICE)
    check_gemm(a, b, config=tile_with(128, width, swap, "32 w8 s3"))


@both_ways
@pytest.mark.parametrize(
    ("kind", "out"),
    [
        ("fp16", {"dtype": torch.float32}),
        ("fp16", {"dtype": torch.float16, "offset": 1}),
        ("fp16", {"dtype": torch.float64, "order": (1, 0)}),
        ("tf32", {"dtype": torch.float32}),
        ("int8", {"dtype": torch.int8}),
    ],
    ids=str,
)
def test_each_term_reaches_its_own_element(kind, out, swap):
    m, n = 2999, 2416
    case = Case(kind, m, n, 144, "nt")
    terms = {"a_scale": random(m) / 64, "b_scale": random(n) / 64, "bias": random(n)}
    check_gemm(
        *case.operands(DEVICE),
        out=poisoned((m, n), **out),
        config=tile_with(128, 176, swap, "32 w8 s4"),
        precision=case.precision,
        **terms,
    )


@pytest.mark.parametrize(
    ("kind", "n", "tile"),
    [
        ("bf16", 4104, "128x256x64 w8 s4"),
        ("bf16", 4104, "64x128x64 s4 swap"),
        ("bf16", 4103, "256x128x64 w8 s3 swap"),
        ("int8", 4104, "128x288x128 w8 s3 cluster 2"),
    ],
)
def test_deferred_results_leave_during_a_main_loop_of_any_length(kind, n, tile):
    config = parse_tile(f"wgmma {tile}")
    for k_tiles in (1, 2, 3, 4, 5, 6, 11):
        a, b = Case(kind, 2900, n, k_tiles * config.block_k, "nt").operands(DEVICE)
        check_gemm(a, b, config=config)


def test_swapped_operands_keep_their_own_signs():
    a, b = random(150, 272, dtype=torch.uint8), random(200, 272, dtype=torch.int8).T
    check_gemm(a, b, config=tile_with(128, 80, True, "128 w8 s3"))


@pytest.mark.parametrize("indexed", ["a_rows", "b_cols", "out_rows"])
def test_swapped_groups_of_any_length(indexed):
    m, n, k = 700, 264, 136
    call = {"a": random(m, k, dtype=torch.float16), "b": random(5, n, k, dtype=torch.float16).mT}
    call |= {indexed: index(torch.randperm(n if indexed == "b_cols" else m).tolist())}
    call |= {"offsets": index([3, 3, 150, 415, m]), "out_shape": (m, n)}
    check(tg.gather_scatter_gemm, **call, config=tile_with(128, 256, True, "64 w8 s3"))
