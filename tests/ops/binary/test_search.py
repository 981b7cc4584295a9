import numpy as np
import pytest
import torch

import tritongemm as tg
from tests.ops.binary_calls import bits, check_scores, check_search
from tests.support import DEVICE, random, tensor
from tritongemm.kernels.topk import top_k
from tritongemm.ops.binary import plan as binary_call
from tritongemm.testing import reference

every_metric = pytest.mark.parametrize("metric", ["hamming", "tanimoto"])


def packed(rows):
    return tg.pack(rows, tg.uint1)


def test_scores_by_hand():
    rows = packed(tensor([[1, 1, 0, 0], [1, 0, 1, 1], [0, 0, 0, 0]], torch.bool))
    assert tg.binary_scores(rows, rows).tolist() == [[0, 3, 2], [3, 0, 3], [2, 3, 0]]
    similar = tg.binary_scores(rows, rows, metric="tanimoto")
    assert similar.tolist() == [[1, 0.25, 0], [0.25, 1, 0], [0, 0, 0]]


@every_metric
@pytest.mark.parametrize(("m", "n", "length"), [(1, 1, 1), (19, 70, 333), (3, 5, 0), (0, 5, 8)])
def test_scores(m, n, length, metric):
    check_scores(bits(m, length), bits(n, length, density=0.2), metric)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float64], ids=str)
def test_other_types_of_scores(dtype):
    a, b = bits(5, 520), bits(9, 520)
    exact = reference.binary_scores(a, b)
    got = tg.binary_scores(packed(a), packed(b), out_dtype=dtype)
    assert torch.equal(got, (exact.clamp(max=255) if dtype == torch.uint8 else exact).to(dtype))


@every_metric
def test_when_every_row_is_the_same(metric):
    _, indices = check_search(bits(2, 64), bits(1, 64).expand(500, 64), 7, metric)
    assert indices.tolist() == [list(range(7))] * 2


@every_metric
def test_when_the_best_rows_come_last(metric):
    query, database = bits(1, 200), bits(645, 200)
    database[-9:] = query
    assert check_search(query, database, 6, metric)[1].tolist() == [list(range(636, 642))]


def test_rows_past_the_end_never_win_though_an_empty_row_would():
    query, database = bits(1, 64, density=0), bits(200, 64, density=1)
    database[5, 0] = False
    assert check_search(query, database, 1)[1].tolist() == [[5]]


@every_metric
@pytest.mark.parametrize(("m", "n", "k"), [(2, 0, 5), (0, 9, 5), (2, 9, 0), (2, 3, 5)])
def test_an_empty_or_short_database(m, n, k, metric):
    assert check_search(bits(m, 40), bits(n, 40), k, metric)[0].shape == (m, min(k, n))


@pytest.mark.sweep
def test_the_largest_k():
    check_search(bits(1, 24), bits(2500, 24), 1024)


@every_metric
def test_more_keys_than_registers_hold(metric, monkeypatch, cold_cache):
    monkeypatch.setattr(top_k, "_chunk", lambda _: (16, 1))
    check_search(bits(2, 12), bits(1300, 12), 5, metric)


@pytest.mark.parametrize("blocks", [17, 18, 19, 20])
def test_the_padding_after_each_querys_blocks_never_wins(blocks):
    check_search(bits(3, 64, density=0), bits(32 * blocks, 64, density=0.9), 4)


@every_metric
def test_queries_take_turns_in_a_small_workspace(metric, monkeypatch, cold_cache):
    monkeypatch.setattr(binary_call, "WORKSPACE_BYTES", 3 * top_k.Sizes.of(150, 3).workspace_bytes)
    check_search(bits(7, 64), bits(150, 64), 3, metric)


@pytest.mark.parametrize("n", [10**3, 10**6, 10**7, 4 * 10**9])
@pytest.mark.parametrize("k", [1, 10, 1000])
def test_one_query_always_fits_the_workspace(n, k):
    assert top_k.Sizes.of(n, k).workspace_bytes <= binary_call.WORKSPACE_BYTES


@pytest.mark.parametrize("length", [20, 256])
def test_rows_from_numpy_packbits(length):
    """Any order of the bits gives the same scores, so the bytes need no conversion."""
    queries, database = bits(2, length), bits(160, length)
    a, b = (
        tg.PackedTensor.from_bytes(
            torch.from_numpy(np.packbits(x.cpu().numpy(), axis=1)).to(DEVICE)[::2], tg.uint1
        )
        for x in (queries, database)
    )
    expected = reference.binary_topk(queries[::2], database[::2], 4)
    assert all(map(torch.equal, tg.binary_topk(a, b, 4), expected))


