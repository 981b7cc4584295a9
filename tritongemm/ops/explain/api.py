"""`explain` and `tile_configs`: what a GEMM would run, without running it."""

import dataclasses
from typing import Any

import torch

from tritongemm.autotune import cache
from tritongemm.autotune.hooks import Source
from tritongemm.autotune.keys import layout_word
from tritongemm.autotune.selector import Choice
from tritongemm.core import moduli
from tritongemm.core.dtypes import COMPLEX_DTYPES, type_name
from tritongemm.core.layout import Layout
from tritongemm.core.problem import Problem
from tritongemm.core.tile_config import TileConfig
from tritongemm.kernels.convert import normalize_scales
from tritongemm.kernels.dispatch import whole_gemm
from tritongemm.kernels.dispatch.spaces import SELECTOR
from tritongemm.ops.common.tensor_info import Operand
from tritongemm.ops.dense.emulation import Emulation
from tritongemm.ops.explain.lookup import find_gemm, problem_of


@dataclasses.dataclass(frozen=True)
class Plan:
    """What `explain` returns. It prints as a short report.

    Attributes:
        kernel: the kernel's name; `"none"` for an empty result, which has no `config`.
        config: the tile, ready to pass as `config=`. For packed operands it has their `path`.
        instruction: the PTX instruction that multiplies.
        source: `"user"` (the user's cache, or `config=`), `"shipped"`, `"model"` or `"timed"`
            (by this process).
        copies: the copies that each call makes, in words.
        most_moduli: unless 0, the product is emulated if its data needs no more moduli than
            these. The other attributes describe the native kernel, which runs otherwise.

    Example:
        >>> x = torch.empty(4096, 4096, dtype=torch.int8, device="meta")
        >>> plan = tg.explain(x, x.T, arch="sm_80")
        >>> plan.kernel, plan.instruction, plan.copies
        ('pointer', 'mma.sync.m16n8k32', ())
    """

    kernel: str
    config: TileConfig | None
    instruction: str
    source: Source
    copies: tuple[str, ...] = ()
    most_moduli: int = 0
    _report: str = dataclasses.field(default="The result is empty, so nothing runs.", compare=False)

    def __repr__(self) -> str:
        return self._report


def _copy_form(target: Layout, along_k: str, across_k: str) -> str:
    if target.packing:
        return str(target.packing.order)
    return f"aligned {along_k if target.column_stride == 1 else across_k}"


def _new_type(source: Layout, target: Layout) -> str:
    changed = source.dtype != target.dtype and not target.packing
    return f" of {type_name(target.dtype)}" if changed else ""


def _copies(problem: Problem, tile: TileConfig) -> list[str]:
    if normalize_scales.is_needed(problem):
        return [
            "b_scale, into float16's range",
            *_copies(normalize_scales.normalized(problem), tile),
        ]
    read = whole_gemm.as_read(problem, tile)
    operands = [
        (f"a ({layout_word(problem.a)})", problem.a, read.a, ("rows", "columns")),
        (f"b ({layout_word(problem.b.transposed)})", problem.b, read.b, ("columns", "rows")),
    ]
    sources, targets = problem.inputs, read.inputs
    for name in ("a_scale", "b_scale", "b_zero"):
        if name in targets:
            operands.append((name, sources[name], targets[name], ("columns", "rows")))
    return [
        f"{name}, into {_copy_form(target, *lines)}"
        f"{_new_type(source, target)}: "
        f"{target.count_bytes(problem.batch):,} bytes"
        for name, source, target, lines in operands
        if source.values != target.values
    ]


def _path(problem: Problem, tile: TileConfig) -> dict[str, str]:
    meanings = {
        "planes": f"{problem.a.bits} by {problem.b.bits} bits, as 1-bit products",
        "int4": "4-bit products",
        "widen": "int8 products, of values that are widened in registers",
        "int8": "int8 products, of values that are copied first",
        "float": "float products, of weights that are dequantized first",
    }
    if problem.is_weight_only:
        meanings["widen"] = "float products, of weights that are dequantized in registers"
    return {"path": f"{tile.path}: {meanings[tile.path]}"} if tile.path else {}


