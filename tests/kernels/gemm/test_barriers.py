"""Each way that warps hand each other shared memory, at sizes that racecheck can follow.

The GPU seems to have two SMs, so even these give a program several tiles and wrap every ring.
"""

from random import Random

import pytest
import torch

import tritongemm as tg
from tests import minifloats, quantized
from tests.integers import check_epilogue, check_product, draw
from tests.ops.binary_calls import bits, check_conv, check_search, operands, spreading_terms
from tests.ops.gather_scatter.calls import check, draw_index, index
from tests.ops.syrk.calls import check_syrk
from tests.support import DEVICE, GPU, check_gemm, forget_tiles, poisoned, random
from tritongemm.bench.cases import Case
from tritongemm.core import hardware
from tritongemm.core.tile_config import parse_tile

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def two_sms(monkeypatch):
    monkeypatch.setattr(hardware.Gpu, "sm_count", 2)
    forget_tiles()
    yield
    forget_tiles()


def cases(names, *rows):
    """Each row ends with a tile, and is left out on a GPU that lacks its loop."""
    rows = [row if isinstance(row, tuple) else (row,) for row in rows]
    rows = [(*rest, parse_tile(text)) for *rest, text in rows]
    kept = [row for row in rows if GPU.wgmma or row[-1].loop in ("mma_sync", "weights")]
    return pytest.mark.parametrize(names.split(), kept, ids=str)


def sizes(tile):
    return 3 * tile.height - 3, 3 * tile.width - 16, (tile.num_stages + 1) * tile.block_k - 16


@cases(
    "kind tile",
    ("fp16", "wgmma 64x32x64 s3"),
    ("fp16", "wgmma 128x256x64 w8 s4"),
    ("fp16", "wgmma 192x96x64 w8 s3"),
    ("fp16", "wgmma 128x64x64 w8 s2 split 2"),
    ("fp16", "wgmma 128x128x64 w8 s3 cluster 2"),
    ("fp16", "wgmma 64x64x64 s3 teams 2"),
    ("fp16", "wgmma 64x64x64 s3 teams 2 cluster 2"),
    ("fp16", "wgmma 72x64x64 s3 cluster 1x2 swap"),
    ("int8", "wgmma 128x64x128 w8 s3"),
    ("int8", "mma_sync 32x32x64 s3"),
    ("fp64", "mma_sync 32x32x32 s4"),
)
def test_dense(kind, tile):
    check_gemm(*Case(kind, *sizes(tile), "nt").operands(DEVICE), config=tile)


@cases("tile", "wgmma 128x144x64 w8 s3", "wgmma 192x128x64 w8 s3")
def test_buffers_that_tma_and_the_consumers_empty_by_turns(tile):
    check_syrk(random(504, 240, dtype=torch.float16), config=tile)


@cases("tile", "wgmma 128x128x128 w8 s3", "wgmma 48x64x256 s3 swap")
@pytest.mark.parametrize("is_square", [True, False], ids=["blocks", "lines"])
def test_block_scales_that_travel_with_a_stage(tile, is_square):
    m, n, k = sizes(tile)
    a, b = random(m, k).to(minifloats.E4M3), minifloats.float_weights(minifloats.E4M3, n, k)
    minifloats.check(a, b, tile, **minifloats.by_block(m, n, k, is_square=is_square))


@cases("tile", "wgmma 72x64x32 s3 swap", "wgmma 128x128x32 w8 s3 cluster 2 swap")
def test_an_operand_that_consumers_load_into_registers(tile):
    check_gemm(*Case("tf32", *sizes(tile), "nn").operands(DEVICE), precision="tf32", config=tile)


@cases(
    "tile",
    "wgmma 128x64x64 w8 s3",
    "wgmma 64x64x64 s3 teams 2",
    "wgmma 128x128x64 w8 s3 cluster 2",
    "wgmma 40x64x32 s5 swap",
)
@pytest.mark.parametrize("layout", [{"offset": 1}, {"order": (1, 0)}], ids=["shifted", "columns"])
def test_results_that_other_warps_store(tile, layout):
    m, n, k = sizes(tile)
    out = poisoned((m, n), torch.float32, **layout).copy_(random(m, n))
    check_gemm(*Case("fp16", m, n, k, "nt").operands(DEVICE), out, out=out, config=tile)


