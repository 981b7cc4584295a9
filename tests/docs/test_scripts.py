import json
import os
import re
import runpy
import subprocess
import sys

import pytest

import tritongemm as tg
from tests.support import ROOT, run_python
from tritongemm.autotune import wgmma_model
from tritongemm.bench.cases import Case
from tritongemm.bench.measurement import Measurement
from tritongemm.bench.random_cases import random_suite
from tritongemm.cli import bench


def test_the_plot_shows_each_case_that_has_a_peer(tmp_path):
    pytest.importorskip("matplotlib")
    rows = [
        Measurement(Case("fp16", 8, 8, 8), "tile", 0.5, 2.0, {"torch": 3.0}),
        Measurement(Case("int8", 1, 1, 1), "tile", 0.0, 2.0, {}),
    ]
    results, picture = tmp_path / "results.json", tmp_path / "ratios.svg"
    results.write_text(bench.to_json({"gpu": "any", "torch": "2", "triton": "3"}, {"yours": rows}))
    assert run_python(ROOT / "scripts/plot.py", results, picture).returncode == 0
    assert "fp16 8x8x8" in picture.read_text()
    assert "1.50" in picture.read_text()
    assert "int8" not in picture.read_text()
    rows[1] = rows[0]._replace(peers={"torch": 12.0})
    results.write_text(bench.to_json({"gpu": "any", "torch": "2", "triton": "3"}, {"yours": rows}))
    assert run_python(ROOT / "scripts/plot.py", results, picture, "--groups").returncode == 0
    assert re.findall(r"<!-- (yours|\d\.\d\d) -->", picture.read_text())[-2:] == ["yours", "3.00"]
    assert "cannot draw" in run_python(ROOT / "scripts/plot.py", picture, picture).stderr


def test_the_spread_plot_names_each_points_path(tmp_path):
    pytest.importorskip("matplotlib")
    script, picture = runpy.run_path(str(ROOT / "scripts/fp64_spread.py")), tmp_path / "spread.svg"
    points = [
        {"kind": kind, "spread": 4, "moduli": count, "ratio": 1.5, "errors": [0.1, 0.2, 30]}
        for kind, count in zip(script["KINDS"], (17, None), strict=True)
    ]
    script["draw"]({"gpu": "any", "dtype": "float64", "side": 8, "points": points}, picture)
    assert re.findall(r">(17|native)<", picture.read_text()) == ["17", "native"]


def test_fitting_finds_a_cost_that_the_model_underrates(tmp_path):
    pytest.importorskip("scipy")
    script, path = runpy.run_path(str(ROOT / "tune/fit_model.py")), tmp_path / "timings.json"
    records = []
    for case in random_suite(0)["decode"][:4]:
        tiles = tg.tile_configs(*case.operands("meta"), arch="sm_90")
        records.append({"case": case._asdict(), "microseconds": dict.fromkeys(map(str, tiles), 1)})
    path.write_text(json.dumps(records))
    timings, true = script["read"]([path]), wgmma_model.COSTS._replace(cluster=9000)
    timings = timings._replace(clocks=wgmma_model.clocks(timings.tiles, timings.work, true))
    before, after = (
        script["errors"](timings, costs, 1e-9)[1]
        for costs in (wgmma_model.COSTS, script["fit"](timings))
    )
    assert abs(after).mean() < abs(before).mean() / 5


def test_the_tiles_page_is_what_the_rules_say():
    script = runpy.run_path(str(ROOT / "scripts/tiles_page.py"))
    page = script["PAGE"].read_text()
    assert script["filled"](page.replace("128", "129")) != page.replace("128", "129")
    assert script["filled"](page) == page, "run scripts/tiles_page.py"


def test_only_the_known_false_reports_are_no_finding_of_racecheck(tmp_path, capsys):
    main = runpy.run_path(str(ROOT / "scripts/findings.py"))["main"]
    lines = (ROOT / "tritongemm/kernels/gemm/sm90_wgmma/fp16_int8_gemm.py").read_text().splitlines()
    line = lines.index("def wgmma_gemm(") + 1
    role = f"Read access at wgmma_gemm+0x1c0 in fp16_int8_gemm.py:{line}"
    write = "Write access at wgmma_gemm+0x3f60 in consumer.py:236"
    read = "Read access at wgmma_gemm+0x900 in fp16_int8_gemm.py:1"

    def within(function, file):
        lines = (ROOT / "tritongemm/device/ptx" / file).read_text().split(f"def {function}(")[0]
        return f"access at wgmma_gemm+0x63b0 in {file}:{len(lines.splitlines()) + 3}"

    copy = f"Write {within('copy_words', 'async_copies.py')}"
    other_copy = f"Write {within('copy_vectors', 'async_copies.py')}"
    scale = f"Read {within('update', 'wgmma.py')}"

    def race(first, *others):
        return [f"Error: Race reported between {first}", *(f"    and {x}" for x in others), ""]

    def status(report):
        log = ["COMPUTE-SANITIZER", *race(role, write), *report, "RACECHECK SUMMARY: 2 hazards"]
        (tmp_path / "log").write_text("".join(f"========= {line}\n" for line in log))
        return main(tmp_path / "log")

    assert status([]) == status(race(copy, scale, scale)) == 0
    others = race(read, write), race(write, role, read), race(write, write), ["Warning: overflow"]
    others += race(copy, scale, read), race(other_copy, scale), race(copy, scale, copy)
    for report in others:
        assert status(report) == 1
        assert report[0] in capsys.readouterr().out


@pytest.mark.parametrize(("report", "status"), [("", 0), ("Invalid __global__ read", 1)])
def test_any_workers_finding_fails_the_sanitizer(report, status, tmp_path):
    """A stand-in for compute-sanitizer writes the log, and runs the worker."""
    (tmp_path / "test_it.py").write_text("def test_it():\n    pass\n")
    (tool := tmp_path / "compute-sanitizer").write_text(
        '#!/bin/sh\nwhile [ "$1" != --log-file ]; do shift; done\n'
        f'printf "========= %s\\n" COMPUTE-SANITIZER "{report}" "ERROR SUMMARY" >"$2"\n'
        'shift 2\nexec "$@"\n'
    )
    tool.chmod(0o755)
    path = os.pathsep.join([str(tmp_path), os.path.dirname(sys.executable), os.environ["PATH"]])
    env = {**os.environ, "PATH": path, "WORKERS": "2", "TMPDIR": str(tmp_path)}
    command = [ROOT / "scripts/sanitize", "memcheck", tmp_path / "test_it.py"]
    finished = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert "1 passed" in finished.stdout
    assert f"{2 * status} findings" in finished.stdout
    assert finished.returncode == status


def test_the_api_page_is_what_the_docstrings_say():
    script = runpy.run_path(str(ROOT / "scripts/api_page.py"))
    assert "## tg.nn.QuantLinear.from_gptq" in script["page"]()
    assert script["page"]() == script["PAGE"].read_text(), "run scripts/api_page.py"


@pytest.mark.parametrize("page", ["docs/architecture.md", "docs/toolchain.md", "CONTRIBUTING.md"])
def test_each_file_that_a_guide_names_exists(page):
    named = re.findall(r"`([\w/]+\.(?:py|sh))`", (ROOT / page).read_text())
    folders = ("tritongemm", "tests", "scripts", "tune")
    files = [path for folder in folders for path in (ROOT / folder).rglob("*.*")]
    assert named
    assert [name for name in named if not any(path.match(name) for path in files)] == []
