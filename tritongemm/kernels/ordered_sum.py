"""Scatters a product with no atomics: each destination sums its hits in the order of a sort."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritongemm.device.indexing import Index, follow
from tritongemm.device.ptx import await_previous_kernel
from tritongemm.device.scheduler import locate_block
from tritongemm.device.views import View, addresses
from tritongemm.kernels.binding import bind_index, bind_view
from tritongemm.kernels.settle import block_for
from tritongemm.kernels.sorting import sort_ids
from tritongemm.launch import Launch
from tritongemm.problem import Layout, Lookup, Problem, ceil_div


class Hits(NamedTuple):
    """The product's lines along one axis, sorted by destination."""

    order: Index
    ends: tl.tensor


@triton.jit
def _spans(hits: Hits | None, lines: tl.tensor, count: tl.tensor) -> tl.tuple:
    """Where these destinations' hits start and end, and the most that any has."""
    if hits is None:
        return lines, count, 1
    else:
        start = tl.load(hits.ends + lines - 1, (lines > 0) & (lines < count), other=0)
        end = tl.load(hits.ends + lines, lines < count, other=0)
        return start, end, tl.max(end - start)


@triton.jit
def _hit(hits: Hits | None, start: tl.tensor, end: tl.tensor, turn: tl.tensor) -> tl.tuple:
    if hits is None:
        return start, end
    else:
        return follow(hits.order, start + turn, end)


@triton.jit(do_not_specialize=("m", "n"))
def ordered_sum(
    product: View, sums: View, row_hits: Hits | None, column_hits: Hits | None,
    m: tl.tensor, n: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    tile = locate_block((1,), m, n, BLOCK_M, BLOCK_N, tl.program_id(0))
    rows = tile.row + tl.arange(0, BLOCK_M)[:, None]
    columns = tile.column + tl.arange(0, BLOCK_N)[None, :]
    await_previous_kernel(OVERLAP)
    row_start, row_end, row_turns = _spans(row_hits, rows, m)
    column_start, column_end, column_turns = _spans(column_hits, columns, n)
    total = tl.zeros((BLOCK_M, BLOCK_N), sums.base.dtype.element_ty)
    for row_turn in range(row_turns):
        i, height = _hit(row_hits, row_start, row_end, row_turn)
        for column_turn in range(column_turns):
            j, width = _hit(column_hits, column_start, column_end, column_turn)
            pointers, mask = addresses(product, (), i, j, height, width)
            total += tl.load(pointers, mask, other=0)
    pointers, mask = addresses(sums, (), rows, columns, m, n)
    tl.store(pointers, total, mask)


def prepare(
    problem: Problem, product: Layout, sums: Layout
) -> Callable[[torch.Tensor, torch.Tensor, Sequence[torch.Tensor | None]], None]:
    """Gives a function of the product, the sums to write, and both scatter indices."""
    block_m, block_n = block_for(sums)
    programs = ceil_div(sums.rows, block_m) * ceil_div(sums.columns, block_n)
    product = product._replace(batch_strides=(), picked_columns=bool(problem.lookups.out_columns))
    binders = bind_view(product), bind_view(sums)
    sizes = (sums.rows, sums.columns)
    launch = Launch(ordered_sum, problem.gpu, programs, binders, *sizes, block_m, block_n)
    orders = [bind_index(Lookup(torch.int32, (1,), size)) for size in (problem.m, problem.n)]

    def hits(axis: int, index: torch.Tensor | None) -> Hits | None:
        if index is None:
            return None
        order, ends = sort_ids(index, sizes[axis])
        return Hits(orders[axis](order), ends)

    return lambda product, sums, indices: launch((product, sums), *map(hits, (0, 1), indices))
