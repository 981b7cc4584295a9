"""Lists the rows that pass a threshold, from the bit for each score that the GEMM stored.

The bits are counted in segments of the database. A prefix sum of those counts gives each segment
its place in the results, where it lists its rows and scores them again.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from tritongemm.core.layout import Layout
from tritongemm.core.problem import Arguments, Problem
from tritongemm.core.rounding import ceil_div
from tritongemm.device.ptx.pdl import pdl_wait
from tritongemm.device.ptx.scalar import count_ones
from tritongemm.device.views import View, addresses
from tritongemm.kernels.common.binding import bind_optional, bind_view
from tritongemm.kernels.topk.scoring import score_rows, words_at_once
from tritongemm.runtime.launch import Launch
from tritongemm.runtime.recording import allocate, in_torch

_SEGMENT_WORDS = tl.constexpr(1024)
_SCORED_AT_ONCE = tl.constexpr(16)

Results = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


@triton.jit
def _segment(hits: View, mask: View, segments: tl.tensor, n: tl.tensor) -> tl.tuple:
    """This program's words of hits, and the row of each one's lowest bit."""
    query, length = tl.program_id(0) // segments, tl.cdiv(n, 32)
    places = tl.program_id(0) % segments * _SEGMENT_WORDS + tl.arange(0, _SEGMENT_WORDS)
    pointers, exists = addresses(hits, (0, 0), query + 0 * places, places, query + 1, length)
    words, first_rows = tl.load(pointers, exists, other=0), places.to(tl.int64) * 32
    if mask is not None:
        pointers, exists = addresses(mask, (0, 0), 0 * places, places, 1, length)
        words &= tl.load(pointers, exists, other=0)
    last = (1 << (n % 32).to(tl.int32)) - 1  # the GEMM leaves any bits past the last row
    return words & tl.where(places < n // 32, -1, tl.where(places == n // 32, last, 0)), first_rows


@triton.jit(do_not_specialize=("segments", "n"))
def count_hits(
    hits: View, mask: View, counts: tl.tensor, segments: tl.tensor, n: tl.tensor, PDL: tl.constexpr
) -> None:
    pdl_wait(PDL)
    words, _ = _segment(hits, mask, segments, n)
    tl.store(counts + tl.program_id(0), tl.sum(count_ones(words)))


@triton.jit(do_not_specialize=("segments", "n", "words"))
def list_hits(
    hits: View, mask: View, queries: View, database: View,
    query_ones: tl.tensor, row_ones: tl.tensor, ends: tl.tensor,
    offsets: tl.tensor, scores: tl.tensor, indices: tl.tensor,
    segments: tl.tensor, n: tl.tensor, words: tl.tensor,
    METRIC: tl.constexpr, WORDS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program stores the hits of one segment for one query, by rising index."""
    work = tl.program_id(0)
    query, segment = work // segments, work % segments
    pdl_wait(PDL)
    start, end = tl.load(ends + work - 1, work > 0, other=0), tl.load(ends + work)
    tl.store(offsets + query, start, segment == 0)
    tl.store(offsets + query + 1, end, work == tl.num_programs(0) - 1)
    if start == end:
        return

    left, first_rows = _segment(hits, mask, segments, n)
    counts = count_ones(left)
    before = tl.cumsum(counts, 0) - counts
    for i in range(tl.max(counts)):
        bit = left & -left
        tl.store(indices + start + (before + i), first_rows + count_ones(bit - 1), left != 0)
        left -= bit
    tl.debug_barrier()
    for first in range(start, end, _SCORED_AT_ONCE):
        places = first + tl.arange(0, _SCORED_AT_ONCE)
        rows = tl.load(indices + places, places < end, other=n)
        found = score_rows(
            queries, database, query_ones, row_ones, query, rows, n, words, METRIC, WORDS
        )
        tl.store(scores + places, found, places < end)


def _room_for(counts: torch.Tensor, dtype: torch.dtype) -> Results:
    """Each segment's end, and empty scores and indices. This waits for the GPU."""
    ends = counts.cumsum(0)
    total = int(ends[-1])
    return ends, ends.new_empty(total, dtype=dtype), ends.new_empty(total)


def prepare(
    scan: Problem, mask: Layout | None, dtype: torch.dtype
) -> Callable[[Arguments, torch.Tensor | None], Results]:
    """Gives a function of the finished scan's arguments, and of the words of any packed mask."""
    segments = ceil_div(scan.n, 32 * _SEGMENT_WORDS.value)
    programs = scan.m * segments
    bits = bind_view(scan.out.stored), bind_optional(mask and bind_view(mask.stored))
    queries, database = scan.a.stored, scan.b.stored
    count = Launch(count_hits, scan.gpu, programs, bits, segments=segments, n=scan.n)
    store = Launch(
        list_hits, scan.gpu, programs, (*bits, bind_view(queries), bind_view(database)),
        segments=segments, n=scan.n, words=queries.columns,
        METRIC=scan.metric, WORDS=words_at_once(queries),
    )  # fmt: skip

    def run(scanned: Arguments, mask: torch.Tensor | None) -> Results:
        a, b, hits = scanned.a, scanned.b, scanned.out
        counts, offsets = (allocate(hits, (size,), torch.int64) for size in (programs, scan.m + 1))
        count((hits, mask), counts)
        gives = torch.int64, dtype, torch.int64
        ends, scores, indices = in_torch(_room_for, counts, dtype, gives=gives)
        store((hits, mask, a.data, b.data), a.sums, b.sums, ends, offsets, scores, indices)
        return offsets, scores, indices

    return run
