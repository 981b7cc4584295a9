"""From the arguments of any operation to the product that they would run."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from tritongemm.core.hardware import gpu_named
from tritongemm.core.problem import Problem
from tritongemm.kernels.dispatch.tuned import TunedGemm
from tritongemm.ops.binary import api as binary
from tritongemm.ops.binary.plan import BinaryCall
from tritongemm.ops.common.plan import Call
from tritongemm.ops.common.tensor_info import Operand
from tritongemm.ops.conv import api as conv
from tritongemm.ops.conv.plan import ConvCall
from tritongemm.ops.dense.emulation import Emulation
from tritongemm.ops.dense.plan import INPUTS, DenseCall, Options
from tritongemm.ops.gather_scatter import index_checks
from tritongemm.ops.gather_scatter import plan as indexed_call

_ALONG_K = ("a_cols", "b_rows", "k_weights")
_ONLY_INDEXED = {*indexed_call.INDICES, "row_weights", "k_weights"}
_ONLY_INDEXED |= {"out_shape", "unique", "check_indices"}
_FOR_ROWS = [name for name in indexed_call.Given._fields if name not in _ALONG_K]
_OTHER_OPERATIONS: dict[Any, tuple[type[Call], Any]] = {
    conv.conv2d: (ConvCall, conv.call_of),
    binary.binary_scores: (BinaryCall, binary.scores_call_of),
    binary.binary_topk: (BinaryCall, binary.topk_call_of),
}


def _final_gemm(
    kind: type[Call], given: Any, options: Any, arch: str | None
) -> tuple[TunedGemm | Emulation, list[str]]:
    call = kind.known(given, options) if arch is None else kind(given, options, gpu_named(arch))
    if call.is_meta:
        raise ValueError("a is on meta, which names no GPU; pass arch, such as 'sm_90' or 'native'")
    if not call.staged:
        return call.product, []
    product, _ = _final_gemm(kind, *call.stage(given, options), arch)
    return product, [f"{name}, into {call.staged_form}" for name in call.staged]


def _is_along_k(b: Any, given: Mapping[str, Any]) -> bool:
    one_matrix = "offsets" in given and getattr(b, "ndim", 0) == 2
    only_for_rows = given.keys() - {*_ALONG_K, "offsets", "out_dtype", "precision", "config"}
    return not only_for_rows and (one_matrix or not given.keys().isdisjoint(_ALONG_K))


def _other_gemm(
    operation: Any, a: Operand, b: Operand, arch: str | None, named: Mapping[str, Any]
) -> tuple[TunedGemm | Emulation, list[str]]:
    if not any(operation is each for each in _OTHER_OPERATIONS):
        raise ValueError(
            f"of must be conv2d, binary_scores, binary_topk or None, got {operation!r}"
        )
    kind, call_of = _OTHER_OPERATIONS[operation]
    bound = inspect.signature(operation).bind(a, b, **named)
    bound.apply_defaults()
    given, options = call_of(**bound.arguments)
    return _final_gemm(kind, given, options, arch)


def find_gemm(
    a: Operand, b: Operand, c: torch.Tensor | None = None, *, arch: str | None = None, **named: Any
) -> tuple[TunedGemm | Emulation, list[str]]:
    """The product that reaches a kernel, and the copies that lead to it."""
    named = {name: value for name, value in {"c": c, **named}.items() if value is not None}
    if "of" in named:
        return _other_gemm(named.pop("of"), a, b, arch, named)
    if named.keys().isdisjoint(_ONLY_INDEXED):
        given: Any = (a, b, *(named.pop(name, None) for name in (*INPUTS[2:], "out")))
        kind: type[Call] = DenseCall
        options: Any = Options
    else:
        named.pop("check_indices", None)
        along_k = _is_along_k(b, named)
        names = indexed_call.Given._fields if along_k else _FOR_ROWS
        given = indexed_call.Given(a, b, **{x: named.pop(x) for x in names if x in named})
        named.update(along_k=along_k, out_shape=index_checks.as_shape(named.get("out_shape")))
        kind, options = indexed_call.IndexedCall, indexed_call.Options
    if unknown := named.keys() - options._fields:
        raise TypeError(
            f"unexpected argument {min(unknown)!r}; pass those of gemm, gather_scatter_gemm or "
            "gather_k_gemm, and arch"
        )
    return _final_gemm(kind, given, options(**named), arch)


def problem_of(a: Operand, b: Operand, **arguments: Any) -> Problem | None:
    return find_gemm(a, b, **arguments)[0].problem
