"""`binary_range`, and masks for both searches."""

import math
from fractions import Fraction
from random import Random

import pytest
import torch

import tritongemm as tg
from tests.ops.binary_calls import bits, check_range
from tests.support import DEVICE, bytes_beside_result, random, tensor
from tritongemm.ops.binary import plan, range_plan
from tritongemm.testing import reference

every_metric = pytest.mark.parametrize("metric", ["hamming", "tanimoto"])


def packed(rows):
    return tg.pack(rows, tg.uint1)


@pytest.mark.parametrize(
    "threshold", [-math.inf, -1, 0, 0.5, 1, 1.01, 9, 9.9, 20, 10**30, math.inf]
)
@every_metric
def test_any_threshold(threshold, metric):
    queries, database = bits(4, 20), bits(70, 20)
    queries[0], database[:2], database[69] = False, False, queries[1]
    check_range(queries, database, threshold, metric)


@pytest.mark.parametrize("length", [1, 2, 10, 30])
def test_a_similarity_passes_if_it_does_as_a_float64(length):
    fractions = sorted({Fraction(p, q) for q in range(1, length + 1) for p in range(q + 1)})
    for near in [*map(float, fractions), *map(Random(0).uniform, [0] * 20, [1] * 20), 5e-324]:
        for threshold in (math.nextafter(near, -1), near, min(1, math.nextafter(near, 2))):
            least = next(each for each in fractions if float(each) >= threshold)
            assert Fraction(*range_plan.as_integers("tanimoto", threshold, length)) == least


@every_metric
@pytest.mark.parametrize(("m", "n", "length"), [(0, 5, 8), (2, 0, 8), (2, 3, 0), (1, 33_000, 8)])
def test_empty_inputs_and_a_second_segment(m, n, length, metric):
    check_range(bits(m, length), bits(n, length), 1 if length else 0, metric)


def test_rows_whose_comparison_outgrows_int32():
    rows = bits(3, 70_001, density=0.9)
    least = reference.binary_scores(rows, rows, "tanimoto", torch.float64).median().item()
    assert len(check_range(rows, rows, least, "tanimoto")[2]) == 5


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sweep
def test_random_range(seed):
    rng = Random(seed)
    m, n, length = rng.randint(1, 40), rng.randint(1, 900), rng.randint(1, 300)
    queries, database = (bits(count, length, density=rng.random()) for count in (m, n))
    metric, mask = rng.choice(["hamming", "tanimoto"]), rng.choice([None, bits(2 * n)[::2]])
    scores = reference.binary_scores(queries, database, metric, torch.float64)
    threshold = rng.choice(scores.flatten().tolist())
    given = packed(queries), packed(database)
    tiles = tg.tile_configs(*given, of=tg.binary_range, threshold=threshold, metric=metric)
    check_range(queries, database, threshold, metric, mask, rng.choice(tiles))


def test_queries_take_turns_in_a_small_workspace(monkeypatch, cold_cache):
    monkeypatch.setattr(plan, "WORKSPACE_BYTES", 3 * 32)
    check_range(bits(7, 64), bits(150, 64), 27, mask=bits(150))


def test_hamming_hits_equal_faiss():
    faiss = pytest.importorskip("faiss")
    queries, database = random(4, 8, dtype=torch.uint8), random(600, 8, dtype=torch.uint8)
    index = faiss.IndexBinaryFlat(64)
    index.add(database.cpu().numpy())
    expected = index.range_search(queries.cpu().numpy(), 27)  # its radius is exclusive
    a, b = (tg.PackedTensor.from_bytes(x, tg.uint1) for x in (queries, database))
    assert [x.tolist() for x in tg.binary_range(a, b, 26)] == [x.tolist() for x in expected]
    assert 26 in expected[1]


