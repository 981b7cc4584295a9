"""Which loops, and which paths for packed operands, a product tries."""

import torch

from tritongemm.hardware import INTERPRETER
from tritongemm.kernels import copies, product, weights_plan
from tritongemm.kernels.repack import repays_copy
from tritongemm.problem import Problem
from tritongemm.tuning.tile import WEIGHTS_LOOPS, Route

_FAST_LOOPS = ("wgmma", "mma_sync", "tma")
_GATHERING_LOOPS = ("wgmma", "mma_sync")
_MOST_ROWS_WITHOUT_A_COPY = 256  # of weights. It ends a bucket, so no stored tile crosses it


def choose_loops(problem: Problem) -> list[str]:
    """For plain operands: the best loop that this GPU has for these types, and the portable one.

    A loop that cannot read an operand as it lies is left out unless a copy repays itself.
    """
    if problem.sums_in_int64:
        return ["pointer"]
    if problem.sliding and problem.gpu != INTERPRETER:
        serving = [name for name in _GATHERING_LOOPS if product.LOOPS[name].serves(problem)]
        return serving if serving and problem.has_short_taps else [*serving, "pointer"]
    for name in () if problem.gpu == INTERPRETER else _FAST_LOOPS:
        loop = product.LOOPS[name]
        operands = (problem.a, problem.b)
        if name == "mma_sync" and problem.a.dtype == problem.b.dtype == torch.int8:
            continue  # `tl.dot` issues the same instruction
        if loop.serves(problem):
            if all(loop.takes(problem, x) or repays_copy(problem, x) for x in operands):
                return [name, "pointer"]
            break
    return ["pointer"]


def choose_routes(problem: Problem) -> list[Route]:
    """The loops and paths in the running. The cost model, then timing, decides between them."""
    if problem.decoding:
        decoded = copies.on_path(problem, product.LOOPS["pointer"], "float")
        may_copy = problem.m > _MOST_ROWS_WITHOUT_A_COPY or problem.a.bits > 16
        copying = choose_loops(decoded) if may_copy else []
        readable = weights_plan.takes(problem, problem.b) or repays_copy(problem, problem.b)
        routes = [Route(name, "widen") for name in (*WEIGHTS_LOOPS * readable, "pointer")]
        routes += [Route(name, "float") for name in copying]
        return [route for route in routes if not product.obstacle(problem, *route)]
    if problem.sliding and not problem.k:  # there is nothing to copy
        return [Route("pointer", "widen" if problem.needs_path else None)]
    if not problem.has_packed_operand:
        return [Route(name) for name in choose_loops(problem)]
    routes, rates = [], problem.gpu.rates
    if problem.gpu == INTERPRETER:
        routes += [Route("pointer", "planes")]
    else:
        routes += [Route("wgmma", "planes"), Route("mma_sync", "planes")] if rates.bit else []
        routes += [Route("mma_sync", "int4")] if rates.int4 else []
        routes += [Route("mma_sync", "widen")] if 4 in (problem.a.bits, problem.b.bits) else []
    as_bytes = copies.on_path(problem, product.LOOPS["pointer"], "int8")
    routes += [Route("pointer", "widen"), *(Route(name, "int8") for name in choose_loops(as_bytes))]
    return [route for route in routes if not product.obstacle(problem, *route)]
