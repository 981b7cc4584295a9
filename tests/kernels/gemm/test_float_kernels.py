"""Each loop and tile, forced in turn, so that no good tile hides a bad one."""

import dataclasses
import math
import weakref

import pytest
import torch

import tritongemm as tg
from tests.support import (
    DEVICE,
    GPU,
    check_chain,
    check_gemm,
    ones,
    poisoned,
    problem_on,
    random,
    relaid,
    result_dtype,
)
from tritongemm.bench.cases import LAYOUTS, TYPES, Case
from tritongemm.kernels.dispatch.candidates import kernel_tiles
from tritongemm.kernels.dispatch.registry import SPECS
from tritongemm.kernels.gemm.tiling import launch_chunks
from tritongemm.ops.explain import lookup

Tile = tg.TileConfig


def problem_of(kind):
    return lookup.problem_of(*Case(kind, 16, 16, 4096).operands(DEVICE), precision=TYPES[kind][1])


SERVED = [
    (kind, name)
    for kind in TYPES
    for name, loop in SPECS.items()
    if loop.can_implement(problem_of(kind))
]
EVERY_TILE = [
    (kind, tile)
    for kind, name in SERVED
    for tile in kernel_tiles(problem_of(kind), name)
    if tile.split_k == 1 and kind not in ("bf16", "tf32x3")  # these share fp16's and tf32's tiles
]
if DEVICE == "cpu":  # where a tile's type changes nothing, and the smallest take long
    EVERY_TILE = [(k, t) for k, t in EVERY_TILE if k == "fp16" and t.block_m * t.block_n >= 4096]
needs_wgmma = pytest.mark.skipif(not GPU.wgmma, reason="needs sm_90")
every_loop = pytest.mark.parametrize(("kind", "loop"), SERVED)


def step_of(kind, loop):
    """A short step along K that the loop allows."""
    steps = {("int8", "mma_sync"): 64, ("e4m3", "wgmma"): 128, ("e5m2", "wgmma"): 128}
    return steps.get((kind, loop), 32)


@pytest.mark.parametrize(("kind", "tile"), EVERY_TILE, ids=str)
def test_every_tile(kind, tile):
    dtype, precision = TYPES[kind]
    n = (
        136 if tile.mma_m == 192 or tile.height * tile.width > 128 * 256 else 129
    )  # these need aligned rows
    a, b = ones(129, 65, dtype=dtype), ones(65, n, dtype=dtype)
    wider = {"out_dtype": torch.bfloat16} if kind in ("e4m3", "e5m2") else {}  # which holds 65
    assert (check_gemm(a, b, config=tile, precision=precision, **wider) == 65).all()


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "tile"), EVERY_TILE, ids=str)
def test_every_tile_over_several_waves(kind, tile):
    """Persistent programs take a second and a third tile, and every ring of stages wraps."""
    case = Case(kind, 19 * tile.height - 3, 15 * tile.width - 16, 11 * tile.block_k - 16, "nt")
    check_gemm(*case.operands(DEVICE), config=tile, precision=case.precision)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "tile"),
    [
        (kind, tile)
        for kind in TYPES
        for tile in tg.tile_configs(
            *Case(kind, 136, 144, 2000, "nt").operands(DEVICE), precision=TYPES[kind][1]
        )
        if DEVICE == "cuda" and (tile.split_k > 1 or kind in ("bf16", "tf32x3"))
    ],
    ids=str,
)
def test_the_rest_of_the_tuning_space(kind, tile):
    """Each tile split along K, and the two types that the tests above leave out."""
    case = Case(kind, 136, 144, 2000, "nt")
    check_gemm(*case.operands(DEVICE), config=tile, precision=case.precision)


@pytest.mark.gpu
@needs_wgmma
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("split_k", [1, 3])
@pytest.mark.parametrize(
    "tile",
    [Tile(128, 128, 64, num_warps=8, extra_m=64, extra_n=64), Tile(64, 32, 32, extra_n=16)],
    ids=str,
)
def test_extra_rows_and_columns_get_their_own_operands_and_terms(tile, split_k, layout):
    a, b = Case("fp16", 520, 552, 328, layout, batch=2).operands(DEVICE)
    terms = {"c": random(2, 520, 552), "a_scale": random(520), "bias": random(552)}
    check_gemm(a, b, config=dataclasses.replace(tile, split_k=split_k, loop="wgmma"), **terms)


