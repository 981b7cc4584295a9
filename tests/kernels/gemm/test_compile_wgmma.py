"""What the Hopper kernel's inline asm relies on. Each of these would otherwise compile cleanly."""

import re

import pytest

from tests.support import problem_on
from tritongemm.bench.cases import Case
from tritongemm.core.hardware import GPUS
from tritongemm.core.tile_config import parse_tile
from tritongemm.kernels.dispatch import whole_gemm
from tritongemm.kernels.dispatch.candidates import kernel_tiles
from tritongemm.kernels.gemm.sm90_wgmma import resources

pytestmark = pytest.mark.offline

LARGE = Case("fp16", 4096, 4096, 4096, "nt")


@pytest.mark.parametrize(
    ("case", "tile"),
    [
        (LARGE._replace(m=64, n=512), parse_tile("wgmma 64x64x128 s4 split 3 swap")),
        (LARGE._replace(type="w1a2"), parse_tile("wgmma 128x256x1024 w8 s4 via planes")),
        (LARGE._replace(type="w1a2"), parse_tile("wgmma 128x128x1024 w8 s6 via planes")),
        (LARGE._replace(n=4097), parse_tile("wgmma 208x128x64 w8 s4 swap")),
        (LARGE._replace(type="int8"), parse_tile("wgmma 192x192x128 w8 s4")),
        (LARGE._replace(type="tf32"), parse_tile("wgmma 128x192x32 w8 s5 swap")),
        (LARGE._replace(type="tf32", layout="nn"), parse_tile("wgmma 256x128x32 w8 s4 swap")),
        (LARGE._replace(type="tf32", layout="tt"), parse_tile("wgmma 192x192x32 w8 s4")),
        *((LARGE, tile) for tile in kernel_tiles(problem_on("sm_90", LARGE), "wgmma")),
    ],
    ids=str,
)
@pytest.mark.each_triton
@pytest.mark.sweep
def test_mmas_stay_asynchronous_and_the_stages_fit(build, case, tile):
    (main,) = [binary for binary in build(90, case, tile) if binary.name == "wgmma_gemm"]
    assert "GMMA" in main.sass
    assert not main.serialises_mmas
    stages = resources.pipeline_bytes(whole_gemm.as_read(problem_on("sm_90", case), tile), tile)
    assert resources.launch_bytes(stages, 0, main.shared_bytes) <= GPUS[90].shared_bytes


@pytest.mark.each_triton
def test_the_asm_finds_its_descriptors_and_a_warp_loads_only_its_role(build):
    (main,) = build(90, LARGE, parse_tile("wgmma 40x64x128 s4 cluster 2x2 swap"))
    assert main.descriptors == [f"wgmma_gemm_param_{7 * i}" for i in range(6)]
    assert "UTMALDG.3D.MULTICAST" in main.sass
    assert re.findall(r"\bLDS\S*", main.sass) == ["LDS.U8"]
