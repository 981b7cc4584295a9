import json

import pytest

from tests.support import run_python, skip_if_the_interpreter_cannot_run
from tritongemm.bench.cases import Case
from tritongemm.bench.measurement import Measurement
from tritongemm.cli import bench, main
from tritongemm.cli.demo import DEMO_KINDS


def test_the_demo_restarts_in_the_interpreter_without_a_gpu():
    done = run_python("-m", "tritongemm", "demo", TRITON_INTERPRET=None, CUDA_VISIBLE_DEVICES="")
    skip_if_the_interpreter_cannot_run(done)
    assert done.returncode == 0, done.stderr
    assert "restarting under Triton's interpreter" in done.stdout
    table, _, indexed = done.stdout.partition("Gather and scatter")
    rows = [line.split() for line in table.splitlines() if "pointer" in line]
    assert [(row[0], row[-1]) for row in rows] == [(kind, "ok") for kind in DEMO_KINDS]
    for said in ("no tile: ok", "128x128x16: ok", "block_k is 8", "The nearest legal tile"):
        assert said in indexed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("huge", "unknown suite 'huge'; choose from programs"),
        ("--shape 0 1 1", "0 must be at least 1"),
        ("--shape 8 8 8 --dtype fp4", "invalid choice: 'fp4'"),
        ("--shape 8 8 8 --dtype w9a2", "uint1 to uint7, int1 to int7, uint8, w1a1 to w7a8"),
        ("--shape 8 8 8 --out-dtype int1", "only integer operands can give an integer result"),
        ("large --dtype bf16", "describe a --shape"),
        ("--json no/such/folder.json", "a folder that exists"),
    ],
)
def test_bench_explains_bad_arguments(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *arguments.split()])
    assert message in capsys.readouterr().err


def test_explain_needs_no_gpu():
    command = "-m tritongemm explain 4096 4096 4096 --dtype fp64 --arch sm_80 --all"
    done = run_python(*command.split(), TRITON_INTERPRET=None, CUDA_VISIBLE_DEVICES="")
    assert done.stdout.startswith("float64 4096x4096x4096 on sm_80")
    assert "mma.sync.m8n8k4" in done.stdout
    assert "\n  pointer 64x64x16 w4 s3\n" in done.stdout.partition("tuning space")[2]


def test_explain_takes_packed_types(capsys):
    command = "explain 4096 4096 4096 --dtype w1a4 --out-dtype uint4 --arch sm_90 --tile"
    assert main([*command.split(), "128x128x512 via planes"]) == 0
    report = capsys.readouterr().out
    assert report.startswith("uint4 by int1 4096x4096x4096 on sm_90")
    assert "a (uint4:n128), into planes: 8,388,608 bytes" in report
    assert "a=uint4:n128 b=int1:t128 out=uint4:n128" in report


def test_explain_completes_a_tile_or_refuses_it(capsys):
    command = ["explain", "4", "4", "4", "--dtype", "double", "--arch", "sm_90", "--tile"]
    assert main([*command, "128x128x16"]) == 0
    assert "mma_sync 128x128x16 w8 s3" in capsys.readouterr().out
    for tile, message in {
        "128x128x8": "block_k is 8",
        "128x128x16 w4": "256 registers",
        "128x128": "is no tile like",
    }.items():
        with pytest.raises(SystemExit, match="2"):
            main([*command, tile])
        assert message in capsys.readouterr().err


def test_a_ratio_is_against_the_fastest_peer():
    peers = {"torch": 9.0, "torch.compile": 3.0}
    rows = [Measurement(Case("fp16", 8, 8, 8), "tile", 0.5, ours, peers) for ours in (1.5, 6.0)]
    written = json.loads(bench.to_json({"gpu": "any"}, {"odd": rows}))
    assert [row["ratio"] for row in written["results"]] == [2.0, 0.5]
    assert bench.table("odd", rows).caption == "geometric mean 1.000, worst 0.500"


@pytest.mark.gpu
def test_bench_times_a_case_of_ones_own(tmp_path, capsys):
    file = tmp_path / "results.json"
    arguments = "bench --shape 5 256 512 --dtype bfloat16 int8 w1a2 --layout nt --json"
    assert main([*arguments.split(), str(file)]) == 0
    assert "bf16 5x256x512 nt" in capsys.readouterr().out
    rows = json.loads(file.read_text())["results"]
    assert [list(row["peers"]) for row in rows] == [["torch"], ["cublasGemmEx"], ["cublasGemmEx"]]