def test_hamming_distances_equal_faiss():
    faiss = pytest.importorskip("faiss")
    queries, database = random(4, 32, dtype=torch.uint8), random(300, 32, dtype=torch.uint8)
    index = faiss.IndexBinaryFlat(256)
    index.add(database.cpu().numpy())
    distances, rows = index.search(queries.cpu().numpy(), 8)
    a, b = (tg.PackedTensor.from_bytes(x, tg.uint1) for x in (queries, database))
    assert tg.binary_topk(a, b, 8)[0].tolist() == distances.tolist()
    assert np.array_equal(
        np.take_along_axis(tg.binary_scores(a, b).cpu().numpy(), rows, 1), distances
    )


def test_tanimoto_similarities_equal_rdkit():
    pytest.importorskip("rdkit")
    from rdkit import Chem, DataStructs
    from rdkit.Chem import rdFingerprintGenerator

    smiles = ["CCO", "CCN", "c1ccccc1O", "CC(=O)Oc1ccccc1C(=O)O", "CC(C)Cc1ccc(cc1)C(C)C(=O)O"]
    morgan = rdFingerprintGenerator.GetMorganGenerator(radius=2, fpSize=2048)
    prints = [morgan.GetFingerprint(Chem.MolFromSmiles(text)) for text in smiles]
    expected = tensor([DataStructs.BulkTanimotoSimilarity(each, prints) for each in prints])
    rows = packed(tensor([list(each) for each in prints], torch.bool))
    assert torch.equal(tg.binary_scores(rows, rows, metric="tanimoto"), expected)
    assert torch.equal(tg.binary_topk(rows, rows, 3, metric="tanimoto")[0], expected.topk(3)[0])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"k": 1025}, ValueError, "k is 1025; it must be from 0 to 1024"),
        ({"k": -1}, ValueError, "k is -1"),
        ({"k": 2.0}, TypeError, "k must be an int"),
        ({"metric": "cosine"}, ValueError, "metric must be one of"),
        ({"queries": bits(2, 16)}, TypeError, "queries is torch.bool; it must be uint1"),
        ({"queries": np.zeros((2, 2), np.uint8)}, TypeError, "PackedTensor.from_bytes"),
        ({"database": tg.pack(bits(9, 16), tg.int1)}, TypeError, "database is tritongemm.int1"),
        ({"database": packed(bits(16, 9)).T}, ValueError, "pass it without .T"),
        ({"database": packed(bits(9, 17))}, ValueError, r"must be \[M, K\] and \[N, K\]"),
        ({"queries": packed(bits(16))}, ValueError, r"queries has shape \[16\]"),
        ({"database": packed(bits(9, 16)).to("meta")}, ValueError, "database is on meta"),
        ({"config": tg.TileConfig(16, 16, 128)}, ValueError, "block_n is 16 and must be from 32"),
        ({"config": tg.TileConfig(32, 32, 128, path="int8")}, ValueError, "copy the database"),
    ],
)
def test_bad_arguments(changes, error, message):
    given = {"queries": packed(bits(2, 16)), "database": packed(bits(9, 16)), "k": 3}
    with pytest.raises(error, match=message):
        tg.binary_topk(**given | changes)


def test_scores_cannot_be_packed():
    with pytest.raises(TypeError, match="scores need a torch"):
        tg.binary_scores(packed(bits(2, 8)), packed(bits(2, 8)), out_dtype=tg.uint4)


@pytest.mark.gpu
def test_memory_does_not_grow_with_the_database():
    queries, database = (
        tg.PackedTensor.from_bytes(
            torch.randint(256, (count, 16), dtype=torch.uint8, device=DEVICE), tg.uint1
        )
        for count in (2001, 10**7)
    )
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    scores, indices = tg.binary_topk(queries, database, 10)
    assert torch.cuda.max_memory_allocated() - before <= 256 * 2**20
    last = tg.PackedTensor.from_bytes(queries.to_bytes()[-2:], tg.uint1)
    expected = tg.binary_scores(last, database).sort(stable=True)
    assert torch.equal(scores[-2:], expected[0][:, :10])
    assert torch.equal(indices[-2:], expected[1][:, :10])


@every_metric
@pytest.mark.parametrize("queries", [1, 16])
def test_few_queries_get_a_short_tile_without_timing(queries, metric, cold_cache):
    a, b = (packed(torch.empty(n, 1024, dtype=torch.bool, device="meta")) for n in (queries, 2**20))
    plan = tg.explain(a, b, of=tg.binary_topk, k=10, metric=metric, arch="sm_90")
    assert (plan.source, plan.config.height) == ("model", 16)
