import json
import multiprocessing
import runpy
import warnings
from pathlib import Path

import pytest
import torch

import tritongemm as tg
from tests.support import ROOT, problem_on
from tritongemm.autotune import cache, keys, wgmma_model
from tritongemm.bench.cases import Case
from tritongemm.cli.shape_list import read_shape_list
from tritongemm.core.tile_config import parse_tile
from tritongemm.kernels.dispatch.spaces import SELECTOR
from tritongemm.ops.explain.lookup import problem_of

TILE = parse_tile("pointer 16x16x16 w1 s2")
QUICK, FULL = cache.Entry(TILE, full=False), cache.Entry(parse_tile("tma 64x64x64"), full=True)


@pytest.fixture
def file(tmp_path):
    return cache.TileFile(tmp_path / "sm_90-132.json")


def get(file, key="key"):
    return file.get(key, lambda tile: [])


def stored(file):
    return json.loads(file.path.read_text())["tiles"]


@pytest.mark.parametrize(
    ("case", "tile"),
    [
        (Case("fp16", 300, 5120, 5120, "nt"), "wgmma 192x96x64 w8 s5"),
        (Case("tf32", 100, 20, 300, "tn", batch=9), "pointer 32x32x64 w4 s3 split 2"),
        (Case("int8", 1001, 1101, 1001, out_type="bf16"), "wgmma 128x64x256 w8 s4"),
    ],
    ids=str,
)
def test_version_1_opens_whole_under_any_triton(case, tile, monkeypatch):
    monkeypatch.setenv("TRITONGEMM_CACHE_DIR", str(Path(__file__).parent / "version_1"))
    plan = tg.explain(*case.operands("meta"), arch="sm_90", **case.options)
    assert (plan.source, str(plan.config)) == ("user", tile)


@pytest.mark.parametrize(
    ("view", "word"),
    [
        (lambda x: x, "n128"),
        (lambda x: x[:1], "n128"),
        (lambda x: x.view(512, 8), "n16"),
        (lambda x: x.T, "t128"),
        (lambda x: x[:, :63], "n-padded"),
        (lambda x: x[:, 1:], "n1"),
        (lambda x: x[:, ::2], "strided"),
        (lambda x: x[0].expand(9, 64), "broadcast"),
    ],
)
def test_the_stored_words_for_layouts(view, word):
    a = view(torch.empty(64, 64, dtype=torch.half))
    problem = problem_of(a, a.new_empty(a.shape[1], 8), arch="sm_90")
    assert keys.layout_word(problem.a) == f"float16:{word}"


def _write_entries(path, writer, start):
    warnings.simplefilter("error")
    start.wait()
    for i in range(10):
        cache.TileFile(path).merge({f"{writer} {i}": QUICK})
        assert get(cache.TileFile(path), f"{writer} {i}") == QUICK  # never half a file


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_eight_processes_keep_every_entry(file):
    file.path.write_text("")
    context = multiprocessing.get_context("fork")
    start = context.Barrier(8)
    writers = [context.Process(target=_write_entries, args=(file.path, i, start)) for i in range(8)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert [writer.exitcode for writer in writers] == [0] * 8
    assert set(stored(file)) == {f"{writer} {i}" for writer in range(8) for i in range(10)}


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b'{"version": 1, "tiles": {"key": {"tile": "poin',
        b"\xff\x00\xfe",
        b"[]",
        b'{"version": 1, "tiles": []}',
        b'{"version": "1", "tiles": {}}',
        b"[" * 100_000,
    ],
    ids=lambda content: str(content[:30]),
)
def test_damage_is_a_miss_with_one_warning_and_is_kept_aside(file, content, recwarn):
    file.path.write_bytes(content)
    assert get(file) is get(file, "other") is None
    file.merge_or_warn({"key": QUICK})
    assert get(file) == QUICK
    assert [str(file.path) in str(warning.message) for warning in recwarn] == [True]
    assert [kept.read_bytes() for kept in file.path.parent.glob("*.damaged")] == [content]


def test_a_later_format_is_left_as_it_is(file, recwarn):
    file.path.write_text(content := '{"version": 2, "entries": []}')
    assert get(file) is None
    file.merge_or_warn({"key": QUICK})
    assert file.path.read_text() == content
    assert ["format version 2" in str(warning.message) for warning in recwarn] == [True]


@pytest.mark.parametrize("odd", [7, {}, {"tile": 7}, {"tile": "0x0x0"}, {"tile": "new 1x1x1 c2"}])
def test_an_unreadable_entry_warns_once_and_survives_a_merge(file, odd, recwarn):
    file.path.write_text(json.dumps({"version": 1, "tiles": {"odd": odd}}), encoding="utf-8-sig")
    file.merge({"key": QUICK})
    assert get(file, "odd") is get(file, "odd") is None
    assert get(file) == QUICK
    assert stored(file)["odd"] == odd
    assert len(recwarn) == 1


def test_a_quick_search_does_not_replace_a_full_one(file):
    for entry in (QUICK, FULL, QUICK):
        file.merge({"key": entry})
    assert get(file) == FULL


def test_a_write_that_fails_leaves_the_old_file(file, monkeypatch):
    def half_written(path, text):
        path.write_bytes(text[:20].encode())
        raise OSError("disk full")

    file.merge({"key": QUICK})
    monkeypatch.setattr(Path, "write_text", half_written)
    with pytest.warns(RuntimeWarning, match="disk full"):
        file.merge_or_warn({"other": QUICK})
    assert list(stored(file)) == ["key"]


def test_the_default_folder(monkeypatch):
    monkeypatch.setenv("TRITONGEMM_CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", "/xdg")
    assert cache.user_folder() == Path("/xdg/tritongemm")
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache.user_folder() == Path.home() / ".cache/tritongemm"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("llm", ["fp16", "bf16", "int8"]),
        ("squares", ["fp16", "bf16", "int8"]),
        ("fp64", ["fp64"]),
        ("weights", ["int4-fp16", "int4-bf16", "uint4-fp16"]),
    ],
)
def test_the_shipped_table_has_a_legal_tile_for_each_listed_shape(name, kinds):
    for row in read_shape_list(ROOT / f"tune/shapes/{name}.csv").rows:
        for kind in kinds:
            case = Case(kind, row["m"], row["n"], row["k"], row.get("layout", "nn"))
            problem = problem_on("sm_90", case)
            expected = "model" if wgmma_model.covers(problem) else "shipped"
            assert SELECTOR.choose(problem)[1:] == (expected, ()), case


@pytest.mark.filterwarnings("error")
def test_the_shipped_table_has_a_legal_tile_for_each_packed_shape():
    for row in read_shape_list(ROOT / "tune/shapes/packed.csv").rows:
        case = Case(row["dtype"], row["m"], row["n"], row["k"], "nt", out_type=row.get("out_dtype"))
        assert SELECTOR.choose(problem_on("sm_90", case)).source == "shipped", case


@pytest.mark.filterwarnings("error")
def test_the_shipped_table_has_a_legal_tile_for_each_layer():
    problems = [x.problem("sm_90") for x in runpy.run_path(ROOT / "tune/layers.py")["layers"]()]
    assert {SELECTOR.key(p).split()[0] for p in problems} == {"convolution", "scores", "indexed"}
    assert {SELECTOR.choose(p).source for p in problems} == {"shipped"}
