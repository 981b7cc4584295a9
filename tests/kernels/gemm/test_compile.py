"""Kernels build for each GPU that they serve, fit it, and use the intended instruction.

The instruction is looked for in the SASS: ptxas silently emulates what a GPU lacks.
"""

import dataclasses
import re

import pytest
import torch

import tritongemm as tg
from tests.kernels import offline, scoreboard
from tests.support import run_python
from tritongemm import TileConfig as Tile
from tritongemm.bench.cases import TYPES, Case
from tritongemm.core.hardware import TRITON_RELEASE
from tritongemm.core.tile_config import parse_tile

pytestmark = pytest.mark.offline
ALL_TERMS = ("a_scale", "b_scale", "bias", "c")


def large(kind, layout="nt"):
    return Case(kind, 4096, 4096, 4096, layout)


@pytest.mark.parametrize(
    ("kind", "loop", "instruction"),
    [
        ("fp16", "pointer", "HGMMA"),
        ("fp16", "tma", "UTMALDG"),
        ("fp16", "wgmma", "HGMMA"),
        ("int8", "wgmma", "IGMMA"),
        ("fp64", "mma_sync", "DMMA.16x8"),
        ("fp32", "mma_sync", "FFMA"),
    ],
)
@pytest.mark.parametrize("split_k", [1, pytest.param(3, marks=pytest.mark.sweep)])
@pytest.mark.each_triton
def test_each_kernel_compiles(build, kind, loop, instruction, split_k):
    tile = Tile(64, 64, 32, loop=loop, split_k=split_k)
    found = build(90, Case(kind, 1001, 1000, 1001), tile, ALL_TERMS, alpha=0.5, activation="gelu")
    (main,) = [binary for binary in found if binary.name == f"{loop}_gemm"]
    assert instruction in main.sass
    assert (found[-1].name == "split_k_reduce") == (split_k > 1)


@pytest.mark.parametrize(("k", "load"), [(78, "LDGSTS.E "), (76, "LDGSTS.E.64")])
@pytest.mark.each_triton
def test_unaligned_rows_load_as_widely_as_they_allow(build, k, load):
    (main,) = build(90, Case("bf16", 300, 556, k, "nt", 3), Tile(64, 64, 32, loop="pointer"))
    assert load in main.sass
    assert "STG.E.64" in main.sass


@pytest.mark.parametrize(("n", "extra_m"), [(4096, 64), (4097, 0)], ids=["stored", "drained"])
@pytest.mark.each_triton
def test_each_set_of_warp_roles_compiles(build, n, extra_m):
    tile = Tile(128, 128, 64, num_warps=8, num_stages=4, extra_m=extra_m, extra_n=64)
    (main,) = build(90, Case("fp16", 4096, n, 4096, "nt"), tile)
    assert f"HGMMA.64x{192 if extra_m else 128}x16" in main.sass
    assert ("UTMASTG" in main.sass) == (n == 4096)
    assert main.stack_bytes == 0


@pytest.mark.parametrize(
    ("n", "fields", "message"),
    [
        (4096, {"extra_m": 32}, "block_m is 160 and must be a multiple of 64"),
        (
            4097,
            {"extra_m": 64},
            "alignment: a third consumer needs the result's rows contiguous and aligned",
        ),
        (4096, {"extra_n": 4}, "block_n is 132 and must be a multiple of 8"),
        (4096, {"extra_n": 8, "swap": True}, "block_n is 136 and must be a multiple of 64"),
        (4096, {"loop": "tma", "swap": True}, "swap needs the wgmma kernel"),
        (4096, {"cluster": 3}, "cluster is 3 and must be a power of two"),
        (4096, {"extra_n": 64, "loop": "tma"}, "block_n is 192 and must be a power of two"),
    ],
)
def test_bad_extras(build, n, fields, message):
    tile = Tile(128, 128, 64, num_warps=8, **fields)
    with pytest.raises(ValueError, match=message):
        build(90, Case("fp16", 4096, n, 4096, "nt"), tile)


# The loop and the instruction of a large product, on sm_80, 89, 90 and 120.
EXPECTED = {
    "fp16": ["pointer HMMA.16816", "pointer HMMA.16816", "wgmma HGMMA.64x", "tma HMMA.16816"],
    "bf16": ["pointer F32.BF16", "pointer F32.BF16", "wgmma F32.BF16", "tma F32.BF16"],
    "fp32": ["mma_sync FFMA"] * 4,
    "tf32": ["pointer F32.TF32", "pointer F32.TF32", "wgmma F32.TF32", "tma F32.TF32"],
    "tf32x3": ["pointer F32.TF32", "pointer F32.TF32", "tma F32.TF32", "tma F32.TF32"],
    "fp64": ["pointer DMMA", "pointer DFMA", "mma_sync DMMA.16x8", "pointer DFMA"],
    "int8": ["pointer IMMA.16832", "pointer IMMA.16832", "wgmma IGMMA", "pointer IMMA.16832"],
}


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize(("column", "capability"), list(enumerate([80, 89, 90, 120])))
@pytest.mark.sweep
def test_large_products_on_each_gpu(build, column, capability, kind):
    loop, instruction = EXPECTED[kind][column].split()
    main = build(capability, large(kind))[-1]
    assert main.name == f"{loop}_gemm"
    assert instruction in main.sass