@pytest.mark.parametrize("kind", ["fp16", "tf32", "fp64"])
@pytest.mark.parametrize(
    "tile", [Tile(1, 1, 256, split_k=3), Tile(1, 16, 64), Tile(4, 1, 64)], ids=str
)
def test_tiles_of_one_row_or_column(kind, tile):
    case = Case(kind, 3, 5, 1000)
    check_gemm(*case.operands(DEVICE), bias=random(5), config=tile, precision=case.precision)


def test_repacked_lines_end_in_zeros():
    """`pointer` reads each line's last vector whole."""
    m, n = (4096, 2048) if GPU.wgmma else (512, 512)  # there, only a large result repays the copy
    a, b = Case("fp16", m, n, 259, "nt").operands(DEVICE)
    tile = Tile(128, 128, 32, loop="pointer")
    assert len(tg.explain(a, b, config=tile).copies) == 2
    check_gemm(a, b, config=tile)


@every_loop
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout(kind, loop, layout):
    case = Case(kind, 80, 48, 112, layout)
    tile = Tile(64, 64, step_of(kind, loop), loop=loop)
    check_gemm(*case.operands(DEVICE), config=tile, precision=case.precision)


@every_loop
def test_broadcast_batches_into_a_ragged_output(kind, loop):
    dtype, precision = TYPES[kind]
    a = relaid(random(2, 1, 20, 33, dtype=dtype), order=(2, 0, 1, 3), pitch_multiple=16)
    b = relaid(random(3, 33, 21, dtype=dtype), order=(0, 2, 1), pitch_multiple=16)
    out = poisoned((2, 3, 20, 21), result_dtype(dtype), pitch_multiple=16)
    tile = Tile(64, 32, step_of(kind, loop), loop=loop)
    check_gemm(a, b, out=out, config=tile, precision=precision)


@every_loop
def test_split_k_runs_the_epilogue_once_and_leaves_nothing_behind(kind, loop):
    step = step_of(kind, loop)
    case = Case(kind, 9, 22, 7 * step - 16, "nt")
    a, b = case.operands(DEVICE)
    options = {
        "c": random(9, 22),
        "bias": random(22),
        "activation": "relu",
        "precision": case.precision,
    }
    config = Tile(64, 32, step, split_k=5, loop=loop)  # seven steps: the last span is empty
    out = check_gemm(a, b, config=config, out_dtype=torch.float64, **options)
    first = out.clone()
    assert torch.equal(tg.gemm(a, b, out=out, config=config, **options), first)


@pytest.mark.parametrize("loop", [name for kind, name in SERVED if kind == "fp16"])
@pytest.mark.parametrize("split_k", [1, 2])
def test_a_repeated_call_follows_its_tensors(loop, split_k):
    """Operands come at new addresses and at known ones, and none is kept alive."""
    tile = Tile(64, 64, 32, loop=loop, split_k=split_k)
    sets = [(*Case("fp16", 64, 64, 64).operands(DEVICE), random(64)) for _ in range(4)]
    for turn, (a, b, bias) in enumerate(sets[:2] * 2 + sets):
        check_gemm(a.normal_(), b, bias=bias, alpha=2.0 + turn, config=tile)
    last = weakref.ref(a)
    del a, sets
    assert last() is None


@pytest.mark.parametrize("loop", [name for kind, name in SERVED if kind == "fp16"])
def test_the_scheduler_covers_a_short_last_raster_group(loop):
    a, b = Case("fp16", 2600, 32, 16).operands(DEVICE)
    check_gemm(a, b, config=Tile(256, 16, 16, loop=loop))


