"""Which kernels, and which paths for packed operands, are worth trying for a problem."""

import torch

from tritongemm.autotune import wgmma_model
from tritongemm.core.hardware import INTERPRETER
from tritongemm.core.problem import Problem
from tritongemm.core.tile_config import WEIGHT_ONLY_KERNELS, Route
from tritongemm.kernels.convert.repack import repays_copy
from tritongemm.kernels.dispatch import operand_copies, whole_gemm
from tritongemm.kernels.dispatch.registry import SPECS

_FAST_KERNELS = ("wgmma", "mma_sync", "tma")
_IM2COL_KERNELS = ("wgmma", "mma_sync")
# For a copy of the weights. This ends a bucket of M, so no cached tile crosses it.
_MOST_ROWS_WITHOUT_A_COPY = 256


def choose_kernels(problem: Problem) -> list[str]:
    """For unpacked operands: the best kernel that this GPU has for them, and the portable one.

    A kernel that cannot read an operand as it lies is left out, unless a copy pays for itself.
    """
    if problem.sums_in_int64:
        return ["pointer"]
    if wgmma_model.covers(problem):
        return ["wgmma"]
    if problem.has_tiny_groups:
        return ["pointer"]  # memory bounds it, and this kernel starts soonest
    if problem.conv and problem.gpu != INTERPRETER:
        able = [name for name in _IM2COL_KERNELS if SPECS[name].can_implement(problem)]
        return able if able and problem.has_short_taps else [*able, "pointer"]
    for name in () if problem.gpu == INTERPRETER else _FAST_KERNELS:
        spec = SPECS[name]
        operands = (problem.a, problem.b)
        if name == "mma_sync" and problem.a.dtype == problem.b.dtype == torch.int8:
            continue  # `tl.dot` issues the same instruction
        if spec.can_implement(problem):
            stuck = [
                x for x in operands if not (spec.can_read(problem, x) or repays_copy(problem, x))
            ]
            if not stuck or (len(stuck) == 1 and spec.can_transpose(problem, stuck[0], None)):
                return [name, "pointer"]
            break
    return ["pointer"]


def choose_routes(problem: Problem) -> list[Route]:
    """The kernels and paths to try. The cost model, and then timing, decides between them."""
    if problem.is_weight_only:
        dequantized = operand_copies.on_path(problem, SPECS["pointer"], "float")
        # A copy would also read the weights of groups that have no rows.
        may_copy = problem.m > _MOST_ROWS_WITHOUT_A_COPY and not problem.row_groups
        may_copy |= problem.a.bits > 16
        copying = choose_kernels(dequantized) if may_copy else []
        readable = SPECS["weights"].can_read(problem, problem.b) or repays_copy(problem, problem.b)
        # Only Hopper's own kernel loads a group's first k-tiles during the previous tile.
        names = WEIGHT_ONLY_KERNELS[: 1 if problem.row_groups and problem.gpu.wgmma else 2]
        routes = [Route(name, "widen") for name in (*names * readable, "pointer")]
        routes += [Route(name, "float") for name in copying]
        return [route for route in routes if not whole_gemm.obstacle(problem, *route)]
    if problem.conv and not problem.k:  # there is nothing to copy
        return [Route("pointer", "widen" if problem.needs_path else None)]
    if not problem.has_packed_operand:
        kernels = choose_kernels(problem)
        return [Route(name) for name in kernels if not whole_gemm.obstacle(problem, name, None)]
    routes, rates = [], problem.gpu.rates
    if problem.gpu == INTERPRETER:
        routes += [Route("pointer", "planes")]
    else:
        routes += [Route("wgmma", "planes"), Route("mma_sync", "planes")] if rates.bit else []
        routes += [Route("mma_sync", "int4")] if rates.int4 else []
        routes += [Route("mma_sync", "widen")] if 4 in (problem.a.bits, problem.b.bits) else []
    as_bytes = operand_copies.on_path(problem, SPECS["pointer"], "int8")
    routes += [
        Route("pointer", "widen"),
        *(Route(name, "int8") for name in choose_kernels(as_bytes)),
    ]
    return [route for route in routes if not whole_gemm.obstacle(problem, *route)]
