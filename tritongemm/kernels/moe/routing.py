"""Sorts a layer's slots by expert. A slot is one of a token's choices, and becomes one row.

It is a stable counting sort in chunks. A slot's row is the sum of three counts: the slots of all
lower experts, its expert's slots in earlier chunks, and those before it in its own chunk. With a
few chunks, as in decoding, each program counts all of them. Otherwise two more launches come first.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tritongemm.core import symbolic
from tritongemm.core.hardware import Gpu
from tritongemm.core.layout import Layout
from tritongemm.core.rounding import ceil_div, next_power_of_2
from tritongemm.device.ptx.pdl import pdl_launch_dependents, pdl_wait
from tritongemm.device.views import View, offset_of
from tritongemm.kernels.common.binding import bind_optional, bind_view
from tritongemm.runtime.launch import Launch
from tritongemm.runtime.recording import allocate

MAX_EXPERTS = 2**14 - 1  # a program holds a count for each
NO_ROW = tl.constexpr(2**31)  # as unsigned, the -1 of a slot without a row lies above this
_CHUNK = tl.constexpr(128)
_FEW_CHUNKS = 8
_SCAN = tl.constexpr(1024)


class Routing(NamedTuple):
    """All but the weights are int32. Slots that name no expert lie past the last offset."""

    offsets: Any  # where each expert's rows end
    tokens: Any  # of each row
    rows: Any  # of each slot, or -1 if its id names no expert
    weights: Any  # of each row, if they were asked for


@triton.jit
def _load_slots(view: View, slots: tl.tensor, count: tl.tensor, TOP: tl.constexpr) -> tl.tensor:
    return tl.load(view.base + offset_of(view, slots // TOP, slots % TOP), slots < count, other=-1)


@triton.jit
def _keys(
    ids: View, chunk: tl.tensor, count: tl.tensor, experts: tl.tensor, TOP: tl.constexpr
) -> tl.tuple:
    """This chunk's slots and their experts. Whatever names none gets `experts`."""
    slots = chunk * _CHUNK + tl.arange(0, _CHUNK)
    found = _load_slots(ids, slots, count, TOP)
    return slots, tl.where((found >= 0) & (found < experts), found, experts).to(tl.int32)


@triton.jit(do_not_specialize=("count", "experts"))
def count_slots(
    ids: View, table: tl.tensor, count: tl.tensor, experts: tl.tensor, TOP: tl.constexpr,
    BINS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Fills `table`, which is `[chunks + 1, BINS]`, with each chunk's histogram."""
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    counts = tl.histogram(_keys(ids, tl.program_id(0), count, experts, TOP)[1], BINS)
    tl.store(table + tl.program_id(0).to(tl.int64) * BINS + tl.arange(0, BINS), counts)


@triton.jit(do_not_specialize=("chunks",))
def scan_counts(
    table: View, chunks: tl.tensor, BINS: tl.constexpr, PDL: tl.constexpr
) -> None:  # fmt: skip
    """A program turns one expert's counts into those of all earlier chunks, and then the total."""
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    total = 0
    for first in range(0, chunks + 1, _SCAN):
        places = first + tl.arange(0, _SCAN)
        pointers = table.base + places.to(tl.int64) * BINS + tl.program_id(0)
        counts = tl.load(pointers, places < chunks, other=0)
        tl.store(pointers, total + tl.cumsum(counts, 0) - counts, places <= chunks)
        total += tl.sum(counts)


@triton.jit(do_not_specialize=("count", "experts"))
def place_slots(
    ids: View, weights: View | None, table: tl.tensor | None, routing: Routing, count: tl.tensor,
    experts: tl.tensor, TOP: tl.constexpr, BINS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    slots, keys = _keys(ids, tl.program_id(0), count, experts, TOP)
    bins, is_routed = tl.arange(0, BINS), keys < experts
    rows = tl.sum(
        ((keys[:, None] == keys[None, :]) & (slots[:, None] < slots[None, :])).to(tl.int32), 0
    )
    if table is None:
        totals = tl.histogram(keys, BINS)
        earlier = tl.zeros_like(totals)
        for step in range(1, tl.num_programs(0)):
            other = (tl.program_id(0) + step) % tl.num_programs(0)
            counts = tl.histogram(_keys(ids, other, count, experts, TOP)[1], BINS)
            totals += counts
            earlier += tl.where(other < tl.program_id(0), counts, 0)
    else:
        totals = tl.load(table + tl.num_programs(0).to(tl.int64) * BINS + bins, bins <= experts, 0)
        earlier = tl.load(table + tl.program_id(0).to(tl.int64) * BINS + bins, bins <= experts, 0)
    ends = tl.cumsum(totals, 0)
    rows += tl.gather(ends - totals + earlier, keys, 0)

    tl.store(routing.offsets + bins, ends, bins < tl.where(tl.program_id(0) == 0, experts, 0))
    tl.store(routing.tokens + rows, slots // TOP, slots < count)
    tl.store(routing.rows + slots, tl.where(is_routed, rows, -1), slots < count)
    if weights is not None:
        found = _load_slots(weights, slots, count, TOP)
        tl.store(routing.weights + rows, found, slots < count)


def _count_bins(experts: int) -> int:
    return max(32, next_power_of_2(experts + 1))


def prepare(
    gpu: Gpu, ids: Layout, experts: int, weights: Layout | None = None, dtype: Any = None
) -> Callable[[Any, Any], Routing]:
    """Gives a function of the ids and any weights, which are `[tokens, top]`.

    The sorted weights have `dtype`.
    """
    count, bins = ids.rows * ids.columns, symbolic.bucket(_count_bins, experts)
    chunks = ceil_div(count, _CHUNK.value) if count else 1
    fixed: dict[str, Any] = {"count": count, "experts": experts, "BINS": bins, "num_warps": 4}
    fixed["TOP"] = max(1, int(ids.columns))
    binders = [bind_view(ids._replace(indexed_rows=True, indexed_columns=True))]
    bind_weights = bind_optional(
        weights and bind_view(weights._replace(indexed_rows=True, indexed_columns=True))
    )
    histogram, place = (
        Launch(x, gpu, chunks, binders, **fixed) for x in (count_slots, place_slots)
    )
    bind_table = bind_view(Layout(torch.int32, 1, bins, (), 0, 1))
    scan = Launch(scan_counts, gpu, experts + 1, [bind_table], chunks=chunks, BINS=bins)
    has_table = chunks > _FEW_CHUNKS

    def route(given: Any, given_weights: Any) -> Routing:
        table = None
        if has_table:
            histogram((given,), table := allocate(given, (chunks + 1, bins), torch.int32))
            scan((table,))
        offsets, tokens, rows = (
            allocate(given, (n,), torch.int32) for n in (experts, count, count)
        )
        routing = Routing(offsets, tokens, rows, weights and allocate(given, (count,), dtype))
        place((given,), bind_weights(given_weights), table, routing)
        return routing

    return route
