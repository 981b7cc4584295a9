"""Say which kernel and tile a GEMM would run, and why."""

import argparse
import dataclasses
import re

from tritongemm.bench.cases import Case
from tritongemm.cli import options
from tritongemm.core.problem import Problem
from tritongemm.core.tile_config import TileConfig, parse_tile
from tritongemm.kernels.dispatch import candidates
from tritongemm.ops.explain.api import explain, tile_configs
from tritongemm.ops.explain.lookup import problem_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    for name in "MNK":
        add(name, type=options.size)
    options.add_kinds(parser, out_dtype=True)
    add("--arch", default="native", help="such as sm_80, which needs no GPU; by default this GPU")
    add("--tile", help="check a tile: 128x128x64, or in full 'tma 128x128x64 w8 s4 split 2'")
    add("--all", action="store_true", help="also list the tuning space, likeliest first")


def _completed(problem: Problem, text: str) -> TileConfig:
    """Warps and stages that the text leaves out are chosen to fit."""
    tile = parse_tile(text)
    nearest = candidates.nearest_legal(problem, tile)
    letters = {"num_warps": "w", "num_stages": "s"}
    left_out = [name for name, s in letters.items() if not re.search(rf"\s{s}\d", text.lower())]
    return dataclasses.replace(tile, **{name: getattr(nearest, name) for name in left_out})


def _report(case: Case, arguments: argparse.Namespace) -> str:
    if case.total_bytes >= 2**62:
        raise ValueError(f"{case} is larger than any memory")
    a, b = case.operands("meta")
    given = {"arch": arguments.arch, **case.options}
    problem = problem_of(a, b, **given)
    assert problem, "no size is 0"
    tile = _completed(problem, arguments.tile) if arguments.tile else None
    lines = [str(explain(a, b, config=tile, **given))]
    if arguments.all:
        lines += ["The tuning space:", *(f"  {each}" for each in tile_configs(a, b, **given))]
    return "\n".join(lines)


def run(arguments: argparse.Namespace) -> int:
    for case in options.cases(arguments, arguments.M, arguments.N, arguments.K):
        try:
            print(_report(case, arguments))
        except (TypeError, ValueError) as error:
            arguments.parser.exit(2, f"{error}\n")
    return 0
