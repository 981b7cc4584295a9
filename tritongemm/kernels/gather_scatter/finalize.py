"""The pass over a scattered result that gives each destination what the loop does not.

A destination is hit if both its row and its column are, so a byte for each line tells.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritongemm.core.layout import Layout
from tritongemm.core.problem import Arguments, IndexLayout, IndexLayouts, Problem, EpilogueInputs
from tritongemm.core.rounding import ceil_div
from tritongemm.device.epilogue.apply import Epilogue, finish, make_scalars
from tritongemm.device.epilogue.casts import cast
from tritongemm.device.indexing import Index, gather_index, last_end
from tritongemm.device.ptx.scalar import pdl_wait
from tritongemm.device.scheduler import locate_block, resized
from tritongemm.device.views import View, addresses
from tritongemm.kernels.common.binding import (
    bind_epilogue,
    bind_index,
    bind_optional,
    bind_view,
    index_dtype,
)
from tritongemm.kernels.gather_scatter.inverse_index import InverseIndex, sum_hits
from tritongemm.kernels.gather_scatter.sorting import Sorter
from tritongemm.runtime.launch import Launch

Settler = Callable[[Arguments, torch.Tensor | None], None]

_BLOCK = 2048  # elements
_TAIL_PROGRAMS = 4  # for each SM. Mostly there is no tail, and more would only take time to start


class Destinations(NamedTuple):
    """The whole result of a scattered product."""

    out: Layout
    c: Layout | None
    keeps: bool  # a destination that is not hit holds its value already
    unit_beta: bool
    repeats: bool  # one may be hit twice
    in_order: bool  # and then sums in a fixed order
    is_gradient: bool


@triton.jit(do_not_specialize=("groups", "count"))
def mark_hits(
    marks: View, index: Index | None, ends: Index | None, groups: tl.tensor, count: tl.tensor,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    positions = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    lines, limit = gather_index(index, positions, last_end(ends, groups, count))
    tl.store(marks.base + lines, 1, lines < limit)


@triton.jit
def _missed(
    c: View | None, epilogue: Epilogue, rows: tl.tensor, columns: tl.tensor, m: tl.tensor,
    n: tl.tensor,
) -> tl.tensor:  # fmt: skip
    if c is None:
        return tl.zeros((), epilogue.out_dtype)
    else:
        pointers, mask = addresses(c, (), rows, columns, m, n)
        values = tl.load(pointers, mask)
        if values.dtype != epilogue.out_dtype and epilogue.out_dtype != tl.float64:
            FLOATS: tl.constexpr = values.dtype.is_floating() or epilogue.out_dtype.is_floating()
            values = values.to(epilogue.dtype if FLOATS else tl.int64)
        return cast(values, epilogue.out_dtype)


@triton.jit(do_not_specialize=("groups", "m", "n"))
def settle(
    out: View, sums: View | None, row_hits: InverseIndex | None, column_hits: InverseIndex | None,
    c: View | None, row_marks: tl.tensor | None, column_marks: tl.tensor | None,
    ends: Index | None, epilogue: Epilogue, beta: tl.float64,
    groups: tl.tensor, m: tl.tensor, n: tl.tensor, HITS: tl.constexpr, MISSES: tl.constexpr,
    INDEX: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    m, n = m.to(INDEX), n.to(INDEX)
    first = 0 if ends is None else last_end(ends, groups, m)
    blocks = tl.cdiv(m - first, BLOCK_M) * tl.cdiv(n, BLOCK_N)
    for work in range(tl.program_id(0), blocks, tl.num_programs(0)):
        tile = locate_block((1,), m - first, n, BLOCK_M, BLOCK_N, work)
        tile = resized(tile, first + tile.row, tile.column, m, n)
        rows = tile.row + tl.arange(0, BLOCK_M)[:, None]
        columns = tile.column + tl.arange(0, BLOCK_N)[None, :]
        pointers, mask = addresses(out, (), rows, columns, m, n)
        hit = tl.full((1, 1), HITS, tl.int1)
        if row_marks is not None:
            hit &= tl.load(row_marks + rows, rows < m, other=0) != 0
        if column_marks is not None:
            hit &= tl.load(column_marks + columns, columns < n, other=0) != 0

        total = tl.zeros((BLOCK_M, BLOCK_N), epilogue.dtype)
        if sums is not None:
            total = sum_hits(total, sums, row_hits, column_hits, rows, columns, m, n)
        values = finish(total, epilogue, make_scalars(1.0, beta), tile)
        if MISSES:
            missed = _missed(c, epilogue, rows, columns, m, n)
            tl.store(pointers, tl.where(hit, values, missed), mask)
        else:
            tl.store(pointers, values, mask & hit)


def _block_for(layout: Layout) -> tuple[int, int]:
    """Rows and columns, with the longer side along the contiguous axis."""
    if layout.row_stride == 1 and layout.column_stride != 1:
        return _block_for(layout.transposed)[::-1]
    width = min(_BLOCK // 4, max(16, triton.next_power_of_2(layout.columns)))
    return _BLOCK // width, width


def _marker(
    problem: Problem, index: IndexLayout | None, ends: IndexLayout | None, count: int, lines: int
) -> Callable[[torch.Tensor, torch.Tensor | None, torch.Tensor | None], torch.Tensor | None]:
    """Gives a function of the result, the index and the offsets: a byte for each line, or None."""
    if not index and not ends:
        return lambda *_: None
    binder = bind_view(Layout(torch.int8, 1, lines, (), 0, 1))
    sizes = (problem.row_groups, count, _BLOCK)
    launch = Launch(mark_hits, problem.gpu, ceil_div(count, _BLOCK), [binder], *sizes)
    bind_lines, bind_ends = (bind_optional(x and bind_index(x)) for x in (index, ends))

    def mark(
        out: torch.Tensor, given: torch.Tensor | None, offsets: torch.Tensor | None
    ) -> torch.Tensor:
        marks = out.new_zeros(lines, dtype=torch.int8)
        launch((marks,), bind_lines(given), bind_ends(offsets))
        return marks

    return mark


def prepare(
    problem: Problem,
    target: Destinations,
    *,
    hits: bool,
    sums: Layout | None = None,
    sort: Sorter = lambda _: (None, None),
    tail: bool = False,
) -> Settler:
    """Gives a function of the product's arguments and the sums, or with `sort` the product.

    With `hits`, each destination that is hit becomes `beta * c` plus any sum. Without, all count as
    missed, and with `tail` only those past the last offset are written.
    """
    out, indices = target.out, problem.indices
    terms = EpilogueInputs(c=target.c if hits and problem.epilogue.c else None)
    whole = Problem(problem.gpu, (1,), out, out, out, "ieee", problem.epilogue_dtype, terms)
    bind_terms, bind_sums = bind_epilogue(whole), bind_optional(sums and bind_view(sums))
    bind_c = bind_optional(target.c and bind_view(target.c, broadcast=True))
    marked = indices if hits and (target.keeps or target.c) else IndexLayouts()  # else zero either way
    mark_rows = _marker(problem, marked.out_rows, marked.offsets, problem.m, out.rows)
    mark_columns = _marker(problem, marked.out_columns, None, problem.n, out.columns)

    block_m, block_n = _block_for(out)
    programs = ceil_div(out.rows, block_m) * ceil_div(out.columns, block_n)
    ends = indices.offsets if tail else None
    bind_ends = bind_optional(ends and bind_index(ends))
    if ends:
        programs = min(programs, _TAIL_PROGRAMS * problem.gpu.sm_count)
    sizes = (problem.row_groups, out.rows, out.columns)
    constants = (hits, not target.keeps, index_dtype(out.rows, out.columns), block_m, block_n)
    binder = bind_view(out._replace(indexed_rows=tail))
    launch = Launch(settle, problem.gpu, programs, [binder], *sizes, *constants)

    def run(arguments: Arguments, summed: torch.Tensor | None) -> None:
        result, c = arguments.out, arguments.epilogue[-1]
        _, _, offsets, _, out_rows, out_columns = arguments.indices
        launch(
            (result,),
            bind_sums(summed),
            *sort(arguments),
            bind_c(c),
            mark_rows(result, out_rows, offsets),
            mark_columns(result, out_columns, None),
            bind_ends(offsets),
            bind_terms(arguments),
            arguments.beta,
        )

    return run