@pytest.mark.gpu
@needs_wgmma
@pytest.mark.parametrize("blocks", [(128, 256), (256, 128)], ids=str)
@pytest.mark.parametrize(
    ("kind", "out_dtype", "in_place"),
    [
        ("fp16", torch.float16, False),
        ("fp16", torch.float32, True),
        ("int8", torch.bfloat16, False),
        ("int8", torch.int8, False),
    ],
    ids=str,
)
def test_deferred_subtiles_get_their_own_tiles_epilogue(kind, out_dtype, in_place, blocks):
    case = Case(kind, 1500, 2000, 1008, "nt", batch=3)
    tile = Tile(*blocks, 128 // case.dtype.itemsize, num_warps=8, num_stages=4, loop="wgmma")
    out = poisoned((3, 1500, 2000), out_dtype)
    terms = {"a_scale": random(3, 1500, 1), "b_scale": random(2000), "bias": random(3, 1, 2000)}
    c = out.copy_(random(*out.shape)) if in_place else None
    check_gemm(
        *case.operands(DEVICE), c, out=out, config=tile, alpha=1e-3, activation="gelu", **terms
    )


@pytest.mark.gpu
@needs_wgmma
@pytest.mark.parametrize(
    "tile",
    [
        Tile(128, 256, 64, num_warps=8, num_stages=4),
        Tile(256, 128, 64, num_warps=8, num_stages=4),
        Tile(128, 128, 64, num_warps=8, num_stages=5, extra_n=64),
        Tile(64, 64, 64),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("kind", "out_dtype", "laid", "in_place"),
    [
        ("fp16", torch.float16, {}, False),
        ("fp16", torch.float32, {"order": (0, 2, 1)}, True),
        ("fp16", torch.float64, {"step": 2}, False),
        ("int8", torch.int8, {"offset": 1}, False),
    ],
    ids=str,
)
def test_results_that_tma_cannot_store_over_several_waves(kind, out_dtype, laid, in_place, tile):
    a, b = Case(kind, 1501, 2003, 1008, "nt", batch=3).operands(DEVICE)
    out = poisoned((3, 1501, 2003), out_dtype, **laid)
    c = out.copy_(random(*out.shape)) if in_place else None
    config = dataclasses.replace(tile, loop="wgmma")
    check_gemm(a, b, c, out=out, config=config, alpha=1e-3, bias=random(3, 1, 2003))


@pytest.mark.parametrize(("side", "count"), [(100, 1), (8192, 1), (16384, 8), (30000, 43)])
def test_launch_chunks_share_out_every_tile_in_whole_waves(side, count):
    found = launch_chunks(problem_on("sm_90", Case("fp16", side, side, side)), Tile(128, 256, 64))
    firsts, ends = zip(*found, strict=True)
    assert len(found) == count
    assert (*firsts, math.ceil(side / 128) * math.ceil(side / 256)) == (0, *ends)
    assert all(first % 132 == 0 and first < end for first, end in found)


@pytest.mark.gpu
@needs_wgmma
@pytest.mark.parametrize(("batch", "n", "split_k"), [(5, 2000, 1), (5, 2003, 1), (2, 2000, 2)])
def test_several_launch_chunks_update_each_element_once(batch, n, split_k, cold_cache, monkeypatch):
    monkeypatch.setattr("tritongemm.kernels.gemm.tiling.CHUNK_BYTES", 2**20)
    case = Case("fp16", 1500, n, 1008, "nt", batch=batch)
    tile = Tile(128, 256, 64, num_warps=8, num_stages=4, split_k=split_k, loop="wgmma")
    assert len(launch_chunks(problem_on("sm_90", case), tile)) > 1
    c = relaid(random(batch, 1500, n, dtype=torch.float16))
    check_gemm(*case.operands(DEVICE), c, out=c, config=tile)


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "loop"), [pair for pair in SERVED if pair[0] in ("fp16", "fp64")])
@pytest.mark.parametrize("split_k", [1, 2])
def test_a_chain_of_dependent_launches_sees_each_result(kind, loop, split_k):
    config = dataclasses.replace(Tile(64, 64, 32, loop=loop), split_k=split_k)
    check_chain(random(512, 509, dtype=TYPES[kind][0]), config)
