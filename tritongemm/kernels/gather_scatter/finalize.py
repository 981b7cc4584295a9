"""The finalize pass of a scatter, which gives each destination what the GEMM kernel does not.

A destination is hit if both its row and its column are. So one byte for each row, and one for each
column, tells which are.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritongemm.core.layout import Layout
from tritongemm.core.problem import Arguments, EpilogueInputs, IndexInputs, IndexLayout, Problem
from tritongemm.core.rounding import ceil_div, next_power_of_2
from tritongemm.device.epilogue.apply import Epilogue, apply_epilogue, make_scalars
from tritongemm.device.epilogue.casts import cast
from tritongemm.device.indexing import Index, gather_index, last_end
from tritongemm.device.ptx.pdl import pdl_wait
from tritongemm.device.scheduler import locate_block, resized
from tritongemm.device.views import View, addresses
from tritongemm.kernels.common.binding import bind_index, bind_optional, bind_view, index_dtype
from tritongemm.kernels.common.epilogue import bind_epilogue
from tritongemm.kernels.gather_scatter.inverse_index import InverseIndex, sum_by_destination
from tritongemm.kernels.gather_scatter.sorting import Sorter
from tritongemm.runtime.launch import Launch
from tritongemm.runtime.recording import zeros

Finalizer = Callable[[Arguments, torch.Tensor | None], None]

_BLOCK = 2048  # elements
_TAIL_PROGRAMS = 4  # for each SM. There is seldom a tail, and more would only slow the launch


class Destinations(NamedTuple):
    """The whole result of a scattering GEMM."""

    out: Layout
    c: Layout | None
    keeps: bool  # a destination that is not hit already holds its final value
    unit_beta: bool
    repeats: bool  # a destination may be hit twice
    in_order: bool  # repeated hits must be summed in a fixed order
    is_gradient: bool


@triton.jit(do_not_specialize=("groups", "count"))
def mark_hits(
    marks: View, index: Index | None, ends: Index | None, groups: tl.tensor, count: tl.tensor,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Sets a byte for each row, or column, that the index names."""
    pdl_wait(PDL)
    positions = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    lines, limit = gather_index(index, positions, last_end(ends, groups, count))
    tl.store(marks.base + lines, 1, lines < limit)


