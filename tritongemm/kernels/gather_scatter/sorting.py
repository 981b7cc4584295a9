"""Sorts ids into groups and builds inverse indices, without waiting for the GPU."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from tritongemm.core.problem import Arguments, Problem
from tritongemm.core.rounding import ceil_div
from tritongemm.device.indexing import Index, gather_index, last_end
from tritongemm.device.ptx.pdl import pdl_wait
from tritongemm.kernels.common.binding import bind_index, bind_optional
from tritongemm.kernels.gather_scatter.inverse_index import InverseIndex
from tritongemm.runtime.launch import Launch
from tritongemm.runtime.recording import allocate, in_torch, zeros

Sorter = Callable[[Arguments], tuple[InverseIndex | None, InverseIndex | None]]

_KEY_DTYPES = (torch.uint8, torch.int16, torch.int32)
_BLOCK = 256


def sort_ids(ids: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The stable order of 1-D ids, and where each of `count` groups ends. Other ids come last."""
    # A radix sort makes a pass for each byte of its keys.
    dtype = next(dtype for dtype in _KEY_DTYPES if count <= torch.iinfo(dtype).max)
    keys, order = torch.where((ids >= 0) & (ids < count), ids, count).to(dtype).sort(stable=True)
    groups = torch.arange(count, dtype=dtype, device=ids.device)
    return order.int(), torch.searchsorted(keys, groups, right=True, out_int32=True)


def _sort_rows(
    rows: torch.Tensor | None, offsets: torch.Tensor | None, m: int, height: int
) -> tuple[torch.Tensor, torch.Tensor]:
    if offsets is not None:
        positions = torch.arange(m, device=offsets.device)
        rows = torch.where(positions < offsets.max(), positions if rows is None else rows, -1)
    assert rows is not None
    return sort_ids(rows, height)


def stable_inverse(problem: Problem, height: int, width: int) -> Sorter:
    """The inverse indices of the result's rows and columns, in a fixed order."""

    def inverse(function: Callable[..., Any], *arguments: Any) -> InverseIndex:
        return InverseIndex(*in_torch(function, *arguments, gives=(torch.int32, torch.int32)))

    def sort(arguments: Arguments) -> tuple[InverseIndex | None, InverseIndex | None]:
        indices = arguments.indices
        offsets, rows, columns = indices.offsets, indices.out_rows, indices.out_columns
        return (
            None
            if rows is offsets is None
            else inverse(_sort_rows, rows, offsets, problem.m, height),
            None if columns is None else inverse(sort_ids, columns, width),
        )

    return sort


@triton.jit(do_not_specialize=("groups", "m"))
def counting_sort(
    targets: Index, counts: tl.tensor, inverse: InverseIndex | None, offsets: Index | None,
    groups: tl.tensor, m: tl.tensor, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Counts each destination's hits. Given `inverse`, it counts down again and fills the order."""
    pdl_wait(PDL)
    positions = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    lines, limit = gather_index(targets, positions, last_end(offsets, groups, m))
    left = tl.atomic_add(counts + lines, 1 if inverse is None else -1, lines < limit, sem="relaxed")
    if inverse is not None:
        end = tl.load(inverse.ends + lines, lines < limit)
        tl.store(inverse.order + end - left, positions, lines < limit)


def _running_sums(counts: torch.Tensor) -> tuple[torch.Tensor]:
    return (counts.cumsum(0, dtype=torch.int32),)


def unordered_inverse(problem: Problem) -> Sorter:
    """The inverse index of the rows alone. A stable sort would take several times as long."""
    ends, targets = problem.indices.offsets, problem.indices.out_rows
    assert targets
    bind_offsets = bind_optional(ends and bind_index(ends))
    programs, binders = ceil_div(problem.m, _BLOCK), [bind_index(targets)]
    fixed: dict[str, Any] = {"groups": problem.row_groups, "m": problem.m, "BLOCK": _BLOCK}
    count, place = (
        Launch(counting_sort, problem.gpu, programs, binders, **fixed) for _ in range(2)
    )

    def sort(arguments: Arguments) -> tuple[InverseIndex | None, InverseIndex | None]:
        offsets, rows = arguments.indices.offsets, arguments.indices.out_rows
        counts = zeros(rows, (targets.limit,), torch.int32)
        count((rows,), counts, None, bind_offsets(offsets))
        (row_ends,) = in_torch(_running_sums, counts, gives=(torch.int32,))
        inverse = InverseIndex(allocate(rows, (problem.m,), torch.int32), row_ends)
        place((rows,), counts, inverse, bind_offsets(offsets))
        return inverse, None

    return sort
