"""Copies rows from one packing to another: for `pack`, for `unpack`, and ahead of a GEMM."""

import math
from collections.abc import Callable

import torch
import triton
import triton.language as tl

from tritongemm.core.hardware import INTERPRETED, Gpu
from tritongemm.core.layout import Layout
from tritongemm.core.rounding import ceil_div, next_power_of_2
from tritongemm.device.epilogue.casts import cast_to_packed
from tritongemm.device.ptx.pdl import pdl_launch_dependents, pdl_wait
from tritongemm.device.scheduler import locate_block
from tritongemm.device.subbyte import int8x4
from tritongemm.device.views import View, addresses
from tritongemm.kernels.common.binding import bind_view, index_dtype
from tritongemm.runtime.launch import Launch

_READERS = {
    "planes": int8x4.read_planes,
    "nibbles": int8x4.read_nibbles,
    "little": int8x4.read_stream,
    "big": int8x4.read_stream,
}
_WRITERS = {
    "planes": int8x4.write_planes,
    "nibbles": int8x4.write_nibbles,
    "little": int8x4.write_stream,
}
_LEAST_WIDTH = 128  # a vector of a plane, so that its padding is written


@triton.jit
def _to_range(
    values: tl.tensor, mask: tl.tensor, fault: tl.tensor, PACKING: tl.constexpr,
    CHECKED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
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
    BOOLEAN: tl.constexpr, CHECKED: tl.constexpr, INDEX: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program READs one tile as int8x4 and WRITEs it. None stands for plain, unpacked values."""
    m, n = m.to(INDEX), n.to(INDEX)
    tile = locate_block(batch, m, n, BLOCK_M, BLOCK_N, tl.program_id(0))
    rows = tile.row + tl.arange(0, BLOCK_M)[:, None]
    columns = tile.column + tl.arange(0, BLOCK_N)[None, :]

    pdl_wait(PDL)
    if READ is None:
        pointers, mask = addresses(source, tile.batch, rows, columns, m, n)
        values = tl.load(pointers, mask, other=0)
        if BOOLEAN:  # as int1, False is -1
            values = tl.where(values, 1, -1 if target.packing.dtype.step == 2 else 0)
        block = int8x4.to_int8x4(_to_range(values, mask, fault, target.packing, CHECKED))
    else:
        block = READ(source, tile.batch, rows, tile.column, m, n, BLOCK_N)
    pdl_launch_dependents(PDL)
    if WRITE is None:
        pointers, mask = addresses(target, tile.batch, rows, columns, m, n)
        tl.store(pointers, int8x4.from_int8x4(block), mask)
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
    block_n = max(_LEAST_WIDTH, min(widest, next_power_of_2(source.columns)))
    block_m = min(elements // block_n, 64)
    tiles = ceil_div(source.rows, block_m) * ceil_div(source.columns, block_n)
    return Launch(
        recode, gpu, math.prod(batch) * tiles, (bind_view(source), bind_view(target)),
        batch=batch, m=source.rows, n=source.columns, BLOCK_M=block_m, BLOCK_N=block_n,
        READ=source.packing and _READERS[source.packing.order],
        WRITE=target.packing and _WRITERS[target.packing.order],
        BOOLEAN=source.dtype == torch.bool, CHECKED=checked,
        INDEX=index_dtype(source.rows, source.columns),
    )  # fmt: skip
