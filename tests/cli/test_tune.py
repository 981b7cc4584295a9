import json

import pytest
import torch

import tritongemm as tg
from tests.support import DEVICE, ROOT, run_python
from tritongemm.bench import exhaustive, timing
from tritongemm.bench.cases import Case
from tritongemm.cli import main, tune
from tritongemm.kernels.dispatch.spaces import SELECTOR

SHAPES = ["16x16x32", "32x16x32"]


def run(*arguments):
    return main(["tune", *map(str, arguments), "--dtype", "fp32"])


def plan_of(shape):
    return tg.explain(*Case("fp32", *map(int, shape.split("x"))).operands(DEVICE))


def replace_runners(monkeypatch, replacement):
    """`replacement(tile, run, arguments)` runs wherever a tile would."""
    prepare = SELECTOR.space.prepare

    def replaced(problem, tile):
        run = prepare(problem, tile)
        return lambda arguments: replacement(tile, run, arguments)

    monkeypatch.setattr(SELECTOR, "space", SELECTOR.space._replace(prepare=replaced))


def test_the_fastest_right_tile_is_kept(cold_cache, monkeypatch, capsys, tmp_path):
    first, idle, broken, best, *_ = tg.tile_configs(*Case("fp32", 16, 16, 32).operands(DEVICE))
    ran = []

    def run_tile(tile, run, arguments):
        ran.append(tile)
        if tile == broken:
            raise RuntimeError("no such instruction")
        if tile != idle:  # which would pass on the result of the tile before it
            run(arguments)

    def timer(call, hopeless_ms):
        call()
        return {idle: 0.1, best: 1.0}.get(ran[-1], 1.5)

    replace_runners(monkeypatch, run_tile)
    monkeypatch.setattr(SELECTOR, "timer", timer)
    assert run(SHAPES[0], "--json", tmp_path / "times.json") == 1
    printed = capsys.readouterr().out
    assert f"{best}, 1,000.0 µs, gain 1.50 over {first} (model)" in printed
    assert f"rejected {idle}: its result is wrong" in printed
    assert f"rejected {broken}: it failed with RuntimeError('no such instruction')" in printed
    assert (plan_of(SHAPES[0]).source, plan_of(SHAPES[0]).config) == ("user", best)
    assert json.loads((tmp_path / "times.json").read_text())[0]["gain"] == 1.5


def test_graphs_decide_between_close_tiles_of_a_short_product(cold_cache, monkeypatch, capsys):
    first, in_streams, in_graphs, *_ = tg.tile_configs(*Case("fp32", 16, 16, 32).operands(DEVICE))
    ran, microseconds = [], {first: 12, in_streams: 9, in_graphs: 8}

    def timer(call, hopeless_ms):
        call()
        return {in_streams: 0.010, in_graphs: 0.011}.get(ran[-1], 0.020)

    replace_runners(monkeypatch, lambda tile, run, given: ran.append(tile) or run(given))
    monkeypatch.setattr(SELECTOR, "timer", timer)
    monkeypatch.setattr(exhaustive, "input_sets", lambda case, *_: [case.operands(DEVICE)])
    monkeypatch.setattr(
        timing, "time_in_graphs", lambda calls, _: {t: microseconds[t] for t in calls}
    )
    assert run(SHAPES[0]) == 0
    assert f"{in_graphs}, 8.0 µs, gain 1.50 over {first}" in capsys.readouterr().out


def test_within_leaves_out_the_unlikely_tiles(timings, tmp_path):
    def timed(*options):
        assert run(SHAPES[0], "--force", "--json", tmp_path / "times.json", *options) == 0
        return json.loads((tmp_path / "times.json").read_text())[0]["microseconds"].keys()

    assert set() < timed("--within", 1) < timed()


def test_packed_products_are_checked_and_kept(timings):
    assert main(["tune", "9x20x40", "--dtype", "w1a2", "--out-dtype", "uint2"]) == 0
    a, b = Case("w1a2", 9, 20, 40, "nt").operands(DEVICE)
    plan = tg.explain(a, b, out_dtype=tg.uint2)
    assert plan.source == "user"
    assert plan.config.path


def test_weights_only_products_are_checked_and_kept(timings):
    assert main(["tune", "9x16x64", "--dtype", "uint4-bf16"]) == 0
    case = Case("uint4-bf16", 9, 16, 64, "nt")
    assert tg.explain(*case.operands(DEVICE), **case.quantization(DEVICE)).source == "user"


def test_it_resumes_after_an_interrupt(timings, monkeypatch, capsys):
    def interrupt_the_second(tile, run, arguments):
        if len(arguments.a.data) == 32:
            raise KeyboardInterrupt
        run(arguments)

    with monkeypatch.context() as patch:
        replace_runners(patch, interrupt_the_second)
        assert run(*SHAPES) == 130
    assert [plan_of(shape).source for shape in SHAPES] == ["user", "model"]
    capsys.readouterr()
    assert run(*SHAPES) == 0
    printed = capsys.readouterr().out
    assert "Tuned already: 1 of 2" in printed
    assert "[1/1] fp32 32x16x32 nn: " in printed
    timings.clear()
    assert (run(*SHAPES), len(timings)) == (0, 0)
    assert run(SHAPES[0], "--force") == 0
    assert timings


def test_shapes_too_big_for_the_card_are_skipped(timings, monkeypatch, capsys, tmp_path):
    def out_of_memory(case, *rest):
        if case.m == 32:
            raise torch.OutOfMemoryError
        return exhaustive.search(case, *rest)

    monkeypatch.setattr(tune, "search", out_of_memory)
    assert run(f"{10**12}x{10**12}x8", *SHAPES[::-1], "15x16x32", "--output", tmp_path / "o") == 0
    printed = capsys.readouterr().out
    assert "x8 nn: skipped, too big for this GPU's memory: it needs" in printed
    assert "32x16x32 nn: skipped, too big for this GPU's free memory" in printed
    assert "15x16x32 nn: shares the entry of fp32 16x16x32 nn" in printed
    (file,) = (tmp_path / "o").glob("*.json")
    assert len(json.loads(file.read_text())["tiles"]) == 1


def test_a_folder_that_cannot_be_written_stops_it_at_once(timings, cache_folder, capsys):
    cache_folder.write_text("not a folder")
    assert run(SHAPES[0]) == 2
    assert "cannot be written" in capsys.readouterr().err
    assert not timings


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "give shapes"),
        ("4096 4096 4096", "4096: No such file or directory; give a CSV file, or MxNxK"),
        (f"{ROOT}/README.md", "README.md: no line names the columns"),
        ("8x8x8 --within nan", "nan must be at least 1"),
        ("8x8x8 --out-dtype int8", "only integer operands can give an integer result"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        run(*arguments.split())
    assert message in capsys.readouterr().err


def test_a_rows_own_fields_go_before_the_options(tmp_path):
    (file := tmp_path / "shapes.csv").write_text("m,n,k,dtype,batch\n1,2,3,fp64,4\n5,6,7,,")
    options = ["--dtype", "fp16", "int8", "--layout", "nt", "--dry-run"]
    done = run_python(ROOT / "tune/generate.py", file, *options)
    assert done.stdout.splitlines() == ["fp64 4 of 1x2x3 nt", "fp16 5x6x7 nt", "int8 5x6x7 nt"]
