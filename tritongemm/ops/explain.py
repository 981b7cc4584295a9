"""`explain` and `tile_configs`: what a product would run, without running it."""

import dataclasses
import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch

from tritongemm import moduli
from tritongemm.hardware import gpu_named
from tritongemm.kernels import product
from tritongemm.layout import Layout
from tritongemm.ops import binary, conv, index_checks, indexed_call, spaces
from tritongemm.ops.binary_call import BinaryCall
from tritongemm.ops.call import INPUTS, Call, Options
from tritongemm.ops.conv_call import ConvCall
from tritongemm.ops.emulation import Emulation
from tritongemm.ops.known import known_call
from tritongemm.ops.tensor_info import Operand
from tritongemm.ops.tuned import TunedProduct
from tritongemm.ops.type_rules import COMPLEX_DTYPES
from tritongemm.problem import Problem, type_name
from tritongemm.tuning import cache
from tritongemm.tuning.keys import layout_word
from tritongemm.tuning.tile import TileConfig
from tritongemm.tuning.tuner import Choice, Source

_ALONG_K = ("a_cols", "b_rows", "k_weights")
_ONLY_INDEXED = {*indexed_call.INDICES, "row_weights", "k_weights"}
_ONLY_INDEXED |= {"out_shape", "unique", "check_indices"}
_FOR_ROWS = [name for name in indexed_call.Given._fields if name not in _ALONG_K]
_OTHER_OPERATIONS: dict[Any, tuple[Any, Any, Any]] = {
    conv.conv2d: (ConvCall, conv.conv_call_for, conv.call_of),
    binary.binary_scores: (BinaryCall, binary.binary_call_for, binary.scores_call_of),
    binary.binary_topk: (BinaryCall, binary.binary_call_for, binary.topk_call_of),
}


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
        most_moduli: unless 0, a float64 product is emulated if its data needs no more moduli than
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


def _final_product(
    kind: Any, known: Any, given: Any, options: Any, arch: str | None
) -> tuple[TunedProduct | Emulation, list[str]]:
    """The product that reaches a kernel, and the copies that lead to it."""
    call = known(given, options) if arch is None else kind(given, options, gpu_named(arch))
    if call.is_meta:
        raise ValueError("a is on meta, which names no GPU; pass arch, such as 'sm_90' or 'native'")
    if not call.staged:
        return call.product, []
    copies = [
        f"{name}, into plain values of a type and layout that kernels take" for name in call.staged
    ]
    if getattr(call, "is_complex", False):
        copies = ["one operand, into a real matrix of twice its bytes"]
    given, options = call.stage(given, options)
    return _final_product(kind, known, given, options, arch)[0], copies


def _is_along_k(b: Any, given: Mapping[str, Any]) -> bool:
    one_matrix = "offsets" in given and getattr(b, "ndim", 0) == 2
    only_for_rows = given.keys() - {*_ALONG_K, "offsets", "out_dtype", "precision", "config"}
    return not only_for_rows and (one_matrix or not given.keys().isdisjoint(_ALONG_K))


def _describe_other(
    operation: Any, a: Operand, b: Operand, arch: str | None, named: Mapping[str, Any]
) -> tuple[TunedProduct | Emulation, list[str]]:
    if not any(operation is each for each in _OTHER_OPERATIONS):
        raise ValueError(
            f"of must be conv2d, binary_scores, binary_topk or None, got {operation!r}"
        )
    kind, known, call_of = _OTHER_OPERATIONS[operation]
    bound = inspect.signature(operation).bind(a, b, **named)
    bound.apply_defaults()
    given, options = call_of(**bound.arguments)
    return _final_product(kind, known, given, options, arch)


def _describe(
    a: Operand, b: Operand, c: torch.Tensor | None = None, *, arch: str | None = None, **named: Any
) -> tuple[TunedProduct | Emulation, list[str]]:
    named = {name: value for name, value in {"c": c, **named}.items() if value is not None}
    if "of" in named:
        return _describe_other(named.pop("of"), a, b, arch, named)
    if named.keys().isdisjoint(_ONLY_INDEXED):
        given: Any = (a, b, *(named.pop(name, None) for name in (*INPUTS[2:], "out")))
        kinds: Any = (Call, functools.partial(known_call, Call), Options)
    else:
        named.pop("check_indices", None)
        along_k = _is_along_k(b, named)
        names = indexed_call.Given._fields if along_k else _FOR_ROWS
        given = indexed_call.Given(a, b, **{x: named.pop(x) for x in names if x in named})
        named.update(along_k=along_k, out_shape=index_checks.as_shape(named.get("out_shape")))
        kinds = (indexed_call.IndexedCall, indexed_call.indexed_call_for, indexed_call.Options)
    kind, known, options = kinds
    if unknown := named.keys() - options._fields:
        raise TypeError(
            f"unexpected argument {min(unknown)!r}; pass those of gemm, gather_scatter_gemm or "
            "gather_k_gemm, and arch"
        )
    return _final_product(kind, known, given, options(**named), arch)


