"""A layer of experts builds for each GPU."""

import pytest
import torch

from tests.kernels import offline

pytestmark = [pytest.mark.offline, pytest.mark.sweep]


@pytest.mark.parametrize("gated", ["halves", "interleaved"])
def test_a_wide_layer_on_hopper_spills_nothing(build, gated):
    found = build(90, torch.bfloat16, 8192, 8, 3072, gated, using=offline.moe_binaries)
    gemms = [binary for binary in found if binary.name.endswith("_gemm")]
    assert len(gemms) >= 5
    assert all("HGMMA" in binary.sass and binary.stack_bytes == 0 for binary in gemms)


@pytest.mark.parametrize(
    ("capability", "dtype", "tokens"),
    [
        (80, torch.bfloat16, 4),
        (86, torch.float32, 4096),
        (89, torch.float16, 4096),
        (90, torch.float64, 4096),
        (100, torch.bfloat16, 4096),
        (120, torch.bfloat16, 4096),
    ],
)
def test_other_gpus_and_types(build, capability, dtype, tokens):
    found = build(capability, dtype, tokens, 8, 256, "halves", using=offline.moe_binaries)
    assert {"place_slots", "combine"} < {binary.name for binary in found}
