"""`explain` and `tile_configs`: what a product would run, without running it."""

import dataclasses
from typing import Any

import torch

from tritongemm.hardware import gpu_named
from tritongemm.kernels import product
from tritongemm.ops import dispatch
from tritongemm.ops.call import Call, Options, Tensors, call_for
from tritongemm.ops.checks import Operand
from tritongemm.problem import Layout, Problem, type_name
from tritongemm.tuning import cache
from tritongemm.tuning.keys import layout_word
from tritongemm.tuning.tile import TileConfig
from tritongemm.tuning.tuner import Choice, Source


@dataclasses.dataclass(frozen=True)
class Plan:
    """What `explain` returns. It prints as a short report.

    Attributes:
        kernel: the main loop; `"none"` for an empty result, which has no `config`.
        config: the tile, ready to pass as `config=`. For packed operands it has their `path`.
        instruction: the PTX instruction that multiplies.
        source: `"user"` (the user's cache, or `config=`), `"shipped"`, `"model"` or `"timed"`
            (by this process).
        copies: the copies that each call makes, in words.
    """

    kernel: str
    config: TileConfig | None
    instruction: str
    source: Source
    copies: tuple[str, ...] = ()
    _report: str = dataclasses.field(default="The result is empty, so nothing runs.", compare=False)

    def __repr__(self) -> str:
        return self._report


def _final_call(given: Tensors, options: Options, arch: str | None) -> tuple[Call, list[str]]:
    """The call that reaches a kernel, and the copies that lead to it."""
    call = call_for(given, options) if arch is None else Call(given, options, gpu_named(arch))
    if not call.staged:
        return call, []
    copies = [f"{name}, into plain values of a type that kernels take" for name in call.staged]
    return _final_call(*call.stage(given, options), arch)[0], copies


def _describe(
    a: Operand,
    b: Operand,
    c: torch.Tensor | None = None,
    *,
    arch: str | None = None,
    a_scale: torch.Tensor | None = None,
    b_scale: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    **options: Any,
) -> tuple[Call, list[str]]:
    if unknown := options.keys() - Options._fields:
        raise TypeError(f"unexpected argument {min(unknown)!r}; pass those of gemm, and arch")
    return _final_call((a, b, a_scale, b_scale, bias, c, out), Options(**options), arch)


def problem_of(a: Operand, b: Operand, **arguments: Any) -> Problem | None:
    return _describe(a, b, **arguments)[0].problem


def _copy_form(target: Layout, along_k: str, across_k: str) -> str:
    if target.packing:
        return str(target.packing.order)
    return f"aligned {along_k if target.column_stride == 1 else across_k}"


def _copies(problem: Problem, tile: TileConfig) -> list[str]:
    taken = product.as_taken(problem, tile)
    operands = (
        (f"a ({layout_word(problem.a)})", problem.a, taken.a, ("rows", "columns")),
        (f"b ({layout_word(problem.b.transposed)})", problem.b, taken.b, ("columns", "rows")),
    )
    return [
        f"{name}, into {_copy_form(target, *lines)}"
        f"{' of int8' if source.packing and not target.packing else ''}: "
        f"{target.count_bytes(problem.batch):,} bytes"
        for name, source, target, lines in operands
        if source != target
    ]


def _path(problem: Problem, tile: TileConfig) -> dict[str, str]:
    meanings = {
        "planes": f"{problem.a.bits} by {problem.b.bits} bits, as 1-bit products",
        "int4": "4-bit products",
        "widen": "int8 products, of values that are widened in registers",
        "int8": "int8 products, of values that are copied first",
    }
    return {"path": f"{tile.path}: {meanings[tile.path]}"} if tile.path else {}


def _origin(problem: Problem, choice: Choice, forced: bool) -> str:
    if forced:
        return "the tile that you gave"
    if choice.to_time:
        return f"the cost model's guess; the first call times {len(choice.to_time)} tiles"
    return {
        "user": f"the tune cache, {cache.tile_file(cache.user_folder(), problem.gpu).path}",
        "shipped": "the table that comes with tritongemm",
        "model": "the cost model; nothing is timed",
        "timed": "the fastest when this process timed it",
    }[choice.source]


def explain(
    a: Operand,
    b: Operand,
    c: torch.Tensor | None = None,
    *,
    arch: str | None = None,
    **arguments: Any,
) -> Plan:
    """What `gemm(a, b, c, **arguments)` would run, and why. Nothing is compiled or timed.

    Args:
        arch: such as `"sm_80"`, for a typical card of that architecture, or `"native"` for the
            current GPU. The tensors may then be on any device, `"meta"` too.

    Example:
        >>> print(tg.explain(x, weight.T))
    """
    call, copies = _describe(a, b, c, arch=arch, **arguments)
    if (problem := call.problem) is None:
        return Plan("none", None, "none", "model")
    tile, source, _ = choice = call.choice()
    gpu, demands = problem.gpu, product.demands(problem, tile)
    copies += _copies(problem, tile)
    tiles = problem.count_tiles(tile.height, tile.width) * tile.split_k
    split = f", then a sum of {tile.split_k} spans of K" if tile.split_k > 1 else ""
    lines = {
        "kernel": f"{tile.loop}{split}",
        **_path(problem, tile),
        "tile": f"{tile}: {tiles:,} of them, {tiles / gpu.sm_count:.2f} for each SM",
        "instruction": demands.instruction,
        "copies": "; ".join(copies) or "none",
        "source": f"{source}: {_origin(problem, choice, arguments.get('config') is not None)}",
        "key": dispatch.tuner.key(problem),
    }
    types = " by ".join(dict.fromkeys([type_name(a.dtype), type_name(b.dtype)]))
    sizes = f"{types} {problem.m}x{problem.n}x{problem.k}"
    report = f"{sizes} on {gpu.name} with {gpu.sm_count} SMs"
    report += "".join(f"\n  {name:<12} {text}" for name, text in lines.items())
    return Plan(str(tile.loop), tile, demands.instruction, source, tuple(copies), report)


def tile_configs(
    a: Operand,
    b: Operand,
    c: torch.Tensor | None = None,
    *,
    arch: str | None = None,
    **arguments: Any,
) -> list[TileConfig]:
    """The tuning space for these operands, likeliest first. Takes the arguments of `explain`.

    Example:
        >>> for tile in tg.tile_configs(a, b):
        ...     tg.matmul(a, b, config=tile)
    """
    problem = problem_of(a, b, c=c, arch=arch, **arguments)
    return dispatch.tuner.whole_space(problem) if problem else []
