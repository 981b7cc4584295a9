import dataclasses
import random

import pytest
import torch

import tritongemm as tg
from tests.support import check_gemm, problem_on
from tests.support import random as random_tensor
from tritongemm.bench.cases import INTEGER_PAIRS, LAYOUTS, TYPES, Case
from tritongemm.core.hardware import GPUS
from tritongemm.core.tile_config import KERNEL_NAMES, PATH_NAMES, Route, parse_tile
from tritongemm.kernels.dispatch import candidates
from tritongemm.kernels.gemm.sm90_wgmma import configs as wgmma_configs

ARCHS = [gpu.name for gpu in GPUS.values()]


# The GPU, the type and N of a large product, a tile, its fault, and the nearest legal tile.
ILLEGAL = [
    ("sm_80", "fp16", 4096, "100x64x32", "powers of two: block_m is 100",
     "pointer 128x64x32 w4 s3"),
    ("sm_90", "fp64", 4096, "128x128x8 w8", "instruction shape: block_k is 8 .* 16 to 64 .*m16n8k8",
     "mma_sync 128x128x16 w8 s3"),
    ("sm_90", "int8", 4096, "wgmma 32x64x64", "instruction shape: block_m is 32 .* wgmma.m64n64k32",
     "wgmma 64x64x64 w4 s3"),
    ("sm_90", "fp32", 4096, "32x256x128 w2 s2", "instruction shape: block_k is 128 .* 64 for fma",
     "pointer 32x256x64 w2 s2"),
    ("sm_80", "fp64", 4096, "128x128x16", "registers: with 4 warps .* needs 256 .* may have 128",
     "pointer 128x128x16 w8 s3"),
    ("sm_90", "fp16", 4096, "pointer 256x256x32 w16", "registers: .* needs 128 .* may have 64",
     "pointer 128x256x32 w16 s3"),
    ("sm_89", "fp16", 4096, "128x256x64 w8 s4", "shared memory: .* 196,608 .* sm_89 has 101,376",
     "pointer 128x256x64 w8 s2"),
    ("sm_90", "fp16", 4097, "192x128x64 w8", "alignment: .* 16 bytes .* 8,194 bytes long",
     "wgmma 256x128x64 w8 s3"),
    ("sm_80", "fp16", 4096, "wgmma 64x64x64", "loop: wgmma needs .* sm_90",
     "pointer 64x64x64 w4 s3"),
    ("sm_80", "fp16", 2048, "64x64x64 split 3", "split-K: the partial sums need 100,663,296 bytes",
     "pointer 64x64x64 w4 s3 split 2"),
    ("sm_80", "fp16", 4096, "64x64x64 cluster 2", "sharing: cluster is 2 and must be from 1 to 1",
     "pointer 64x64x64 w4 s3"),
    ("sm_90", "fp16", 4096, "128x128x64 w8 teams 2 cluster 2", "sharing: teams is 2",
     "wgmma 128x128x64 w8 s3 cluster 2"),
    ("sm_90", "fp16", 4096, "128x128x64 w8 cluster 4x4", "sharing: cluster is 16",
     "wgmma 128x128x64 w8 s3 cluster 4"),
    ("sm_90", "fp16", 4097, "128x320x32 w8", "registers: .* needs 160 .* may have 128",
     "wgmma 128x256x32 w8 s3"),
]  # fmt: skip


@pytest.mark.parametrize(("arch", "kind", "n", "tile", "fault", "nearest"), ILLEGAL)
def test_an_illegal_tile_gets_its_rule_and_the_nearest_legal_one(
    arch, kind, n, tile, fault, nearest
):
    a, b = Case(kind, 4096, n, 4096, "nt").operands("meta")
    with pytest.raises(
        ValueError, match=f"(?s)\n  {fault}.*\nThe nearest legal tile is {nearest}:"
    ):
        tg.explain(a, b, arch=arch, config=parse_tile(tile))


