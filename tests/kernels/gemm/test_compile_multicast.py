"""A cluster's inline asm is told addresses that Triton chooses. A wrong one compiles cleanly."""

import re

import pytest

from tests.kernels import offline
from tests.support import problem_on
from tritongemm.bench.cases import Case
from tritongemm.core.tile_config import parse_tile
from tritongemm.kernels.dispatch import whole_gemm
from tritongemm.kernels.dispatch.candidates import kernel_tiles
from tritongemm.kernels.gemm.sm90_wgmma import multicast_boxes

pytestmark = [pytest.mark.offline, pytest.mark.sweep]

LARGE = Case("fp16", 4096, 4096, 4096, "nt")
SMALLEST = parse_tile("wgmma 64x192x32 s2 teams 2 cluster 2")


def taken(case, tile):
    return whole_gemm.as_read(problem_on("sm_90", case), tile)


@pytest.mark.parametrize(
    ("case", "tile", "terms"),
    [
        *(
            (LARGE, t, ())
            for t in kernel_tiles(problem_on("sm_90", LARGE), "wgmma")
            if t.cluster > 1
        ),
        # Stages that are smaller than the outboxes, and than anything that an epilogue may need.
        (LARGE._replace(layout="tn"), SMALLEST, ("c",)),
        (LARGE._replace(n=4097, out_type="fp64"), SMALLEST, ("a_scale", "bias", "c")),
        *(
            (Case("int8", 512, 512, 512, "nt", out_type=out), tile, ("b_scale", "c"))
            for out in ("int3", "int4")
            for tile in [parse_tile("wgmma 128x192x64 w8 s2 cluster 2")]
        ),
    ],
    ids=str,
)
@pytest.mark.each_triton
def test_a_cluster_finds_its_stages(compiler, case, tile, terms):
    expected = multicast_boxes.stage_offsets(taken(case, tile), tile)
    found = compiler.submit(offline.shared_memory_offsets, 90, case, tile, terms).result()
    assert found[: len(expected)] == expected


@pytest.mark.parametrize("layout", ["nt", "tn"])
@pytest.mark.each_triton
def test_a_cluster_finds_its_descriptors(build, layout):
    case, tile = LARGE._replace(layout=layout), parse_tile("wgmma 128x192x128 w8 s2 cluster 2")
    (main,) = build(90, case, tile)
    loads = multicast_boxes.loads(taken(case, tile), tile)
    a, b, extra, _out = main.box_bytes
    assert [{box.descriptor for box in side} for side in (loads.a, loads.b)] == [{a}, {b, extra}]
    assert sum(main.box_bytes[box.descriptor] for box in loads.a + loads.b) == loads.total_bytes
    assert main.sass.count("UTMALDG.3D.MULTICAST") == len(loads.b)


@pytest.mark.each_triton
def test_a_cluster_keeps_a_pipeline_that_only_asm_touches(build):
    tile = parse_tile("wgmma 128x256x1024 w8 s4 cluster 2 via planes")
    (main,) = build(90, LARGE._replace(type="uint1"), tile)
    assert main.shared_bytes > 4 * (128 + 256) * 128
    # With the 1 KiB that CUDA reserves. Any other size would misalign the stages.
    assert re.search(r"SHARED:2048\b", main.sass)


@pytest.mark.each_triton
def test_a_cluster_hands_a_warp_nothing_but_its_role(build):
    (main,) = build(90, LARGE, parse_tile("wgmma 128x256x64 w8 s4 cluster 2"))
    assert re.findall(r"\bLDS\S*", main.sass) == ["LDS.U8"]
