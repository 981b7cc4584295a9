"""Fit the Hopper kernel's cost model to files from `tritongemm tune --json`. Needs scipy.

It prints the constants for `tritongemm/autotune/wgmma_model.py`. The loss is what the model's first
choices lose to the fastest tiles, plus the squared error that keeps its estimates in scale.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize

from tritongemm.autotune import wgmma_model
from tritongemm.autotune.wgmma_model import Costs, Tiles, Work
from tritongemm.bench.cases import Case
from tritongemm.core.tile_config import parse_tile
from tritongemm.kernels.dispatch import whole_gemm
from tritongemm.kernels.gemm.sm90_wgmma.tile_space import describe
from tritongemm.ops.explain.lookup import problem_of

CLOCKS_IN_A_MICROSECOND = 1755
SOFTNESS = 0.012  # tiles with estimates this close share the choice, which makes the loss smooth


class Timings(NamedTuple):
    tiles: Tiles
    work: Work
    clocks: Any
    gemm: Any  # the number of each tile's GEMM


def _rows(records: list[dict[str, Any]]) -> Iterator[tuple[float, ...]]:
    for number, record in enumerate(records):
        case = Case(**record["case"])
        problem = problem_of(*case.operands("meta"), arch="sm_90", **case.options)
        assert problem
        for text, microseconds in record["microseconds"].items():
            tile = parse_tile(text)
            is_modelled = tile.loop == "wgmma" and tile.teams == 1 and problem.is_plain
            if is_modelled and whole_gemm.as_read(problem, tile) == problem:
                tiles, second = describe(problem, tile), whole_gemm.needs_reduction(problem, tile)
                work = wgmma_model.count_work(problem, tiles, second)
                yield *tiles, *work, microseconds * CLOCKS_IN_A_MICROSECOND, number


def read(paths: list[Path]) -> Timings:
    records = [record for path in paths for record in json.loads(path.read_bytes())]
    *fields, clocks, numbers = np.array([*_rows(records)], dtype=np.float64).T
    count, (_, gemm) = len(Tiles._fields), np.unique(numbers, return_inverse=True)
    return Timings(Tiles(*fields[:count]), Work(*fields[count:]), clocks, gemm)


def errors(timings: Timings, costs: Costs, softness: float) -> tuple[Any, Any]:
    """In logarithms: what each GEMM's choice loses, and each estimate's error."""
    gemm, starts = timings.gemm, np.unique(timings.gemm, return_index=True)[1]
    estimated = np.log(wgmma_model.clocks(timings.tiles, timings.work, costs))
    measured = np.log(timings.clocks)
    chosen = np.exp((np.minimum.reduceat(estimated, starts)[gemm] - estimated) / softness)
    lost = measured - np.minimum.reduceat(measured, starts)[gemm]
    return np.bincount(gemm, chosen * lost) / np.bincount(gemm, chosen), estimated - measured


def fit(timings: Timings) -> Costs:
    start = np.log(wgmma_model.COSTS)

    def loss(logarithms: Any) -> float:
        lost, error = errors(timings, Costs(*np.exp(logarithms)), SOFTNESS)
        drift = np.sum((logarithms - start) ** 2)
        return 100 * (np.mean(lost + 4 * lost**2) + 2 * np.mean(error**2) + drift / 2500)

    return Costs(*np.exp(minimize(loss, start, method="L-BFGS-B").x))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    found = read(parser.parse_args().files)
    fitted = fit(found)
    print(*(f"{name}: float = {value:.3g}" for name, value in fitted._asdict().items()), sep="\n")
    for name, costs in (("now", wgmma_model.COSTS), ("fitted", fitted)):
        lost, _ = errors(found, costs, 1e-9)
        print(
            f"{name}: first choices lose {lost.mean():.1%} on average, and {lost.max():.1%} at most"
        )
