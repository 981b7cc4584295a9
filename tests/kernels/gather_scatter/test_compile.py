"""Indexed products build for each GPU, and move whole vectors."""

import re
from random import Random

import pytest
import torch

import tritongemm as tg
from tests.kernels import offline
from tests.ops.gather_scatter.large_calls import KINDS, adding, along_k, gathering

pytestmark = [pytest.mark.offline, pytest.mark.sweep]


def binaries_of(build, capability, kind, dtype, config=None, **options):
    operation, call = kind(dtype, Random(0))
    call = {name: x.cpu() if torch.is_tensor(x) else x for name, x in call.items()}
    call["config"] = config
    return build(capability, operation, call, using=offline.gather_scatter_binaries, **options)


def loop_of(*arguments):
    (main,) = [binary for binary in binaries_of(*arguments) if binary.name.endswith("_gemm")]
    return main


@pytest.mark.parametrize("reason", ["holds", "in_order"])
@pytest.mark.each_triton
def test_each_kernel_compiles_with_a_materialized_product(build, reason):
    loop, *sort, last = binaries_of(build, 90, adding, torch.float16, **{reason: True})
    assert "REDG" not in loop.sass
    assert len(sort) == 2 * (reason == "holds")
    assert "LDG.E.128" in last.sass


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.each_triton
def test_each_kernel_compiles_with_indices_on_hopper(build, kind):
    tile = tg.TileConfig(128, 128, 64, num_warps=8, num_stages=4, loop="wgmma")
    main = loop_of(build, 90, kind, torch.bfloat16, tile)
    assert "HGMMA" in main.sass
    assert re.search(r"RED\S*F32x4" if kind is adding else r"LDGSTS\S*\.128 ", main.sass)
    assert main.stack_bytes == 0


@pytest.mark.parametrize("kind", [gathering, along_k])
@pytest.mark.each_triton
def test_each_kernel_compiles_with_indices_in_float64(build, kind):
    tile = tg.TileConfig(64, 64, 16, loop="mma_sync")
    assert "DMMA.16x8" in loop_of(build, 90, kind, torch.float64, tile).sass


@pytest.mark.parametrize(
    ("capability", "kind"), list(zip([80, 86, 89, 100, 120], KINDS, strict=True))
)
def test_other_gpus(build, capability, kind):
    main = loop_of(build, capability, kind, torch.float16)
    assert re.search(r"HMMA", main.sass)
    assert re.search(r"LDGSTS\S*\.128 ", main.sass)
