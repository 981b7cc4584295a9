"""Quantizes blocks of a matrix symmetrically, each by its own scale.

A block's largest magnitude becomes the type's largest value. With one bit, the scale is the mean
magnitude instead. A block of zeros gets the scale 0, and one with Inf or NaN the scale Inf. The
values of both are zeros.
"""

import math

import torch
import triton
import triton.language as tl

from tritongemm.core.hardware import INTERPRETED, WARP_THREADS, Gpu
from tritongemm.core.layout import Layout
from tritongemm.core.minifloats import E2M1, MINIFLOATS, Minifloat
from tritongemm.core.packing import PackedDtype
from tritongemm.core.rounding import ceil_div, next_power_of_2
from tritongemm.device.epilogue.casts import cast, divide
from tritongemm.device.ptx.pdl import pdl_launch_dependents, pdl_wait
from tritongemm.device.ptx.scalar import RUNS_ASM
from tritongemm.device.scheduler import batch_of
from tritongemm.device.subbyte.minifloats import encode
from tritongemm.device.traits import Traits
from tritongemm.device.views import View, addresses
from tritongemm.kernels.common.binding import bind_view, index_dtype
from tritongemm.runtime.launch import Launch

_USUAL = 2**16 if INTERPRETED else 2**11  # elements for a program, where blocks are small
_MOST = 2**14  # that a program holds at once
_IN_A_THREAD = 32


class QuantizeTraits(Traits):
    minifloat: Minifloat | None
    has_float8: bool  # the GPU converts to it
    most: float  # the type's largest value
    is_sign: bool  # the type is `int1`
    group_size: int  # a block's length along K; 0 for all of it
    # A program takes `count` blocks, and this many of their rows and columns at a time.
    count: int
    rows: int
    columns: int
    is_whole: bool  # that is all of them, so it reads them only once
    index_dtype: tl.dtype