@pytest.mark.parametrize("threshold", [0.1, 0.3, 1 / 3, 0.4, 0.7, 0.8])
def test_tanimoto_hits_equal_rdkit(threshold):
    structs = pytest.importorskip("rdkit.DataStructs")
    rows = bits(300, 12, density=0.6)
    prints = [structs.CreateFromBitString("".join(map(str, row))) for row in rows.int().tolist()]
    similar = [structs.BulkTanimotoSimilarity(each, prints) for each in prints[:20]]
    offsets, _, found = tg.binary_range(
        packed(rows[:20]), packed(rows), threshold, metric="tanimoto"
    )
    expected = [[i for i, x in enumerate(row) if x >= threshold] for row in similar]
    assert [hits.tolist() for hits in found.split(offsets.diff().tolist())] == expected
    assert any(threshold in row for row in similar)


@every_metric
@pytest.mark.parametrize("share", [0, 0.01, 0.5, 1])
def test_a_masked_top_k_is_that_of_the_rows_that_remain(share, metric):
    queries, database, mask = bits(3, 24), bits(333, 24, density=0.1), bits(333, density=share)
    queries[0], database[~mask] = False, queries[1]  # only scores of 0, and tempting rows
    scores, indices = tg.binary_topk(packed(queries), packed(database), 9, metric=metric, mask=mask)
    best, places = reference.binary_topk(queries, database[mask], 9, metric)
    count = best.shape[1]
    assert torch.equal(scores[:, :count], best)
    assert torch.equal(indices[:, :count], mask.nonzero()[:, 0][places])
    assert indices[:, count:].eq(-1).all()
    assert scores[:, count:].eq(2**31 - 1 if metric == "hamming" else -math.inf).all()


def test_both_searches_compile():
    def search(queries, database, mask):
        database = tg.cat([database[1:], database[:1]])
        hits = tg.binary_range(queries, database, 0.4, metric="tanimoto", mask=mask)
        return *hits, *tg.binary_topk(queries, database, 2, mask=mask)

    torch.compiler.reset()
    given = packed(bits(3, 40)), packed(bits(50, 40)), bits(50)
    compiled = torch.compile(search, backend="aot_eager", fullgraph=True)
    assert all(map(torch.equal, compiled(*given), search(*given)))


@pytest.mark.parametrize("search", [tg.binary_topk, tg.binary_range])
@pytest.mark.parametrize(
    ("mask", "error", "message"),
    [
        (tensor([0, 1, 2], torch.int64), TypeError, "mask is torch.int64; it must be torch.bool"),
        ([True] * 3, TypeError, "mask must be a torch.Tensor"),
        (bits(1), ValueError, r"mask has shape \[1\] and database \[3, 8\]"),
        (bits(2, 3), ValueError, r"mask has shape \[2, 3\]"),
        (bits(3).to("meta"), ValueError, "mask is on meta"),
    ],
)
def test_bad_masks(search, mask, error, message):
    with pytest.raises(error, match=message):
        search(packed(bits(2, 8)), packed(bits(3, 8)), 1, mask=mask)


@pytest.mark.parametrize(
    ("threshold", "error"), [(math.nan, ValueError), ("1", TypeError), (tensor(1), TypeError)]
)
def test_bad_thresholds(threshold, error):
    with pytest.raises(error, match="threshold"):
        tg.binary_range(packed(bits(2, 8)), packed(bits(3, 8)), threshold)


@pytest.mark.gpu
def test_a_graph_cannot_capture_it():
    rows = packed(bits(3, 8))
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        rows.unpack()
        with pytest.raises(ValueError, match="cannot run in a CUDA graph"):
            tg.binary_range(rows, rows, 1)


@pytest.mark.gpu
def test_memory_does_not_grow_with_the_database():
    data = torch.randint(256, (10**7, 16), dtype=torch.uint8, device=DEVICE)
    database = tg.PackedTensor.from_bytes(data, tg.uint1)
    queries = database[-1001:]
    assert bytes_beside_result(lambda: tg.binary_range(queries, database, 9)[2]) <= 256 * 2**20
    offsets, _, rows = tg.binary_range(queries, database, 9)
    assert (offsets.tolist(), rows.tolist()) == ([*range(1002)], [*range(10**7 - 1001, 10**7)])