@cases(
    "kind tile",
    ("w2a2", "wgmma 128x64x512 w8 s3 via planes"),
    ("w1a2", "wgmma 64x64x512 s3 teams 2 cluster 2 via planes"),
    ("w1a2", "mma_sync 32x32x512 s3 via planes"),
    ("w4a4", "mma_sync 32x32x128 s3 via int4"),
    ("w4a8", "mma_sync 32x32x128 s3 via widen"),
)
def test_packed_operands(kind, tile):
    check_product(*Case(kind, 1, 1, 1).dtypes, *sizes(tile), config=tile)


@cases("tile", "wgmma 128x64x512 w8 s3 via planes", "mma_sync 32x32x512 s3 via planes")
def test_packed_results(tile):
    m, n, k = sizes(tile)
    x, w = draw(tg.int1, m, k), draw(tg.int1, n, k)
    check_epilogue(x, tg.int1, w, tg.int1, config=tile, out_dtype=tg.uint2, alpha=1 / 32)


@cases("kind tile", ("fp16", "wgmma 128x64x64 w8 s3"), ("fp64", "mma_sync 32x32x32 s4"))
@pytest.mark.parametrize("indexed", ["a_rows", "b_cols", "out_rows"])
def test_groups_that_gather_or_scatter(kind, tile, indexed):
    (m, n, k), dtype = sizes(tile), Case(kind, 1, 1, 1).dtype
    length = n if indexed == "b_cols" else m
    call = {"a": random(m, k, dtype=dtype), "b": random(3, n, k, dtype=dtype).mT}
    call |= {indexed: index(draw_index(Random(0), length, length)), "out_shape": (m, n)}
    check(tg.gather_scatter_gemm, **call, offsets=index([5, 5, m]), config=tile)


@cases("tile", "wgmma 128x64x32 w8 s2", "wgmma 64x64x32 s3")
def test_gathered_tf32_that_warps_round(tile):
    m, n, k = sizes(tile)
    call = {"a": random(m, k), "b": random(3, n, k).mT, "offsets": index([5, 5, m])}
    call |= {
        "a_rows": index(draw_index(Random(0), m, m)),
        "b_cols": index(draw_index(Random(1), n, n)),
    }
    check(tg.gather_scatter_gemm, **call, precision="tf32", config=tile)


@cases("tile", "wgmma 128x64x64 w8 s3")
def test_k_groups_that_gather_along_k(tile):
    m, n, k = 2 * tile.height, 2 * tile.width, sizes(tile)[2]
    a, b = random(k, m, dtype=torch.float16).T, random(k, n, dtype=torch.float16)
    columns = index(draw_index(Random(0), k, k))
    check(tg.gather_k_gemm, a=a, b=b, a_cols=columns, offsets=index([5, 5, k]), config=tile)


@cases(
    "tile",
    "wgmma 64x64x256 s4 via planes",
    "wgmma 64x64x128 s4 via int8",
    "mma_sync 32x32x512 s3 via planes",
)
def test_convolutions(tile):
    x, w = operands(tg.uint2, (2, 9, 10, 256), tg.int1, (100, 3, 3, 256))
    check_conv(x, w, out_dtype=tg.uint2, config=tile, **spreading_terms(x, w, padding=1))


@cases("tile", "wgmma 128x64x1024 w8 s4 via planes", "mma_sync 32x32x512 s3 via planes")
def test_searches(tile):
    check_search(bits(40, 1000), bits(1500, 1000), 10, config=tile)


@cases(
    "tile",
    "weights 16x32x128 w2 s3 via widen",
    "weights 32x64x128 s3 via widen",
    "weights_tma 16x64x128 s3 via widen",
    "weights_tma 32x128x128 w8 s3 via widen",
)
def test_quantized_weights(tile):
    m, n, k = 3 * tile.height - 3, 5 * tile.width, (tile.num_stages + 1) * tile.block_k
    a, b = random(m, k, dtype=torch.float16), quantized.weights(tg.int4, n, k)
    quantized.check(a, b, tile, **quantized.by_group(k, n, 128))


@cases(
    "tile",
    "weights 16x64x128 s3 split 2 via widen",
    "weights_tma 32x128x128 w8 s3 split 2 via widen",
)
def test_quantized_weights_summed_in_a_cluster(tile):
    m, n, k = tile.height - 3, tile.width, 8 * tile.block_k
    a, b = random(m, k, dtype=torch.float16), quantized.weights(tg.int4, n, k)
    quantized.check(a, b, tile, **quantized.by_group(k, n, 128))