@pytest.mark.parametrize("seed", range(55))
def test_any_tile_has_a_legal_neighbour_and_a_legal_one_is_its_own(seed):
    rng = random.Random(seed)
    sizes = [1, 8, 16, 32, 64, 100, 128, 256, 4096]
    case = Case(rng.choice(list(TYPES)), *rng.choices(sizes, k=3), rng.choice(LAYOUTS))
    if seed >= 40:
        kinds = {"type": rng.choice(list(INTEGER_PAIRS)), "out_type": rng.choice([None, "int3"])}
        case = case._replace(layout="nt", **kinds)
    problem = problem_on(rng.choice(ARCHS), case)
    tile = tg.TileConfig(
        *rng.choices(sizes, k=3),
        num_warps=rng.choice([1, 3, 4, 8, 4096]),
        num_stages=rng.choice([1, 3, 10**9]),
        split_k=rng.choice([1, 1, 5, 10**9]),
        loop=rng.choice([None, *KERNEL_NAMES]),
        extra_m=rng.choice([0, 0, 64, 7]),
        extra_n=rng.choice([0, 0, 32, 7]),
        path=rng.choice([None, *PATH_NAMES]),
        teams=rng.choice([1, 2, 5]),
        cluster=rng.choice([1, 2, 5]),
        cluster_n=rng.choice([1, 1, 4, 7]),
        swap=rng.random() < 0.3,
    )
    nearest = candidates.nearest_legal(problem, tile)
    assert candidates.with_route(problem, nearest) == nearest
    assert candidates.nearest_legal(problem, nearest) == nearest


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("kind", [*TYPES, "w1a4"])
@pytest.mark.sweep
def test_config_takes_every_tile_of_the_space(arch, kind):
    case = Case(kind, 200, 264, 4096, "nn" if kind in TYPES else "nt")
    operands, options = case.operands("meta"), {"arch": arch, **case.options}
    tiles = tg.tile_configs(*operands, **options)
    assert len(set(tiles)) == len(tiles) > 4
    assert tg.explain(*operands, **options).config in tiles
    for tile in tiles:
        assert parse_tile(str(tile)) == tile == tg.explain(*operands, config=tile, **options).config


@pytest.mark.parametrize("seed", range(3))
def test_the_hopper_kernels_ranked_tiles_are_legal(seed):
    """They are built to be, and are not checked when they are chosen."""
    rng = random.Random(seed)
    for _ in range(12):
        sizes = [rng.choice([1, 8, 64]) * int(2 ** rng.uniform(0, 9)) for _ in range(3)]
        kind = rng.choice(["bf16", "tf32", "int8"])
        out = rng.choice([None, "fp64", "int8" if kind == "int8" else "fp32"])
        case = Case(kind, *sizes, rng.choice(LAYOUTS), rng.choice([1, 1, 3]), out_type=out)
        problem = problem_on("sm_90", case)
        configs = [*wgmma_configs.DENSE, *wgmma_configs.DENSE_WITHOUT_C]
        for tile in candidates.estimate(problem, Route("wgmma"), configs):
            assert candidates.is_legal(problem, tile), (case, tile)


@pytest.mark.parametrize("has_c", [False, True])
def test_the_widest_tile_of_three_consumers_is_offered_only_without_c(has_c):
    a, b = Case("bf16", 5504, 1088, 1024, "nt").operands("meta")
    c = a.new_empty(5504, 1088) if has_c else None
    tiles = tg.tile_configs(a, b, c, arch="sm_90")
    assert any(tile.mma_m == 192 < tile.mma_n for tile in tiles) != has_c


@pytest.mark.parametrize(
    ("layout", "text"),
    [
        ("nn", "wgmma 128x320x32 w8 s7 cluster 2"),
        ("tn", "wgmma 192x96x64 w8 s5"),
        ("nt", "wgmma 256x80x16 w4 s16"),
        ("tt", "wgmma 64x16x256 w4 s5 teams 2"),
    ],
)
def test_tiles_of_blocks_and_extras_keep_their_meaning(layout, text):
    a, b = Case("fp16", 4096, 4096, 4096, layout).operands("meta")
    assert str(tg.explain(a, b, arch="sm_90", config=parse_tile(text)).config) == text


def test_a_tile_with_no_kernel_finds_one_that_tuning_would_not_try():
    a, b = Case("fp16", 24, 24, 33).operands("meta")
    tile = tg.TileConfig(64, 64, 32, extra_n=32)
    assert tg.explain(a, b, arch="sm_90").kernel == "pointer"
    assert tg.explain(a, b, arch="sm_90", config=tile).kernel == "wgmma"


@pytest.mark.parametrize("block_k", [8, 16])
def test_the_tile_that_an_error_offers_runs(block_k):
    a, b = (random_tensor(4, 4, dtype=torch.float64) for _ in range(2))
    with pytest.raises(ValueError, match="registers") as refused:
        tg.matmul(a, b, config=tg.TileConfig(128, 128, block_k))
    offered = eval(str(refused.value).splitlines()[-1].strip(), vars(tg))
    assert dataclasses.replace(offered, loop=None) == tg.TileConfig(128, 128, 16, num_warps=8)
    check_gemm(a, b, config=offered)


def test_unaligned_few_rows_split_until_several_programs_share_an_sm():
    def most_programs(n):
        tiles = tg.tile_configs(*Case("fp16", 64, n, 4096).operands("meta"), arch="sm_90")
        return max(t.split_k * -(-n // t.width) for t in tiles if t.split_k > 1)

    assert most_programs(4096) <= 132 < 3 * 132 < most_programs(4097)
