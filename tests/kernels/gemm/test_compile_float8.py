"""float8 and float4 build for each GPU, with the instructions that it has."""

import re

import pytest
import torch

from tests.kernels import offline
from tritongemm.bench.cases import Case
from tritongemm.core.tile_config import parse_tile

pytestmark = [pytest.mark.offline, pytest.mark.sweep]


def main_kernel(build, capability, kind, tile=None, m=4096):
    case, config = Case(kind, m, 4096, 4096, "nt"), tile and parse_tile(tile)
    found = build(capability, case, config, using=offline.scaled_binaries)
    return next(binary for binary in found if binary.name.endswith("_gemm"))


@pytest.mark.each_triton
@pytest.mark.parametrize("kind", ["fp8-blocks", "fp8-rows", "fp8-fast"])
def test_hopper_keeps_its_mmas_asynchronous(build, kind):
    binary = main_kernel(build, 90, kind, "wgmma 128x256x128 w8 s4 cluster 2")
    assert re.search(r"QGMMA.64x\d+x32.F32.E4M3.E4M3", binary.sass)
    assert not binary.serialises_mmas
    assert not binary.stack_bytes
    assert ("BAR.ARV" in binary.sass) == (kind != "fp8-fast")


@pytest.mark.parametrize("kind", ["fp8-blocks", "fp8-rows"])
@pytest.mark.parametrize(
    ("capability", "instruction"),
    [(80, "HMMA.16816.F32"), (86, "HMMA.16816.F32"), (89, "QMMA"), (100, "UTCQMMA"), (120, "QMMA")],
)
def test_other_gpus_multiply_natively_or_decode(build, capability, instruction, kind):
    binary = main_kernel(build, capability, kind)
    assert instruction in binary.sass
    assert binary.shared_bytes <= offline.GPUS[capability].shared_bytes


@pytest.mark.parametrize("capability", [80, 89, 90, 120])
@pytest.mark.parametrize("kind", ["mxfp4-bf16", "nvfp4-fp16", "e4m3-bf16"])
def test_float_weights_are_decoded_in_registers(build, kind, capability):
    binary = main_kernel(build, capability, kind, "weights 16x64x128", m=16)
    assert "HMMA" in binary.sass
    assert not binary.stack_bytes


@pytest.mark.each_triton
@pytest.mark.parametrize("tokens", [1, 4096])
@pytest.mark.parametrize("capability", [90, 80])
@pytest.mark.parametrize("is_float8", [False, True])
def test_layers_of_experts(build, is_float8, capability, tokens):
    found = build(capability, is_float8, tokens, using=offline.experts_binaries)
    gemms = [binary for binary in found if binary.name.endswith("_gemm")]
    assert len(gemms) == 2
    assert all(is_float8 or each.name.startswith("weights") for each in gemms)
    assert not any(each.serialises_mmas for each in gemms)


@pytest.mark.parametrize(
    ("capability", "dtype", "size"),
    [
        (90, torch.float8_e4m3fn, 128),
        (90, torch.int8, None),
        (80, torch.float8_e4m3fn, None),
        (89, torch.float8_e5m2, 32),
    ],
)
def test_the_quantizer_moves_whole_vectors(build, capability, dtype, size):
    x = torch.bfloat16, 300, 4096
    (binary,) = build(capability, dtype, size, x, using=offline.quantizing_binaries)
    assert "LDG.E.128" in binary.sass
    assert re.search(r"STG.E.(64|128)", binary.sass)
    assert ("F2FP.SATFINITE" in binary.sass) == (dtype.is_floating_point and capability >= 89)
    assert not binary.stack_bytes
