"""Finds the GEMM that any operation's arguments would run."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from tritongemm.core.hardware import gpu_named
from tritongemm.core.problem import Problem
from tritongemm.kernels.dispatch.tuned import TunedGemm
from tritongemm.ops.binary import api as binary
from tritongemm.ops.binary.plan import BinaryPlan
from tritongemm.ops.binary.range_plan import RangePlan
from tritongemm.ops.common import checks
from tritongemm.ops.common.plan import CallPlan
from tritongemm.ops.common.tensor_info import Operand
from tritongemm.ops.conv import api as conv
from tritongemm.ops.conv.plan import ConvPlan
from tritongemm.ops.dense.emulation import Emulation
from tritongemm.ops.dense.plan import DensePlan, Options, Tensors
from tritongemm.ops.gather_scatter import index_checks
from tritongemm.ops.gather_scatter import plan as gather_scatter
from tritongemm.ops.syrk import api as syrk
from tritongemm.ops.syrk.plan import SyrkPlan

_ALONG_K = ("a_cols", "b_rows", "k_weights")
_ONLY_GATHER_SCATTER = {*gather_scatter.INDICES, "row_weights", "k_weights"}
_ONLY_GATHER_SCATTER |= {"out_shape", "unique", "check_indices"}
_FOR_ROWS = [name for name in gather_scatter.Tensors._fields if name not in _ALONG_K]
_OTHER_OPERATIONS: dict[Any, tuple[type[CallPlan], Any]] = {
    conv.conv2d: (ConvPlan, conv.call_of),
    binary.binary_scores: (BinaryPlan, binary.scores_call_of),
    binary.binary_topk: (BinaryPlan, binary.topk_call_of),
    binary.binary_range: (RangePlan, binary.range_call_of),
    syrk.syrk: (SyrkPlan, syrk.call_of),
}


def _final_gemm(
    kind: type[CallPlan], tensors: Any, options: Any, arch: str | None
) -> tuple[TunedGemm | Emulation, list[str]]:
    """Follows any staging to the plan that launches. Also gives the copies on the way."""
    plan = kind(tensors, options, None if arch is None else gpu_named(arch))
    plan.out_guard(tensors)
    if plan.is_meta:
        raise ValueError("a is on meta, which names no GPU; pass arch, such as 'sm_90' or 'native'")
    if not plan.staged:
        return plan.gemm, []
    gemm, _ = _final_gemm(kind, *plan.stage(tensors, options), arch)
    return gemm, [f"{name}, into {plan.staged_form}" for name in plan.staged]


def _is_along_k(b: Any, tensors: Mapping[str, Any]) -> bool:
    one_matrix = "offsets" in tensors and getattr(b, "ndim", 0) == 2
    only_for_rows = tensors.keys() - {*_ALONG_K, "offsets", "out_dtype", "precision", "config"}
    return not only_for_rows and (one_matrix or not tensors.keys().isdisjoint(_ALONG_K))


def _other_gemm(
    operation: Any, a: Operand, b: Any, arch: str | None, named: Mapping[str, Any]
) -> tuple[TunedGemm | Emulation, list[str]]:
    if not any(operation is each for each in _OTHER_OPERATIONS):
        names = ", ".join(each.__name__ for each in _OTHER_OPERATIONS)
        raise ValueError(f"of must be {names} or None, got {operation!r}")
    kind, call_of = _OTHER_OPERATIONS[operation]
    bound = inspect.signature(operation).bind(*((a,) if b is None else (a, b)), **named)
    bound.apply_defaults()
    tensors, options = call_of(**bound.arguments)
    return _final_gemm(kind, tensors, options, arch)


def find_gemm(
    a: Operand, b: Any, c: torch.Tensor | None = None, *, arch: str | None = None, **named: Any
) -> tuple[TunedGemm | Emulation, list[str]]:
    """The GEMM that reaches a kernel, and the copies that lead to it."""
    named = {name: value for name, value in {"c": c, **named}.items() if value is not None}
    if "of" in named:
        return _other_gemm(named.pop("of"), a, b, arch, named)
    if "activation" in named:
        named["activation"] = checks.activation_name(named["activation"])
    if named.keys().isdisjoint(_ONLY_GATHER_SCATTER):
        present = [name for name in Tensors._fields if name in named]
        tensors: Any = Tensors(a, b, **{name: named.pop(name) for name in present})
        kind: type[CallPlan] = DensePlan
        options: Any = Options
    else:
        named.pop("check_indices", None)
        along_k = _is_along_k(b, named)
        names = gather_scatter.Tensors._fields if along_k else _FOR_ROWS
        tensors = gather_scatter.Tensors(a, b, **{x: named.pop(x) for x in names if x in named})
        named.update(along_k=along_k, out_shape=index_checks.as_shape(named.get("out_shape")))
        kind, options = gather_scatter.GatherScatterPlan, gather_scatter.Options
    if unknown := named.keys() - options._fields:
        raise TypeError(
            f"unexpected argument {min(unknown)!r}; pass those of gemm, gather_scatter_gemm or "
            "gather_k_gemm, and arch"
        )
    return _final_gemm(kind, tensors, options(**named), arch)


def problem_of(a: Operand, b: Any = None, **arguments: Any) -> Problem | None:
    gemm, _ = find_gemm(a, b, **arguments)
    return gemm.problem
