"""An MN-major TF32 operand, which the Hopper kernel reads in place as the MMA's A."""

import pytest
import torch

import tritongemm as tg
from tests.support import DEVICE, GPU, check_gemm, poisoned
from tritongemm.bench.cases import Case
from tritongemm.core.tile_config import parse_tile

on_hopper = [pytest.mark.gpu, pytest.mark.skipif(not GPU.wgmma, reason="needs sm_90")]
TILES = [
    ("nn", "wgmma 256x128x32 w8 s4 cluster 2 swap"),
    ("nn", "wgmma 24x64x64 s4 split 2 swap"),
    ("nn", "wgmma 104x256x16 w8 s4 cluster 1x2 swap"),
    ("tn", "wgmma 72x192x8 w8 s5 swap"),
    ("tt", "wgmma 128x200x32 w8 s3 cluster 2x2"),
]


def copied(layout, m=4096, config=None):
    case = Case("tf32", m, 4096, 4096, layout)
    plan = tg.explain(*case.operands("meta"), arch="sm_90", config=config, **case.options)
    return [copy[0] for copy in plan.copies], plan.config.loop


@pytest.mark.parametrize("m", [4, 64, 5000])
@pytest.mark.parametrize("layout", ["nn", "nt"])
def test_weights_are_read_where_they_lie(layout, m):
    assert copied(layout, m) == ([], "wgmma")


@pytest.mark.parametrize(
    ("layout", "tile", "expected"),
    [
        ("nn", "wgmma 128x256x32 w8 s4", ["b"]),
        ("tt", "wgmma 128x256x32 w8 s4", []),
        ("tn", "wgmma 128x256x32 w8 s4", ["b"]),
        ("tn", "wgmma 256x128x32 w8 s4 swap", ["a"]),
        ("tt", "wgmma 192x256x32 w8 s3", ["a"]),  # no registers are spare
        ("tt", "wgmma 128x128x32 s4 teams 2", ["a"]),
    ],
)
def test_any_other_is_copied(layout, tile, expected):
    assert copied(layout, config=parse_tile(tile)) == (expected, "wgmma")


class TestOnHopper:
    pytestmark = on_hopper

    @pytest.mark.parametrize(("layout", "tile"), TILES)
    def test_ragged_edges(self, layout, tile):
        a, b = Case("tf32", 2404, 1396, 204, layout, batch=2).operands(DEVICE)
        check_gemm(a, b, precision="tf32", config=parse_tile(tile))

    def test_an_unaligned_result(self):
        a, b = Case("tf32", 300, 332, 100).operands(DEVICE)
        out = poisoned((300, 332), torch.float32, offset=1)
        check_gemm(a, b, out=out, precision="tf32", config=parse_tile(TILES[0][1]))

    def test_the_bits_are_those_of_a_copy(self):
        a, b = Case("tf32", 500, 520, 1000).operands(DEVICE)
        tiles = map(parse_tile, (TILES[0][1], "wgmma 128x256x32 w8 s4"))
        assert torch.equal(*(tg.matmul(a, b, precision="tf32", config=tile) for tile in tiles))