def _emulation(dtype: torch.dtype, most_moduli: int) -> str:
    if not most_moduli:
        return "none: the product is too small to gain, or must be batch-invariant"
    return (
        f"{moduli.FORMATS[dtype].fewest} to {most_moduli} int8 products, if each call's data keeps "
        "the error bound with so few; otherwise the kernel below"
    )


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
    b: Operand | None = None,
    c: torch.Tensor | None = None,
    *,
    arch: str | None = None,
    **arguments: Any,
) -> Plan:
    """What `gemm(a, b, c, **arguments)` would run, and why. Nothing is compiled or timed.

    With any argument that only `gather_scatter_gemm` or `gather_k_gemm` has, the call is theirs.
    With `of=syrk`, `of=conv2d`, `of=binary_scores`, `of=binary_topk` or `of=binary_range`, it is
    that function's.

    Args:
        arch: such as `"sm_80"`, for a typical card of that architecture, or `"native"` for the
            current GPU. The tensors may then be on any device, `"meta"` too.

    Example:
        >>> x = torch.empty(4096, 4096, dtype=torch.float16, device="meta")
        >>> tg.explain(x, x.T, arch="sm_90")
        float16 4096x4096x4096 on sm_90 with 132 SMs
          kernel       wgmma
          ...
    """
    tuned, copies = find_gemm(a, b, c, arch=arch, **arguments)
    if (problem := tuned.problem) is None:
        return Plan("none", None, "none", "model")
    tile, source, _ = choice = tuned.choice()
    gpu, needs = problem.gpu, whole_gemm.resource_needs(problem, tile)
    copies += _copies(problem, tile)
    splits = whole_gemm.with_required_splits(problem, tile).split_k
    tiles = problem.count_tiles(tile.height, tile.width, tile.cluster, tile.cluster_n) * splits
    split = f", then a sum of {splits} K splits" if splits > 1 else ""
    most_moduli = tuned.most_moduli if isinstance(tuned, Emulation) else 0
    asked = arguments.get("precision") == "emulated"
    lines = {
        **({"emulation": _emulation(problem.a.dtype, most_moduli)} if asked else {}),
        "kernel": f"{tile.loop}{split}",
        **_path(problem, tile),
        "tile": f"{tile}: {tiles:,} of them, {tiles / gpu.sm_count:.2f} for each SM",
        "instruction": needs.instruction,
        "copies": "; ".join(copies) or "none",
        "source": f"{source}: {_origin(problem, choice, arguments.get('config') is not None)}",
        "key": SELECTOR.key(problem),
    }
    second = a if problem.triangle or b is None else b
    types = " by ".join(dict.fromkeys([type_name(a.dtype), type_name(second.dtype)]))
    types += f", as {type_name(problem.a.dtype)}" * (a.dtype in COMPLEX_DTYPES)
    sizes = f"{types} {problem.m}x{problem.n}x{problem.k}"
    report = f"{sizes} on {gpu.name} with {gpu.sm_count} SMs"
    report += "".join(f"\n  {name:<12} {text}" for name, text in lines.items())
    return Plan(str(tile.loop), tile, needs.instruction, source, tuple(copies), most_moduli, report)


def tile_configs(
    a: Operand,
    b: Operand | None = None,
    c: torch.Tensor | None = None,
    *,
    arch: str | None = None,
    **arguments: Any,
) -> list[TileConfig]:
    """The tuning space for these operands, likeliest first. Takes the arguments of `explain`.

    Example:
        >>> a = torch.ones(8, 8, dtype=torch.float16, device="cuda")
        >>> [tg.matmul(a, a, config=tile)[0, 0].item() for tile in tg.tile_configs(a, a)[:2]]
        [8.0, 8.0]
    """
    problem = problem_of(a, b, c=c, arch=arch, **arguments)
    return SELECTOR.whole_space(problem) if problem else []
