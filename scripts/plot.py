"""Draw the ratios in a file from `tritongemm bench --json`. Needs the `plots` extra."""

import argparse
import itertools
import json
import operator
import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure


def draw(report: dict[str, Any], by_group: bool) -> Figure:
    cases = [case for case in report["results"] if case["ratio"]]
    if by_group:
        groups = itertools.groupby(cases, operator.itemgetter("group"))
        rows = [(name, [case["ratio"] for case in group]) for name, group in groups]
    else:
        rows = [(case["name"], [case["ratio"]]) for case in cases]
    ratios = [statistics.geometric_mean(each) for _, each in rows]
    figure = Figure(figsize=(8, 1.2 + 0.22 * len(rows)), layout="constrained")
    axes = figure.subplots()
    axes.barh(
        range(len(rows)),
        [ratio - 1 for ratio in ratios],
        left=1,
        color=["tab:blue" if ratio >= 1 else "tab:orange" for ratio in ratios],
        tick_label=[name for name, _ in rows],
    )
    for place, (ratio, (_, each)) in enumerate(zip(ratios, rows, strict=True)):
        if by_group:
            axes.plot(each, [place] * len(each), "k.", markersize=3)
        label = f"{ratio:.2f}"
        axes.annotate(
            label, (max(1, *each), place), (4, 0), textcoords="offset points", va="center"
        )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="the fastest peer's time over ours", ylim=(len(rows), -1), xmargin=0.15)
    axes.set_title("{gpu}, torch {torch}, Triton {triton}".format_map(report))
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path, help="a .png, .svg or .pdf file to write")
    parser.add_argument(
        "--groups",
        action="store_true",
        help="a bar for each group's geometric mean, and a dot for each case",
    )
    given = parser.parse_args()
    try:
        draw(json.loads(given.results.read_bytes()), given.groups).savefig(given.picture)
    except OSError as error:
        parser.error(str(error))
    except (KeyError, TypeError, ValueError) as error:
        parser.error(f"cannot draw {given.results} as {given.picture}: {error!r}")
