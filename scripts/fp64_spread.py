"""Emulated float64's error and speed against the spread of exponents, as docs/fp64.md plots them.

`measure` needs a GPU, and `draw` the `plots` extra.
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
from tritongemm.testing import accuracy

SIDE, SAMPLED_LINES = 8192, 16
SPREADS = (0, 2, 4, 6, 8, 12, 20, 32, 64, 200)
ENTRIES = "each entry times up to 2^±s"
KINDS = (ENTRIES, "A·D times D⁻¹·B, with D within 2^±s")
CONTENDERS = ("torch.matmul", 'precision="emulated"', "14 moduli, with no guard")

emulated = functools.partial(tg.matmul, precision="emulated")


def operands(kind: str, spread: int) -> tuple[torch.Tensor, torch.Tensor]:
    a, b = torch.randn(2, SIDE, SIDE, dtype=torch.float64, device="cuda")
    powers = torch.randint(-spread, spread + 1, (2, SIDE, SIDE), device="cuda").double().exp2()
    if kind == ENTRIES:
        return a * powers[0], b * powers[1]
    return a * powers[0, :1], b / powers[0, :1].T


def moduli_taken(a: torch.Tensor, b: torch.Tensor) -> int | None:
    with mock.patch.object(moduli, "count_needed", wraps=moduli.count_needed) as guard:
        emulated(a, b)
    count = moduli.count_needed(*guard.call_args.args)
    return count if count and count <= tg.explain(a, b, precision="emulated").most_moduli else None


def largest_errors(results: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> list[float]:
    return accuracy.bound_ratios(results, a, b).amax((1, 2)).tolist()


def measure() -> dict[str, Any]:
    torch.manual_seed(0)
    points, samples, some = [], [], slice(None, None, SIDE // SAMPLED_LINES)
    for kind in KINDS:
        for spread in SPREADS:
            a, b = operands(kind, spread)
            results = [a @ b, emulated(a, b)]
            with mock.patch.object(moduli, "count_needed", return_value=moduli.FEWEST):
                results.append(emulated(a, b))
            sample = torch.stack([result[some, some] for result in results]), a[some], b[:, some]
            samples.append([x.cpu() for x in sample])
            calls = {
                "torch": [functools.partial(torch.matmul, a, b)],
                "ours": [functools.partial(emulated, a, b)],
            }
            times = timing.time_plain_calls(calls, timing.ROUNDS)
            point = {"kind": kind, "spread": spread, "moduli": moduli_taken(a, b)}
            points.append(point | {"ratio": times["torch"] / times["ours"]})
    with ProcessPoolExecutor() as pool:  # exact arithmetic takes seconds for each point
        errors = pool.map(largest_errors, *zip(*samples, strict=True))
        points = [point | {"errors": x} for point, x in zip(points, errors, strict=True)]
    return {"gpu": torch.cuda.get_device_name(), "side": SIDE, "points": points}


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
    figure.suptitle("Cubes of {side} on an {gpu}".format_map(report))
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(picture)


if __name__ == "__main__":
    os.environ["TRITONGEMM_BACKGROUND_COMPILE"] = "0"  # so that the best kernels are timed
    parser = argparse.ArgumentParser(description=__doc__)
    steps = parser.add_subparsers(dest="step", required=True)
    steps.add_parser("measure").add_argument("results", type=Path, help="a JSON file to write")
    drawing = steps.add_parser("draw")
    drawing.add_argument("results", type=Path)
    drawing.add_argument("picture", type=Path, help="a .png, .svg or .pdf file to write")
    given = parser.parse_args()
    if given.step == "measure" and not torch.cuda.is_available():
        parser.error("measuring needs a GPU")
    try:
        if given.step == "measure":
            given.results.write_text(json.dumps(measure()))
        else:
            draw(json.loads(given.results.read_bytes()), given.picture)
    except (OSError, json.JSONDecodeError) as error:
        parser.error(str(error))
