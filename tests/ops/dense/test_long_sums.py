"""Integer sums never wrap, in any operation."""

import pytest
import torch

import tritongemm as tg
from tests.integers import as_a, as_b, draw, values_of
from tests.support import DEVICE, ones, tensor
from tritongemm.core import problem
from tritongemm.core.tile_config import parse_tile
from tritongemm.testing import reference

INT32_MAX = 2**31 - 1
DEEP = parse_tile("pointer 16x16x1024 s2")  # few steps, for the interpreter


def full(value, *shape, dtype=torch.int8):
    return torch.full(shape, value, dtype=dtype, device=DEVICE)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"out_dtype": torch.float64}, 2_147_515_650),
        ({"out_dtype": torch.int64}, 2_147_515_650),
        ({}, INT32_MAX),
        ({"out_dtype": torch.int8}, 127),
        ({"bias": tensor([-(2**31)], torch.int32)}, 32_002),
        ({"alpha": 2.0**-20, "out_dtype": torch.float16}, 2048),
    ],
    ids=str,
)
def test_the_shortest_sum_that_overflows(options, expected):
    a = full(255, 1, 33_026, dtype=torch.uint8)
    assert tg.gemm(a, a.T, config=DEEP, **options).item() == expected


def test_the_types_tell_where_it_starts():
    def report(dtype, k):
        a = torch.empty(8192, k, dtype=dtype, device="meta")
        return str(tg.explain(a, a.T, arch="sm_90"))

    for dtype, longest in ((torch.uint8, 33_025), (torch.int8, 131_071)):
        assert "spans" not in report(dtype, longest)
        assert "wgmma, then a sum of 2 K splits" in report(dtype, longest + 1)


def extremes(dtype, rows, k):
    """A row of the least value, one of the largest, and random ones."""
    values = draw(dtype, rows, k)
    values[0], values[1] = min(values_of(dtype)), max(values_of(dtype))
    return values


@pytest.mark.sweep
def test_packed_operands():
    x, w = extremes(torch.uint8, 3, 140_000), extremes(tg.int7, 3, 140_000)
    got = tg.matmul(x, as_b(w, tg.int7), out_dtype=torch.int64, config=DEEP)
    assert torch.equal(got, reference.gemm(x, w.T))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("a_type", "b_type", "k"),
    [
        (torch.uint8, torch.uint8, 70_000),
        (torch.int8, torch.int8, 270_000),
        (torch.uint8, tg.int4, 1_100_000),
        (torch.uint8, tg.int2, 4_300_000),
    ],
    ids=str,
)
def test_every_kernel_and_path(a_type, b_type, k):
    x, w = extremes(a_type, 130, k), extremes(b_type, 130, k)
    a, b, exact = as_a(x, a_type), as_b(w, b_type), reference.gemm(x, w.T)
    assert exact.abs().max() > INT32_MAX
    tiles = {(tile.loop, tile.path): tile for tile in tg.tile_configs(a, b)[::-1]}
    named = ["wgmma 128x128x128 w4 s4 teams 2 cluster 2", "wgmma 192x128x128 w8 s4"]
    if b_type == tg.int2:
        named = [f"{loop} 64x64x1024 w4 s3 via planes" for loop in ("wgmma", "mma_sync")]
    for tile in (*tiles.values(), *map(parse_tile, named)):
        assert torch.equal(tg.matmul(a, b, out_dtype=torch.int64, config=tile), exact), tile


@pytest.fixture
def short_sums(monkeypatch, cold_cache):
    """As if int32 ended at 2^16, so that a small product takes a long one's path."""
    monkeypatch.setattr(problem, "INT32_MAX", 2**16)


def test_k_splits_of_planes_are_decoded_after_their_sum(short_sums):
    x, w = extremes(tg.int4, 4, 2100), extremes(tg.int4, 4, 2100)
    a, b, tile = as_a(x, tg.int4), as_b(w, tg.int4), parse_tile("pointer 16x16x256 via planes")
    assert "a sum of 9 K splits" in str(tg.explain(a, b, config=tile))
    assert torch.equal(tg.matmul(a, b, config=tile), reference.gemm(x, w.T))


@pytest.mark.sweep
def test_more_splits_than_split_k_takes(monkeypatch, cold_cache):
    monkeypatch.setattr(problem, "_MAX_SPLITS", 1)
    a = full(255, 1, 33_026, dtype=torch.uint8)
    assert tg.matmul(a, a.T, out_dtype=torch.int64, config=DEEP).item() == 2_147_515_650


@pytest.mark.sweep
@pytest.mark.parametrize("grouped", [False, True])
def test_gathered_rows(grouped):
    a, index = full(-128, 2, 2**17), tensor([1], torch.int32)
    b, offsets = (a.T[None], index) if grouped else (a.T, None)
    options = {"offsets": offsets, "out_dtype": torch.int64, "config": DEEP}
    assert tg.gather_scatter_gemm(a, b, a_rows=index, **options).tolist() == [[2**31] * 2]


@pytest.mark.parametrize(("dtype", "expected"), [(None, INT32_MAX), (torch.int64, 2**31)], ids=str)
def test_many_hits_on_one_destination(dtype, expected):
    a, b, rows = full(-128, 64, 512), full(-128, 512, 4), full(0, 64, dtype=torch.int32)
    where = {"out_rows": rows, "out_cols": rows[:4], "out_shape": (1, 1)}
    assert tg.gather_scatter_gemm(a, b, **where, out_dtype=dtype).item() == expected


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32, torch.int64], ids=str)
def test_integer_weights_along_k(dtype):
    weight = max(torch.iinfo(dtype).min, -(2**36))
    a, weights = full(-128, 1, 1100), full(weight, 1100, dtype=dtype)
    got = tg.gather_k_gemm(a, a.T, k_weights=weights, out_dtype=torch.int64)
    assert got.item() == 2**14 * 1100 * weight


@pytest.mark.sweep
@pytest.mark.parametrize("pool", [{}, {"pool": "max"}, {"pool": "max", "pool_stride": 1}], ids=str)
def test_a_convolution(pool):
    x, w = (full(255, 1, side, side, 3712, dtype=torch.uint8) for side in (4, 3))
    got = tg.conv2d(x, w, scale=-1, out_dtype=torch.int64, config=DEEP, **pool)
    assert (got == -255 * 255 * 9 * 3712).all()


def test_int64_results():
    one, c = ones(1, 1, dtype=torch.int8), tensor([[2**62 + 1, -(2**62)]], torch.int64)
    assert tg.gemm(one, one.expand(1, 2), c, out_dtype=torch.int64).tolist() == (c + 1).tolist()
    for dtype, whole in ((torch.float32, 2**23 + 1), (torch.float64, 2**52 + 1)):
        scale = tensor([2.5, -3.5, whole, 2.0**63, -1e30, torch.inf, torch.nan], dtype)
        got = tg.gemm(one, one.expand(1, 7), b_scale=scale, out_dtype=torch.int64)
        assert got.tolist() == [[2, -4, whole, 2**63 - 1, -(2**63), 2**63 - 1, 0]]
