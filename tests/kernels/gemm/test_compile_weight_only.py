"""Weights-only products build for each GPU."""

import pytest
import torch

import tritongemm as tg
from tests.kernels import offline
from tests.support import problem_on
from tritongemm.bench.cases import Case
from tritongemm.core.tile_config import WEIGHT_ONLY_KERNELS, parse_tile
from tritongemm.kernels.dispatch import whole_gemm
from tritongemm.kernels.dispatch.candidates import kernel_tiles

pytestmark = [pytest.mark.offline, pytest.mark.sweep]


def binaries(build, capability, m, a, b, group_size, tile=None):
    config = tile and parse_tile(tile)
    return build(capability, m, a, b, group_size, config, using=offline.weights_only_binaries)


@pytest.mark.parametrize(
    ("capability", "m", "a", "b", "group_size", "kernel", "instruction"),
    [
        (90, 64, torch.float16, tg.uint4, 128, "weights_tma_gemm", "HGMMA.64x64x16"),
        (90, 256, torch.bfloat16, tg.int3, None, "weights_tma_gemm", "HGMMA"),
        (80, 16, torch.bfloat16, torch.int8, 192, "weights_gemm", "HMMA.16816.F32.BF16"),
        (89, 64, torch.float16, tg.uint4, 32, "weights_gemm", "HMMA.16816"),
        (120, 1, torch.float16, tg.int3, None, "weights_gemm", "HMMA.16816"),
        (80, 16, torch.bfloat16, torch.int8, 96, "pointer_gemm", "HMMA"),
    ],
    ids=str,
)
@pytest.mark.each_triton
def test_each_kernel_dequantizes_weights_in_registers(
    build, capability, m, a, b, group_size, kernel, instruction
):
    main, *rest = binaries(build, capability, m, a, b, group_size)
    assert [binary.name for binary in rest] in ([], ["split_k_reduce"])
    assert main.name == kernel
    assert instruction in main.sass


@pytest.mark.parametrize("loop", WEIGHT_ONLY_KERNELS)
def test_a_pair_of_weights_takes_two_fmas(build, loop):
    (main,) = binaries(build, 90, 8, torch.float16, tg.uint4, 128, f"{loop} 16x64x512 w4 s2")
    pairs = 16 * 512 // 32 // 2  # of a lane, in a step
    assert main.sass.count("HMMA") == pairs // 4
    assert 2 * pairs <= main.sass.count("HFMA2") + main.sass.count("HADD2") < 2.25 * pairs


@pytest.mark.each_triton
@pytest.mark.parametrize("loop", WEIGHT_ONLY_KERNELS)
def test_a_cluster_sums_the_splits_of_a_few_rows(build, loop):
    (main,) = binaries(build, 90, 1, torch.bfloat16, tg.int4, 128, f"{loop} 16x64x512 s2 split 2")
    assert "STAS" in main.sass


def large_product(capability):
    return problem_on(f"sm_{capability}", Case("uint4-fp16", 4096, 4096, 4096, "nt"))


@pytest.mark.parametrize(
    ("capability", "tile"),
    [
        (capability, tile)
        for capability, loop in ((90, "weights_tma"), (86, "weights"))
        for tile in kernel_tiles(large_product(capability), loop, "widen")
    ],
    ids=str,
)
def test_every_tile_fits_and_keeps_its_mmas_in_flight(build, capability, tile):
    (main,) = binaries(build, capability, 4096, torch.float16, tg.uint4, 128, str(tile))
    assert (
        main.shared_bytes <= whole_gemm.resource_needs(large_product(capability), tile).shared_bytes
    )
    assert main.sass.count("DEPBAR.LE gsb0") <= main.sass.count("HGMMA") // 4


def test_a_dequantized_copy_feeds_the_fastest_dense_kernel(build):
    copy, main = binaries(build, 90, 4096, torch.float16, tg.int4, 128, "128x256x64 w8 via float")
    assert (copy.name, main.name) == ("dequantize_weights", "wgmma_gemm")
    assert "STG.E.128" in copy.sass
