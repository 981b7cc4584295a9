"""The kernels for packed types build, and their SASS holds the real instruction."""

import pytest

import tritongemm as tg
from tests.kernels import offline
from tritongemm.bench.cases import Case
from tritongemm.core.tile_config import parse_tile

pytestmark = [pytest.mark.offline, pytest.mark.sweep]


def large(kind, m=4096, n=4096, out=None):
    return Case(kind, m, n, 8192, "nt", out_type=out)


def main_loop(binaries):
    (main,) = [binary for binary in binaries if binary.name.endswith("_gemm")]
    return main


@pytest.mark.parametrize(
    ("capability", "case", "instruction"),
    [
        (80, large("int1"), "BMMA.168256.AND.POPC"),
        (86, large("w1a2", m=16), "BMMA.168256.AND.POPC"),
        (89, large("uint1", m=64), "BMMA.168256.AND.POPC"),
        (90, large("w1a2"), "BGMMA.64x256x256.AND.POPC"),
        (90, large("w1a2", m=16), "AND.POPC"),
        (80, large("int4"), "IMMA.16864.S4.S4"),
        (86, large("uint4", m=64), "IMMA.16864.U4.U4"),
        (89, large("w4a4", m=64), "IMMA.16864.U4.S4"),
        (90, large("int4"), "IGMMA.64x128x32.S8.S8"),
        (90, large("int4", m=16), "IMMA.16832.S8.S8"),
        (90, large("uint8"), "IGMMA.64x256x32.U8.U8"),
        (120, large("int1"), "IMMA.16832.S8.S8"),
        (120, large("w4a8", m=16), "IMMA.16832.S8.S8"),
    ],
    ids=str,
)
def test_the_instruction_on_each_gpu(build, capability, case, instruction):
    main = main_loop(build(capability, case))
    assert instruction in main.sass
    assert "CALL" not in main.sass  # how ptxas emulates one
    assert main.stack_bytes == 0 or capability != 90


def test_hopper_also_has_the_1_bit_mma_of_a_warp(build):
    tile = parse_tile("mma_sync 16x32x2048 w2 s4 via planes")
    main = main_loop(build(90, large("w1a2", m=16), tile))
    assert "BMMA.168256.AND.POPC" in main.sass
    assert "CALL" not in main.sass


def test_hopper_emulates_int4(build):
    main = main_loop(build(90, large("int4"), parse_tile("mma_sync 16x32x128 w2 s2 via int4")))
    assert "IMMA.16864" not in main.sass
    assert "CALL" in main.sass


@pytest.mark.parametrize(
    ("tile", "out"),
    [
        ("wgmma 64x32x256 s2 via planes", "int3"),
        ("mma_sync 32x32x128 s2 via widen", "int4"),
        ("pointer 32x32x128 split 2 via planes", "int1"),
        ("pointer 32x32x128 via widen", "int16"),
    ],
)
@pytest.mark.each_triton
def test_each_kernel_compiles_with_a_narrow_result(build, tile, out):
    case = Case("w2a4", 100, 100, 1000, "nt", out_type=out)
    found = build(90, case, parse_tile(tile), ("bias",))
    assert "MMA" in main_loop(found).sass
    assert (found[-1].name == "row_sums") == (out != "int16")


@pytest.mark.parametrize("capability", [80, 90])
def test_the_first_choice_for_a_packed_result_keeps_its_sums_in_registers(build, capability):
    found = build(capability, large("w1a2", out="uint2"), None, ("b_scale", "bias"))
    assert main_loop(found).stack_bytes <= 128


@pytest.mark.parametrize("dtype", [tg.int3, tg.uint4], ids=str)
def test_packing_compiles(build, dtype):
    found = build(90, dtype, using=offline.packing_binaries)
    assert [binary.name for binary in found].count("recode") == 4
