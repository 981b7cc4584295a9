"""Symmetric products and threshold searches build on each GPU, with asynchronous MMAs."""

import pytest
import torch

import tritongemm as tg
from tests.kernels import offline
from tritongemm.core.tile_config import parse_tile

pytestmark = [pytest.mark.offline, pytest.mark.sweep, pytest.mark.each_triton]


@pytest.mark.parametrize("tile", ["wgmma 128x256x64 w8 s4", "wgmma 192x192x64 w8 s4"])
def test_hopper_mirrors_subtiles_on_their_way_to_tma(build, tile):
    (found,) = build(90, torch.bfloat16, 4096, parse_tile(tile), using=offline.syrk_binaries)
    assert "STSM.16.MT88" in found.sass
    assert "UTMASTG" in found.sass
    assert not found.stack_bytes


@pytest.mark.parametrize(
    ("capability", "dtype", "instruction"),
    [
        (100, torch.bfloat16, "UTCHMMA"),
        (90, torch.float64, "DMMA"),
        (80, torch.float16, "HMMA"),
        (80, tg.int4, "IMMA"),
        (120, torch.int8, "IMMA"),
    ],
)
def test_the_other_kernels(build, capability, dtype, instruction):
    found = build(capability, dtype, 4096, using=offline.syrk_binaries)
    assert any(instruction in binary.sass for binary in found)


@pytest.mark.parametrize(("capability", "metric"), [(90, "tanimoto"), (80, "hamming")])
def test_a_threshold_search_divides_only_for_its_hits(build, capability, metric):
    scan, _, listing = build(capability, metric, using=offline.range_binaries)
    assert ("FCHK" in scan.sass, "FCHK" in listing.sass) == (False, metric == "tanimoto")