@triton.jit
def _places(
    view: View, batch: tl.tuple, blocks: tl.tuple, row: tl.tensor, column: tl.tensor,
    TRAITS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """`addresses` of the piece of each block that starts at this row and column of it."""
    top, left, bottom, right = blocks
    rows = top + row + tl.arange(0, TRAITS.rows)[None, :, None]
    columns = left + column + tl.arange(0, TRAITS.columns)[None, None, :]
    return addresses(view, batch, rows, columns, bottom, right)


@triton.jit
def _size(values: tl.tensor, TRAITS: tl.constexpr) -> tl.tensor:
    """Each block's largest magnitude, or for signs their sum. A maximum would drop NaN."""
    sizes = tl.where(values == values, tl.abs(values), float("inf"))
    if TRAITS.is_sign:
        return tl.sum(tl.sum(sizes, 2), 1)[:, None, None]
    else:
        return tl.max(tl.max(sizes, 2), 1)[:, None, None]


@triton.jit
def _ratios(values: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Rounded as by `divide`, which for each value would take longer than its load."""
    if RUNS_ASM and values.dtype == tl.float32:  # the interpreter does not fuse an FMA
        # This keeps the reciprocal and the remainder from overflow and underflow.
        power = tl.where(scale < 1.0, 2.0**64, 2.0**-64)
        values, scale = values * power, scale * power
        reciprocal = divide(tl.full((), 1, tl.float32), scale)
        estimate = values * reciprocal
        return tl.fma(tl.fma(-estimate, scale, values), reciprocal, estimate)
    else:
        return divide(values, scale)


@triton.jit
def _codes(values: tl.tensor, scale: tl.tensor, TRAITS: tl.constexpr) -> tl.tensor:
    if TRAITS.is_sign:
        return tl.where(values < 0, -1, 1)
    else:
        is_usable = (scale > 0) & (scale < float("inf"))
        ratios = tl.where(is_usable, _ratios(values, scale), 0)
        if TRAITS.minifloat is None:  # a subnormal scale is coarse, and may be too small
            return cast(tl.maximum(tl.minimum(ratios, TRAITS.most), -TRAITS.most), tl.int8)
        else:
            return encode(ratios.to(tl.float32), TRAITS.minifloat, TRAITS.has_float8)


@triton.jit(do_not_specialize=("m", "k", "group_rows"))
def quantize(
    x: View, out: View, scales: View, batch: tl.tuple, m: tl.tensor, k: tl.tensor,
    group_rows: tl.tensor, TRAITS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes consecutive blocks of one matrix. It finds their scales, and then divides."""
    m, k = m.to(TRAITS.index_dtype), k.to(TRAITS.index_dtype)
    WIDE: tl.constexpr = tl.float64 if x.base.dtype.element_ty.is_fp64() else tl.float32
    length = TRAITS.group_size if TRAITS.group_size else k
    down, across = tl.cdiv(m, group_rows), tl.cdiv(k, length) if TRAITS.group_size else 1
    programs = tl.cdiv(down * across, TRAITS.count)  # for each matrix
    matrix = batch_of(batch, tl.program_id(0) // programs)
    block = tl.program_id(0) % programs * TRAITS.count + tl.arange(0, TRAITS.count)[:, None, None]
    top, left = block // across * group_rows, block % across * TRAITS.group_size
    bottom, right = tl.minimum(top + group_rows, m), tl.minimum(left + length, k)
    blocks = top, left, bottom, right
    height, width = tl.minimum(group_rows, m), tl.minimum(length, k)

    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    if TRAITS.is_whole:
        values = tl.load(*_places(x, matrix, blocks, 0, 0, TRAITS), other=0).to(WIDE)
        size = _size(values, TRAITS)
    else:
        size = tl.zeros((TRAITS.count, 1, 1), WIDE)
        for row in range(0, height, TRAITS.rows):
            for column in range(0, width, TRAITS.columns):
                piece = tl.load(*_places(x, matrix, blocks, row, column, TRAITS), other=0)
                found = _size(piece.to(WIDE), TRAITS)
                size = size + found if TRAITS.is_sign else tl.maximum(size, found)
    count = (bottom - top).to(WIDE) * (right - left) if TRAITS.is_sign else TRAITS.most
    scale = divide(size, tl.cast(count, WIDE)).to(scales.base.dtype.element_ty)
    pointers, mask = addresses(scales, matrix, block // across, block % across, down, across)
    tl.store(pointers, scale, mask)

    if TRAITS.is_whole:
        pointers, mask = _places(out, matrix, blocks, 0, 0, TRAITS)
        tl.store(pointers, _codes(values, scale.to(WIDE), TRAITS), mask)
    else:
        for row in range(0, height, TRAITS.rows):  # they are still in L2
            for column in range(0, width, TRAITS.columns):
                piece = tl.load(*_places(x, matrix, blocks, row, column, TRAITS), other=0)
                codes = _codes(piece.to(WIDE), scale.to(WIDE), TRAITS)
                targets, present = _places(out, matrix, blocks, row, column, TRAITS)
                tl.store(targets, codes, present)


def stored_dtype(dtype: torch.dtype | PackedDtype) -> torch.dtype:
    """What the kernel writes. For a packed type that is int8, with the codes of float4."""
    return dtype if isinstance(dtype, torch.dtype) else torch.int8


def _type_traits(dtype: torch.dtype | PackedDtype) -> tuple[Minifloat | None, float]:
    if isinstance(dtype, PackedDtype):
        return E2M1 if dtype.is_floating_point else None, dtype.max
    minifloat = MINIFLOATS.get(dtype)
    return minifloat, minifloat.max if minifloat else torch.iinfo(dtype).max


def prepare(
    gpu: Gpu, batch: tuple[int, ...], x: Layout, scales: Layout, dtype: torch.dtype | PackedDtype,
    group_size: int | None, group_rows: int,
) -> Launch:  # fmt: skip
    """It takes x, a contiguous tensor for the values, and the scales."""
    m, k = x.rows, x.columns
    length = int(next_power_of_2(group_size or k))
    columns = min(length, _MOST)
    rows = min(next_power_of_2(group_rows), _MOST // columns)
    count = max(1, _USUAL // (rows * columns))
    minifloat, most = _type_traits(dtype)
    traits = QuantizeTraits(
        minifloat=minifloat, most=float(most), is_sign=dtype == PackedDtype(1, signed=True),
        has_float8=gpu.rates.float8 > 0, group_size=group_size or 0,
        count=count, rows=rows, columns=columns, is_whole=length == columns and group_rows <= rows,
        index_dtype=index_dtype(m + group_rows, k + length, scales.rows * scales.columns),
    )  # fmt: skip
    # No vector may run from one block into the next.
    is_cut = bool(group_size and group_size % 16)
    layouts = x, Layout.dense(stored_dtype(dtype), batch, m, k)
    binders = [bind_view(y._replace(indexed_rows=True, indexed_columns=is_cut)) for y in layouts]
    bind_scales = bind_view(scales._replace(indexed_rows=True, indexed_columns=True))
    programs = math.prod(batch) * ceil_div(scales.rows * scales.columns, count)
    warps = min(16, max(4, count * rows * columns // (WARP_THREADS * _IN_A_THREAD)))
    return Launch(
        quantize, gpu, programs, [*binders, bind_scales],
        batch=batch, m=m, k=k, group_rows=group_rows, TRAITS=traits, num_warps=warps,
    )  # fmt: skip
