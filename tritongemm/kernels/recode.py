"""Copies rows from one packing to another: packing, unpacking, and the copies before a loop."""

import math
from collections.abc import Callable

import torch
import triton
import triton.language as tl

from tritongemm.device import quads
from tritongemm.device.casts import cast_to_packed
from tritongemm.device.ptx import admit_next_kernel, await_previous_kernel
from tritongemm.device.scheduler import locate_block
from tritongemm.device.views import View, addresses
from tritongemm.hardware import INTERPRETED, Gpu
from tritongemm.kernels.binding import bind_view, index_dtype
from tritongemm.launch import Launch
from tritongemm.layout import Layout
from tritongemm.rounding import ceil_div

_READERS = {
    "planes": quads.read_planes,
    "nibbles": quads.read_nibbles,
    "little": quads.read_stream,
    "big": quads.read_stream,
}
_WRITERS = {
    "planes": quads.write_planes,
    "nibbles": quads.write_nibbles,
    "little": quads.write_stream,
}
_LEAST_WIDTH = 128  # a vector of a plane, so that its padding is written


@triton.jit
def _to_range(
    values: tl.tensor,
    mask: tl.tensor,
    fault: tl.tensor,
    PACKING: tl.constexpr,
    CHECKED: tl.constexpr,
) -> tl.tensor:
    if values.dtype.is_int_unsigned():  # so that it can meet a negative bound
        values = tl.minimum(values, 256) if values.dtype != tl.uint8 else values
        values = values.to(tl.int32)
    elif values.dtype.primitive_bitwidth < 32:
        values = values.to(tl.int32)
    in_range = cast_to_packed(values, PACKING)
    if CHECKED:
        tl.store(fault, 1, tl.max(((in_range != values) & mask).to(tl.int32)) > 0)
    return tl.where(mask, in_range, 0)


@triton.jit(do_not_specialize=("m", "n"), do_not_specialize_on_alignment=("fault",))
def recode(
    source: View, target: View, fault: tl.tensor, batch: tl.tuple, m: tl.tensor, n: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, READ: tl.constexpr, WRITE: tl.constexpr,
    BOOLEAN: tl.constexpr, CHECKED: tl.constexpr, INDEX: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    m, n = m.to(INDEX), n.to(INDEX)
    tile = locate_block(batch, m, n, BLOCK_M, BLOCK_N, tl.program_id(0))
    rows = tile.row + tl.arange(0, BLOCK_M)[:, None]
    columns = tile.column + tl.arange(0, BLOCK_N)[None, :]

    await_previous_kernel(OVERLAP)
    if READ is None:
        pointers, mask = addresses(source, tile.batch, rows, columns, m, n)
        values = tl.load(pointers, mask, other=0)
        if BOOLEAN:  # as int1, False is -1
            values = tl.where(values, 1, -1 if target.packing.dtype.step == 2 else 0)
        block = quads.to_quads(_to_range(values, mask, fault, target.packing, CHECKED))
    else:
        block = READ(source, tile.batch, rows, tile.column, m, n, BLOCK_N)
    admit_next_kernel(OVERLAP)
    if WRITE is None:
        pointers, mask = addresses(target, tile.batch, rows, columns, m, n)
        tl.store(pointers, quads.from_quads(block), mask)
    else:
        WRITE(block, target, tile.batch, rows, tile.column, m, n)


def prepare(
    gpu: Gpu, batch: tuple[int, ...], source: Layout, target: Layout, checked: bool = False
) -> Callable[[tuple[torch.Tensor, torch.Tensor], torch.Tensor | None], None]:
    """Gives a function of both tensors and a fault flag.

    Plain values are cast to the target's type. If `checked`, one that this changes sets the flag.
    """
    elements = 2**16 if INTERPRETED else 2**13
    widest = _LEAST_WIDTH if source.row_stride == 1 else elements // 4
    block_n = max(_LEAST_WIDTH, min(widest, triton.next_power_of_2(source.columns)))
    block_m = min(elements // block_n, 64)
    tiles = ceil_div(source.rows, block_m) * ceil_div(source.columns, block_n)
    return Launch(
        recode,
        gpu,
        math.prod(batch) * tiles,
        (bind_view(source), bind_view(target)),
        *(batch, source.rows, source.columns, block_m, block_n),
        source.packing and _READERS[source.packing.order],
        target.packing and _WRITERS[target.packing.order],
        source.dtype == torch.bool,
        checked,
        index_dtype(source.rows, source.columns),
        num_warps=4,
    )
