"""Time every tile of one product, to see whether the cost model shortlists the fastest."""

import argparse
import functools

import torch
from rich.console import Console
from rich.table import Table

import tritongemm as tg
from tritongemm import reference
from tritongemm.cli import timing
from tritongemm.cli.bench import size
from tritongemm.cli.cases import LAYOUTS, TYPES, Case
from tritongemm.cli.measure import input_sets
from tritongemm.ops import dispatch
from tritongemm.ops.dense import make_plan


def sweep(case: Case) -> Table:
    inputs = input_sets(case)
    a, b = inputs[0]
    problem = make_plan((a, b, None, None, None, None), precision=case.precision).problem
    assert problem, "no size is 0"
    estimates, shortlist = dispatch.estimates(problem), dispatch.candidates(problem)
    contenders, right = {}, {}
    for tile in estimates:
        product = functools.partial(tg.matmul, precision=case.precision, config=tile)
        right[tile] = reference.error_ratio(product(a, b), a, b, precision=case.precision) <= 1
        contenders[str(tile)] = [functools.partial(product, *operands) for operands in inputs]
    times = timing.race(contenders, timing.ROUNDS)

    table = Table("tile", "µs", "model's clocks", "shortlisted", "check", title=str(case))
    for tile in sorted(estimates, key=lambda tile: times[str(tile)]):
        figures = f"{times[str(tile)]:.1f}", f"{estimates[tile]:,.0f}"
        marks = "yes" if tile in shortlist else "", "ok" if right[tile] else "[red]WRONG"
        table.add_row(str(tile), *figures, *marks)
    return table


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "MNK":
        parser.add_argument(name, type=size)
    parser.add_argument("--dtype", choices=TYPES, default="fp16")
    parser.add_argument("--layout", choices=LAYOUTS, default="nn")
    given = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("timing needs an NVIDIA GPU")
    with (console := Console()).status("compiling and timing"):
        console.print(sweep(Case(given.dtype, given.M, given.N, given.K, given.layout)))