@pytest.mark.parametrize("capability", [80, 89, 90, 120])
@pytest.mark.parametrize(
    "case",
    [Case("fp16", 1, 4096, 4096), Case("fp16", 64, 64, 65536), Case("int8", 1001, 1001, 1001)],
    ids=str,
)
@pytest.mark.sweep
def test_skinny_and_odd_products_on_each_gpu(build, capability, case):
    (main,) = [binary for binary in build(capability, case) if binary.name.endswith("_gemm")]
    assert "MMA" in main.sass


@pytest.mark.parametrize("capability", [100, 103, 110])
@pytest.mark.sweep
def test_int8_on_each_blackwell(build, capability):
    case = large("int8")
    plan = tg.explain(*case.operands("meta"), arch=f"sm_{capability}")
    assert capability == 100 or plan.instruction == "mma.sync.m16n8k32"
    if TRITON_RELEASE >= (3, 7):  # 3.6's tools do not know the later two
        assert re.search(
            IN_SASS[plan.instruction.partition(".")[0]], build(capability, case)[-1].sass
        )


# A product and its epilogue for each GPU. Between them they reach every loop's list of tiles.
SAMPLE = [
    (80, large("fp64"), ()),
    (86, Case("fp32", 40, 4096, 4096), ()),
    (89, Case("int8", 4096, 4097, 4096, "nt"), ("b_scale",)),
    (90, large("fp16", "nn"), ()),
    (90, Case("fp64", 4095, 4097, 4099), ()),
    (100, Case("bf16", 4096, 4096, 4096), ("c",)),
    (120, large("tf32x3"), ()),
]
IN_SASS = {"fma": r"[FD]FMA", "mma": r" [HID]MMA", "wgmma": r"[HI]GMMA", "tcgen05": r"UTC[HI]MMA"}


def space_of(capability, case, terms):
    c = torch.empty(case.m, case.n, device="meta") if "c" in terms else None
    options = {"arch": f"sm_{capability}", "precision": case.precision}
    tiles = tg.tile_configs(*case.operands("meta"), c, **options)
    return [pytest.param(capability, case, terms, t, id=f"{capability} {case} {t}") for t in tiles]


@pytest.mark.parametrize(
    ("capability", "case", "terms", "tile"), [row for each in SAMPLE for row in space_of(*each)]
)
@pytest.mark.sweep
def test_every_legal_tile_compiles_and_fits(build, capability, case, terms, tile):
    found = build(capability, case, tile, terms)
    (main,) = [binary for binary in found if binary.name == f"{tile.loop}_gemm"]
    plan = tg.explain(*case.operands("meta"), arch=f"sm_{capability}", config=tile, **case.options)
    assert re.search(IN_SASS[plan.instruction.partition(".")[0]], main.sass)
    assert len(plan.copies) == sum(binary.name == "repack" for binary in found)


@pytest.mark.parametrize(
    ("capability", "case", "tile"),
    [
        (90, Case("fp16", 4096, 1001, 1008, "nt"), "tma 128x256x128 w16 s2"),
        (120, Case("bf16", 1008, 4096, 40, "tt"), "tma 256x128x64 w8 s1 split 3"),
        (89, Case("int8", 1001, 4096, 4096, "tn"), "pointer 512x64x64 w16 s1 split 3"),
        (100, large("tf32x3"), "tma 128x256x32 w8 s2"),
    ],
    ids=str,
)
@pytest.mark.sweep
def test_tiles_whose_stages_fit_and_whose_scratch_does_not(build, capability, case, tile):
    with pytest.raises(ValueError, match=r"shared memory|registers") as refused:
        build(capability, case, parse_tile(tile))
    assert build(capability, case, eval(str(refused.value).splitlines()[-1].strip(), vars(tg)))


@pytest.mark.parametrize(
    ("capability", "case"),
    [
        (90, Case("int8", 1, 1024, 16384, "nt")),
        (90, Case("fp16", 1, 50257, 768)),
        (90, Case("fp64", 1, 1000, 1000)),
        (80, Case("fp16", 1, 5120, 13824, "nt")),
    ],
    ids=str,
)
def test_m_from_1_to_512_compiles_at_most_12_kernels(compiler, capability, case):
    assert 1 < compiler.submit(offline.kernels_for_rows, capability, case).result() <= 12