def problem_of(a: Operand, b: Operand, **arguments: Any) -> Problem | None:
    return _describe(a, b, **arguments)[0].problem


def _copy_form(target: Layout, along_k: str, across_k: str) -> str:
    if target.packing:
        return str(target.packing.order)
    return f"aligned {along_k if target.column_stride == 1 else across_k}"


def _new_type(source: Layout, target: Layout) -> str:
    changed = source.dtype != target.dtype and not target.packing
    return f" of {type_name(target.dtype)}" if changed else ""


def _copies(problem: Problem, tile: TileConfig) -> list[str]:
    taken = product.as_taken(problem, tile)
    operands = [
        (f"a ({layout_word(problem.a)})", problem.a, taken.a, ("rows", "columns")),
        (f"b ({layout_word(problem.b.transposed)})", problem.b, taken.b, ("columns", "rows")),
    ]
    terms = zip(("b_scale", "b_zero"), problem.read[2:], taken.read[2:], strict=True)
    operands += [(name, x, y, ("columns", "rows")) for name, x, y in terms if x and y]
    return [
        f"{name}, into {_copy_form(target, *lines)}"
        f"{_new_type(source, target)}: "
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
        "float": "float products, of weights that are decoded first",
    }
    if problem.decoding:
        meanings["widen"] = "float products, of weights that are decoded in registers"
    return {"path": f"{tile.path}: {meanings[tile.path]}"} if tile.path else {}


def _emulation(most_moduli: int) -> str:
    if not most_moduli:
        return "none: the product is too small to gain"
    return (
        f"{moduli.FEWEST} to {most_moduli} int8 products, if each call's data keeps the error "
        "bound with so few; otherwise, and in a CUDA graph, the kernel below"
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
    b: Operand,
    c: torch.Tensor | None = None,
    *,
    arch: str | None = None,
    **arguments: Any,
) -> Plan:
    """What `gemm(a, b, c, **arguments)` would run, and why. Nothing is compiled or timed.

    With any argument that only `gather_scatter_gemm` or `gather_k_gemm` has, the call is theirs.
    With `of=conv2d`, `of=binary_scores` or `of=binary_topk`, it is that function's.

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
    tuned, copies = _describe(a, b, c, arch=arch, **arguments)
    if (problem := tuned.problem) is None:
        return Plan("none", None, "none", "model")
    tile, source, _ = choice = tuned.choice()
    gpu, demands = problem.gpu, product.demands(problem, tile)
    copies += _copies(problem, tile)
    tiles = problem.count_tiles(tile.height, tile.width) * tile.split_k
    split = f", then a sum of {tile.split_k} spans of K" if tile.split_k > 1 else ""
    most_moduli = tuned.most_moduli if isinstance(tuned, Emulation) else 0
    asked = arguments.get("precision") == "emulated"
    lines = {
        **({"emulation": _emulation(most_moduli)} if asked else {}),
        "kernel": f"{tile.loop}{split}",
        **_path(problem, tile),
        "tile": f"{tile}: {tiles:,} of them, {tiles / gpu.sm_count:.2f} for each SM",
        "instruction": demands.instruction,
        "copies": "; ".join(copies) or "none",
        "source": f"{source}: {_origin(problem, choice, arguments.get('config') is not None)}",
        "key": spaces.tuner_for(problem).key(problem),
    }
    types = " by ".join(dict.fromkeys([type_name(a.dtype), type_name(b.dtype)]))
    types += f", as {type_name(problem.a.dtype)}" * (a.dtype in COMPLEX_DTYPES)
    sizes = f"{types} {problem.m}x{problem.n}x{problem.k}"
    report = f"{sizes} on {gpu.name} with {gpu.sm_count} SMs"
    report += "".join(f"\n  {name:<12} {text}" for name, text in lines.items())
    return Plan(
        str(tile.loop), tile, demands.instruction, source, tuple(copies), most_moduli, report
    )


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
        >>> a = torch.ones(8, 8, dtype=torch.float16, device="cuda")
        >>> [tg.matmul(a, a, config=tile)[0, 0].item() for tile in tg.tile_configs(a, a)[:2]]
        [8.0, 8.0]
    """
    problem = problem_of(a, b, c=c, arch=arch, **arguments)
    return spaces.tuner_for(problem).whole_space(problem) if problem else []
