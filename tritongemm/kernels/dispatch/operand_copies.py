"""The form in which a loop reads each operand, and the copies that give it that form."""

import math
from collections.abc import Callable
from typing import Any

import torch

from tritongemm.core.layout import Layout
from tritongemm.core.packing import PackedDtype, Packing
from tritongemm.core.problem import Problem
from tritongemm.kernels.convert import recode, repack, row_sums
from tritongemm.kernels.gemm.tiling import Loop

Operand = tuple[torch.Tensor, torch.Tensor | None]  # its data, and any row sums

_STAGED_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.int8, torch.uint8)


def _packing(operand: Layout, path: str | None, loop: Loop) -> Packing | None:
    if path == "planes":
        return Packing(operand.integer_type, "planes")
    if path == "int4":
        return Packing(PackedDtype(4, operand.integer_type.signed), "nibbles")
    in_registers = path == "widen" and operand.packing and operand.packing.order in loop.widens
    return operand.packing if in_registers else None


def _decoded(problem: Problem) -> Layout:
    """A zero point may vary along a batch axis that b does not."""
    strides = problem.b.batch_strides
    if problem.decoding and (zero := problem.decoding.zero) and not problem.decoding.group_size:
        strides = tuple(map(max, strides, zero.batch_strides))
    varying = problem.b._replace(dtype=problem.a.dtype, batch_strides=strides)
    return repack.aligned_layout(varying, problem.batch)


def _staged(term: Layout | None, batch: tuple[int, ...]) -> Layout | None:
    """Vectors along N. Terms apply in float32 at most, so a wider type's copy loses nothing."""
    if term is None:
        return None
    dtype = term.dtype if term.dtype in _STAGED_DTYPES else torch.float32
    if dtype == term.dtype and term.transposed.rows_vectorized and not term.repeats:
        return term
    return repack.aligned_layout(term.transposed._replace(dtype=dtype), batch).transposed


def on_path(problem: Problem, loop: Loop, path: str | None) -> Problem:
    """The problem with each operand packed as the path needs it."""

    def recoded(operand: Layout) -> Layout:
        if (packing := _packing(operand, path, loop)) == operand.packing:
            return operand
        if packing:
            batch = operand.own_batch(problem.batch)
            return Layout.packed(packing, batch, operand.rows, operand.columns)
        return repack.aligned_layout(operand._replace(dtype=torch.int8), problem.batch)

    if path is None:
        return problem
    if path == "float":
        return problem._replace(b=_decoded(problem), decoding=None)
    if loop.stages_terms and (decoding := problem.decoding):
        scale, zero = (_staged(term, problem.batch) for term in decoding[:2])
        problem = problem._replace(decoding=decoding._replace(scale=scale, zero=zero))
    return problem._replace(a=recoded(problem.a), b=recoded(problem.b), path=path)


def as_read(problem: Problem, loop: Loop, path: str | None) -> Problem:
    """The problem with its operands as `loop` reads them."""
    problem = on_path(problem, loop, path)

    def taken(operand: Layout) -> Layout:
        """The operand itself, else a copy: if possible one that is not transposed."""
        if operand.packing:
            return operand
        along_k = repack.aligned_layout(operand, problem.batch)
        along_outer = repack.aligned_layout(operand.transposed, problem.batch).transposed
        copies = (along_outer, along_k) if operand.row_stride == 1 else (along_k, along_outer)
        if problem.has_short_taps:
            copies = (along_k._replace(row_stride=problem.tap_length), along_k)
        return next(layout for layout in (operand, *copies) if loop.takes(problem, layout))

    return problem._replace(a=taken(problem.a), b=taken(problem.b))


def prepare(
    problem: Problem, source: Layout, target: Layout, needs_sums: bool
) -> Callable[[torch.Tensor, torch.Tensor | None], Operand]:
    if source == target:
        return lambda data, sums: (data, sums)
    if source.packing == target.packing:
        copy = repack.prepare(problem, source, target)
        return lambda data, sums: (copy(data), sums)

    batch = source.own_batch(problem.batch)
    rows = math.prod(batch) * target.rows
    convert = recode.prepare(problem.gpu, batch, source, target)
    add_up = needs_sums and not source.packing and row_sums.prepare(problem.gpu, batch, target)

    def run(data: torch.Tensor, sums: torch.Tensor | None) -> Operand:
        copy = data.new_empty(rows * target.row_stride, dtype=target.dtype)
        convert((data, copy), None)
        if add_up:
            sums = copy.new_empty(rows)
            add_up((copy, sums))
        return copy, sums

    return run


def prepare_terms(problem: Problem, taken: Problem) -> Callable[[Any], Any]:
    """Gives the scale and the zero as `taken` has them."""
    scale, zero = (
        repack.prepare(problem, source, target) if source and target and source != target else None
        for source, target in zip(problem.read[2:], taken.read[2:], strict=True)
    )
    return lambda given: (
        scale(given[0]) if scale else given[0],
        zero(given[1]) if zero else given[1],
    )
