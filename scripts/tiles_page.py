"""Rewrite the generated parts of docs/tiles.md from the rules. Needs no GPU."""

import dataclasses
import functools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from tritongemm.autotune import rules
from tritongemm.bench.cases import Case
from tritongemm.core.hardware import GPUS, MMA_SYNC
from tritongemm.core.problem import Problem
from tritongemm.core.tile_config import TileConfig, parse_tile
from tritongemm.kernels.dispatch import candidates, routes, whole_gemm
from tritongemm.kernels.dispatch.registry import SPECS
from tritongemm.ops.explain.lookup import problem_of

PAGE = Path(__file__).parents[1] / "docs/tiles.md"
COMMON_TILES = {
    "fp64": ("32x32x16 w4", "64x64x16 w4", "128x128x8 w8", "128x128x16 w4", "128x128x16 w8"),
    "fp16": ("16x64x128 w4", "128x128x64 w8", "128x256x64 w8", "192x192x64 w8", "256x256x64 w8"),
    "int8": ("64x64x16 w4", "128x128x128 w8", "128x256x256 w8"),
}


def large(kind: str, arch: str = "sm_90") -> Problem:
    case = Case(kind, 4096, 4096, 4096, "nt")
    return problem_of(*case.operands("meta"), arch=arch, **case.options)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [" | ".join(map(str, row)) for row in (header, ["---"] * len(header), *rows)]
    return "\n".join(f"| {line} |" for line in lines)


def rule_table() -> str:
    return table(("rule", "what it asks"), [(rule.name, rule.statement) for rule in rules.RULES])


def gpu_table() -> str:
    rows = []
    for gpu in GPUS.values():
        half, double = (large(kind).a.bits for kind in ("fp16", "fp64"))
        fp64 = gpu.fp64_mma.spell(double) if gpu.fp64_mma else "none"
        sizes = (f"{count:,}" for count in (gpu.shared_bytes, gpu.registers))
        rows.append((gpu.name, *sizes, (gpu.group_mma or MMA_SYNC).spell(half), fp64))
    return table(("GPU", "shared bytes", "registers", "fp16 instruction", "fp64 instruction"), rows)


def kernel_table() -> str:
    fields, rows = ("block_m", "block_n", "block_k", "num_warps", "num_stages"), []
    for name, spec in SPECS.items():
        problem = next(filter(spec.can_implement, map(large, ("fp16", "fp64", "int4-fp16"))))
        path = "widen" if problem.is_weight_only else None
        needs = whole_gemm.resource_needs(problem, TileConfig(128, 128, 64, loop=name, path=path))
        ranges = ("{} to {}".format(*getattr(needs, field)) for field in fields)
        rows.append((f"`{name}`", spec.requirements, *ranges))
    return table(("kernel", "needs", *(f"`{field}`" for field in fields)), rows)


def verdict(problem: Problem, tile: TileConfig) -> str:
    tile = dataclasses.replace(tile, loop=routes.choose_kernels(problem)[0], num_stages=8)
    if fitted := rules.deepest(tile, functools.partial(candidates.is_legal, problem)):
        return f"{fitted.num_stages}"
    fault, *_ = whole_gemm.broken_rules(problem, dataclasses.replace(tile, num_stages=2))
    return f"*{fault.partition(':')[0]}*"


def verdict_table() -> str:
    names = [gpu.name for gpu in GPUS.values()]
    rows = [
        (kind, text, *(verdict(large(kind, name), parse_tile(text)) for name in names))
        for kind, texts in COMMON_TILES.items()
        for text in texts
    ]
    return table(("type", "tile", *names), rows)


def refusal() -> str:
    try:
        candidates.with_route(large("fp64"), TileConfig(128, 128, 8))
    except ValueError as error:
        return f"```text\nValueError: {error}\n```"
    raise AssertionError("the page's example of an illegal tile is legal")


def filled(page: str) -> str:
    parts = {f.__name__: f for f in (rule_table, gpu_table, kernel_table, verdict_table, refusal)}
    return re.sub(
        r"(?s)(<!-- (\w+) -->\n).*?(<!-- end -->)",
        lambda found: f"{found[1]}{parts[found[2]]()}\n{found[3]}",
        page,
    )


if __name__ == "__main__":
    PAGE.write_text(filled(PAGE.read_text()))
