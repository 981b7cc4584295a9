"""Emulation's error and speed against the spread of exponents, as docs/emulation.md plots them.

`measure` needs a GPU, and takes float64 unless told otherwise. `draw` needs the `plots` extra.
"""

import argparse
import functools
import json
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import tritongemm as tg
from tritongemm.bench import timing
from tritongemm.core import moduli
from tritongemm.kernels.emulation import guard
from tritongemm.ops.dense.plan import DensePlan, Options, Tensors
from tritongemm.testing import accuracy

SIDE, SAMPLED_LINES = 8192, 16
SPREADS = {
    "float32": (0, 2, 4, 6, 8, 12, 16, 24, 32, 50),
    "float64": (0, 2, 4, 6, 8, 12, 20, 32, 64, 200),
}
ENTRIES = "each entry times up to 2^±s"
KINDS = (ENTRIES, "A·D times D⁻¹·B, with D within 2^±s")
CONTENDERS = ("torch.matmul", 'precision="emulated"', "the fewest moduli, with no guard")

emulated = functools.partial(tg.matmul, precision="emulated")


def operands(dtype: torch.dtype, kind: str, spread: int) -> tuple[torch.Tensor, torch.Tensor]:
    a, b = torch.randn(2, SIDE, SIDE, dtype=dtype, device="cuda")
    powers = torch.randint(-spread, spread + 1, (2, SIDE, SIDE), device="cuda").to(dtype).exp2()
    if kind == ENTRIES:
        return a * powers[0], b * powers[1]
    return a * powers[0, :1], b / powers[0, :1].T


def watched(a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, int | None]:
    """The emulated product and its count of moduli. A plan of its own lets us see the verdict."""
    tensors, options = Tensors(a, b), Options(precision="emulated")
    with mock.patch.object(guard, "Verdict", wraps=guard.Verdict) as verdict:
        result = DensePlan(tensors, options).launch(tensors, 1.0, 0.0)
    return result, verdict.call_args.kwargs["moduli"].item() or None


def largest_errors(results: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> list[float]:
    return accuracy.bound_ratios(results, a, b).amax((1, 2)).tolist()


def measure(name: str) -> dict[str, Any]:
    torch.manual_seed(0)
    points, samples, some = [], [], slice(None, None, SIDE // SAMPLED_LINES)
    for kind in KINDS:
        for spread in SPREADS[name]:
            a, b = operands(getattr(torch, name), kind, spread)
            guarded, count = watched(a, b)
            with mock.patch.object(moduli, "threshold", return_value=0.0):
                results = [a @ b, guarded, watched(a, b)[0]]
            sample = torch.stack([result[some, some] for result in results]), a[some], b[:, some]
            samples.append([x.cpu() for x in sample])
            calls = {
                "torch": [functools.partial(torch.matmul, a, b)],
                "ours": [functools.partial(emulated, a, b)],
            }
            times = timing.time_plain_calls(calls, timing.ROUNDS)
            point = {"kind": kind, "spread": spread, "moduli": count}
            points.append(point | {"ratio": times["torch"] / times["ours"]})
    with ProcessPoolExecutor() as pool:  # exact arithmetic takes seconds for each point
        errors = pool.map(largest_errors, *zip(*samples, strict=True))
        points = [point | {"errors": x} for point, x in zip(points, errors, strict=True)]
    return {"gpu": torch.cuda.get_device_name(), "dtype": name, "side": SIDE, "points": points}


def draw(report: dict[str, Any], picture: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 5.5), layout="constrained")
    grid = figure.subplots(2, len(KINDS), sharex="col", sharey="row")
    for kind, (error, speed) in zip(KINDS, grid.T, strict=True):
        points = [point for point in report["points"] if point["kind"] == kind]
        spreads = [str(point["spread"]) for point in points]
        for i, (name, style) in enumerate(zip(CONTENDERS, ("s-C7", "o-C0", "x:C3"), strict=True)):
            error.semilogy(spreads, [point["errors"][i] for point in points], style, label=name)
        bars = speed.bar(spreads, [point["ratio"] for point in points], color="C0")
        labels = [point["moduli"] or "native" for point in points]
        speed.bar_label(bars, labels, label_type="center", color="white", rotation=90)
        for axes in (error, speed):
            axes.axhline(1, color="black", linewidth=0.8)
        error.set_title(kind)
        speed.set_xlabel("s")
    grid[0, 0].set_ylabel("largest error over its bound")
    grid[0, 0].legend(loc="upper left")
    grid[1, 0].set_ylabel("torch's time over ours,\nwith the count of moduli")
    figure.suptitle("{dtype} cubes of {side} on an {gpu}".format_map(report))
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(picture)


if __name__ == "__main__":
    os.environ["TRITONGEMM_BACKGROUND_COMPILE"] = "0"  # so that the best kernels are timed
    parser = argparse.ArgumentParser(description=__doc__)
    steps = parser.add_subparsers(dest="step", required=True)
    measuring = steps.add_parser("measure")
    measuring.add_argument("results", type=Path, help="a JSON file to write")
    measuring.add_argument("--dtype", choices=SPREADS, default="float64")
    drawing = steps.add_parser("draw")
    drawing.add_argument("results", type=Path)
    drawing.add_argument("picture", type=Path, help="a .png, .svg or .pdf file to write")
    given = parser.parse_args()
    if given.step == "measure" and not torch.cuda.is_available():
        parser.error("measuring needs a GPU")
    try:
        if given.step == "measure":
            given.results.write_text(json.dumps(measure(given.dtype)))
        else:
            draw(json.loads(given.results.read_bytes()), given.picture)
    except (OSError, json.JSONDecodeError) as error:
        parser.error(str(error))
