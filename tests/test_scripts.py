import pytest

from tests.support import ROOT, run_python
from tritongemm.cli import bench
from tritongemm.cli.cases import Case
from tritongemm.cli.measure import Measurement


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
    assert "cannot draw" in run_python(ROOT / "scripts/plot.py", picture, picture).stderr


@pytest.mark.gpu
def test_the_sweep_marks_the_shortlist():
    done = run_python(ROOT / "tune/sweep.py", 16, 16, 256, "--dtype", "fp32")
    assert done.returncode == 0, done.stderr
    assert "yes" in done.stdout
    assert "WRONG" not in done.stdout
