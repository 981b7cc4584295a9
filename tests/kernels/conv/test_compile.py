"""Convolutions and searches build, and their SASS holds the real instruction."""

import pytest
import torch

import tritongemm as tg
from tests.kernels import offline
from tritongemm.core.tile_config import parse_tile

pytestmark = [pytest.mark.offline, pytest.mark.sweep]

LAYER = (tg.conv2d, (tg.uint2, 32, 28, 28, 256), (tg.int1, 256, 3, 3, 256))
SIGNED_LAYER = (tg.conv2d, (tg.int2, 2, 9, 9, 96), (tg.int1, 96, 3, 3, 96))
FIRST_LAYER = (tg.conv2d, (torch.uint8, 8, 64, 64, 3), (torch.int8, 64, 7, 7, 3))
SEARCH = (tg.binary_topk, (tg.uint1, 300, 1024), (tg.uint1, 10**6, 1024))


def by_name(binaries):
    return {"loop" if each.name.endswith("_gemm") else each.name: each for each in binaries}


@pytest.mark.parametrize(
    ("capability", "call", "options", "instruction"),
    [
        (90, LAYER, {"padding": 1, "out_dtype": tg.uint2}, "BGMMA"),
        (80, LAYER, {"padding": 1}, "BMMA.168256.AND.POPC"),
        (120, LAYER, {"padding": 1}, "IMMA.16832"),
        (90, SEARCH, {"k": 10}, "BGMMA"),
        (80, SEARCH, {"k": 10}, "BMMA.168256.AND.POPC"),
    ],
)
def test_the_instruction_on_each_gpu(build, capability, call, options, instruction):
    loop = by_name(build(capability, *call, using=offline.call_binaries, **options))["loop"]
    assert instruction in loop.sass
    assert loop.stack_bytes <= (0 if capability == 90 else 128)


@pytest.mark.parametrize(
    ("call", "residual", "tile", "copy"),
    [
        (
            SIGNED_LAYER,
            (tg.uint2, 2, 9, 9, 96),
            "wgmma 64x32x256 s2 via planes",
            "LDGSTS.E.128",
        ),
        (FIRST_LAYER, (tg.int4, 8, 60, 60, 64), "mma_sync 64x32x64 s2", "LDGSTS.E"),
    ],
    ids=["planes", "few channels"],
)
@pytest.mark.each_triton
def test_each_kernel_convolves_and_pools(build, call, residual, tile, copy):
    options = {"padding": 1, "pool": "max", "out_dtype": tg.uint2, "config": parse_tile(tile)}
    found = by_name(build(90, *call, using=offline.call_binaries, residual=residual, **options))
    assert "pool" not in found
    assert copy in found["loop"].sass
    assert "MEMBAR" not in found["loop"].sass  # Triton's fence between copies and TMA


@pytest.mark.parametrize("dtype", [tg.int1, torch.int8], ids=str)
def test_a_convolution_of_no_channels_builds(build, dtype):
    call = tg.conv2d, (dtype, 2, 4, 4, 0), (dtype, 3, 1, 3, 0)
    assert "loop" in by_name(build(90, *call, using=offline.call_binaries))


def test_a_search_stores_each_blocks_best_once(build):
    """A thread has two rows of the tile, which is one block wide."""
    options = {"k": 10, "metric": "tanimoto", "config": parse_tile("wgmma 64x128x1024 via planes")}
    found = by_name(build(90, *SEARCH, using=offline.call_binaries, **options))
    assert list(found) == ["loop", "choose_blocks", "rescore", "rank_rows"]
    assert found["loop"].sass.count(" STG.") == 2