@triton.jit
def _missed(
    c: View | None, epilogue: Epilogue, rows: tl.tensor, columns: tl.tensor, m: tl.tensor,
    n: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """What a destination that is not hit becomes: c, unscaled, or else zero."""
    OUT: tl.constexpr = epilogue.traits.out_dtype
    if c is None:
        return tl.zeros((), OUT)
    else:
        pointers, mask = addresses(c, (), rows, columns, m, n)
        values = tl.load(pointers, mask)
        if values.dtype != OUT and not OUT.is_fp64():
            FLOATS: tl.constexpr = values.dtype.is_floating() or OUT.is_floating()
            values = values.to(epilogue.traits.dtype if FLOATS else tl.int64)
        return cast(values, OUT)


@triton.jit(do_not_specialize=("groups", "m", "n"))
def finalize(
    out: View, sums: View | None, row_inverse: InverseIndex | None,
    column_inverse: InverseIndex | None, c: View | None, row_marks: tl.tensor | None,
    column_marks: tl.tensor | None, ends: Index | None, epilogue: Epilogue, beta: tl.float64,
    groups: tl.tensor, m: tl.tensor, n: tl.tensor, HITS: tl.constexpr, MISSES: tl.constexpr,
    INDEX: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Writes `beta * c` plus any sums where a destination is hit, and `_missed` where it is not.

    With an inverse index, `sums` is the materialized product. With `ends`, only the rows past the
    last group are written. Programs stride over the tiles of `out`.
    """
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

        total = tl.zeros((BLOCK_M, BLOCK_N), epilogue.traits.dtype)
        if sums is not None:
            total = sum_by_destination(
                total, sums, row_inverse, column_inverse, rows, columns, m, n
            )
        values = apply_epilogue(total, epilogue, make_scalars(1.0, beta), tile)
        if MISSES:
            missed = _missed(c, epilogue, rows, columns, m, n)
            tl.store(pointers, tl.where(hit, values, missed), mask)
        else:
            tl.store(pointers, values, mask & hit)


def _block_for(layout: Layout) -> tuple[int, int]:
    """Rows and columns, with the longer side along the contiguous axis."""
    if layout.row_stride == 1 and layout.column_stride != 1:
        return _block_for(layout.transposed)[::-1]
    width = min(_BLOCK // 4, max(16, next_power_of_2(layout.columns)))
    return _BLOCK // width, width


def _marker(
    problem: Problem, index: IndexLayout | None, ends: IndexLayout | None, count: int, lines: int
) -> Callable[[torch.Tensor, torch.Tensor | None, torch.Tensor | None], torch.Tensor | None]:
    """Gives a function of the result, the index and the offsets, which runs `mark_hits`."""
    if not index and not ends:
        return lambda *_: None
    binder = bind_view(Layout(torch.int8, 1, lines, (), 0, 1))
    launch = Launch(
        mark_hits, problem.gpu, ceil_div(count, _BLOCK), [binder],
        groups=problem.row_groups, count=count, BLOCK=_BLOCK,
    )  # fmt: skip
    bind_lines, bind_ends = (bind_optional(x and bind_index(x)) for x in (index, ends))

    def mark(
        out: torch.Tensor, indexed: torch.Tensor | None, offsets: torch.Tensor | None
    ) -> torch.Tensor:
        marks = zeros(out, (lines,), torch.int8)
        launch((marks,), bind_lines(indexed), bind_ends(offsets))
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
) -> Finalizer:
    """Gives a function of the GEMM's arguments and the sums, or with `sort` the product.

    With `hits`, each destination that is hit becomes `beta * c` plus any sum. Without, all count as
    missed, and with `tail` only those past the last offset are written.
    """
    out, indices = target.out, problem.indices
    inputs = EpilogueInputs(c=target.c if hits and problem.epilogue.c else None)
    whole = Problem(problem.gpu, (1,), out, out, out, "ieee", problem.epilogue_dtype, inputs)
    epilogue, bind_sums = bind_epilogue(whole), bind_optional(sums and bind_view(sums))
    bind_c = bind_optional(target.c and bind_view(target.c, broadcast=True))
    # Without marks, a miss is an empty sum.
    marked = indices if hits and (target.keeps or target.c) else IndexInputs()
    mark_rows = _marker(problem, marked.out_rows, marked.offsets, problem.m, out.rows)
    mark_columns = _marker(problem, marked.out_columns, None, problem.out.columns, out.columns)

    block_m, block_n = _block_for(out)
    programs = ceil_div(out.rows, block_m) * ceil_div(out.columns, block_n)
    ends = indices.offsets if tail else None
    bind_ends = bind_optional(ends and bind_index(ends))
    if ends:
        programs = min(programs, _TAIL_PROGRAMS * problem.gpu.sm_count)
    launch = Launch(
        finalize, problem.gpu, programs, [bind_view(out._replace(indexed_rows=tail))],
        groups=problem.row_groups, m=out.rows, n=out.columns, HITS=hits, MISSES=not target.keeps,
        INDEX=index_dtype(out.rows, out.columns), BLOCK_M=block_m, BLOCK_N=block_n,
    )  # fmt: skip

    def run(arguments: Arguments, summed: torch.Tensor | None) -> None:
        result, c = arguments.out, arguments.epilogue.c
        offsets = arguments.indices.offsets
        launch(
            (result,),
            bind_sums(summed),
            *sort(arguments),
            bind_c(c),
            mark_rows(result, arguments.indices.out_rows, offsets),
            mark_columns(result, arguments.indices.out_columns, None),
            bind_ends(offsets),
            epilogue(arguments),
            arguments.beta,
        )

    return run