@pytest.mark.parametrize(
    ("n", "k", "layout"), [(4096, 4096, "nt"), (1280, 8192, "nt"), (27648, 5120, "nn")]
)
@pytest.mark.sweep
def test_m_from_1_to_8192_compiles_at_most_32_kernels(compiler, n, k, layout):
    case = Case("bf16", 1, n, k, layout)
    assert 1 < compiler.submit(offline.kernels_for_rows, 90, case, 8192).result() <= 32


def test_the_count_includes_kernels_that_were_compiled_before(compiler, build):
    case = Case("fp64", 1, 256, 256)
    before = compiler.submit(offline.kernels_for_rows, 80, case).result()
    build(80, case)
    assert compiler.submit(offline.kernels_for_rows, 80, case).result() == before > 0


@pytest.mark.parametrize("capability", [80, 89])
@pytest.mark.each_triton
def test_the_main_loop_keeps_int8_fragments_whole(build, capability):
    (main,) = build(capability, large("int8"), Tile(128, 128, 128, num_warps=8, loop="pointer"))
    assert "LDGSTS" in main.sass
    assert "PRMT" not in main.sass


@pytest.mark.parametrize("layout", ["nn", "tt"])
def test_multiples_of_8_load_whole_vectors(build, layout):
    (main,) = build(80, Case("fp16", 1000, 1000, 1000, layout), Tile(128, 128, 64))
    assert re.search(r"LDGSTS\S*\.128 ", main.sass)
    assert "LDG.E.U16" not in main.sass


@pytest.mark.parametrize(
    ("kind", "terms", "options"),
    [
        ("int8", (), {}),
        ("int8", ALL_TERMS[:3], {"out_dtype": torch.bfloat16}),
        ("fp16", ("bias",), {"activation": "gelu"}),
        ("fp16", ("c",), {"beta": 2}),
    ],
    ids=str,
)
@pytest.mark.sweep
def test_the_widest_wgmma_tile_does_not_spill(build, kind, terms, options):
    tile = Tile(128, 256, 128 if kind == "int8" else 64, num_warps=8, num_stages=4, loop="wgmma")
    (main,) = build(90, large(kind), tile, terms, **options)
    assert main.stack_bytes == 0


@pytest.mark.parametrize(
    ("block_m", "block_n", "warps"), [(16, 32, 2), (16, 64, 4), (32, 32, 4), (32, 64, 8)]
)
@pytest.mark.sweep
def test_the_smallest_fp64_tiles_await_their_accumulators(build, block_m, block_n, warps):
    tile = Tile(block_m, block_n, 32, num_warps=warps, num_stages=4, loop="mma_sync")
    (main,) = build(90, large("fp64"), tile)
    assert "DMMA" in main.sass
    assert not scoreboard.unawaited_mmas(main.sass)
    with pytest.raises(ValueError, match=f"num_warps is {2 * warps} and must be from 1 to {warps}"):
        build(90, large("fp64"), dataclasses.replace(tile, num_warps=2 * warps))


@pytest.mark.parametrize(("awaited", "faults"), [(0b100, 0), (0b010, 1)])
def test_a_missing_wait_across_a_back_edge_is_found(awaited, faults):
    signals_board_2 = 2 << 46
    sass = f"""
        /*0010*/ DMMA.16x8x8 R8, R16, R24, R8 ; /* 0x0 */ /* {signals_board_2:#x} */
        /*0020*/ @P0 BRA 0x10 ; /* 0x0 */ /* {awaited << 52:#x} */
    """
    assert len(scoreboard.unawaited_mmas(sass)) == faults


def test_sizes_past_int32_compile(build):
    main = build(90, Case("int8", 2**31 + 5, 1, 1), out_dtype=torch.int8)[-1]
    assert main.name == "pointer_gemm"


@pytest.mark.each_triton
def test_failed_compiles_are_tried_again(build):
    case, tile = Case("bf16", 16, 16, 256), Tile(16, 16, 32, split_k=2, loop="pointer")
    product, _sum = build(90, case, tile, using=offline.binaries_after_a_failure)
    assert "HMMA" in product.sass


def test_a_kernels_key_on_disk_does_not_depend_on_what_ran_before():
    program = """
import sys, triton
from tests.kernels import offline
from tritongemm import TileConfig
from tritongemm.bench.cases import Case
triton.knobs.compilation.listener = lambda src, **_: print(src.hash())
for loop in sys.argv[1:]:
    offline.binaries(90, Case("fp16", 64, 64, 64), TileConfig(64, 64, 32, loop=loop))
"""
    orders = [("pointer", "wgmma"), ("wgmma", "pointer")]
    first, second = (run_python("-c", program, *x, TRITON_INTERPRET=None).stdout for x in orders)
    assert len(first.split()) == 2
    assert first.split() == second.split()[::-1]
