"""Turns layouts into kernel arguments.

All the work is done when a GEMM is planned. The result is a binder, to which each call passes only
its tensor.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton.language as tl

from tritongemm.core.bundles import maker
from tritongemm.core.conv_geometry import ConvGeometry
from tritongemm.core.dtypes import type_name
from tritongemm.core.layout import Layout, Quantization
from tritongemm.core.minifloats import MINIFLOATS
from tritongemm.core.problem import Arguments, IndexLayout, OperandTensors, Problem, is_beyond_int32
from tritongemm.core.rounding import ceil_div
from tritongemm.core.tile_config import TileConfig
from tritongemm.device.im2col import Im2col
from tritongemm.device.indexing import Index
from tritongemm.device.mainloop_inputs import MainloopInputs, OperandInputs
from tritongemm.device.traits import constant
from tritongemm.device.views import View, encode_size
from tritongemm.runtime.parameters import Binder, Reinterpreted

_NATIVE = {torch.float8_e4m3fn: tl.float8e4nv, torch.float8_e5m2: tl.float8e5}
_NONE: Any = None
NO_TENSORS = Arguments(OperandTensors(_NONE), OperandTensors(_NONE), _NONE)


def triton_dtype(dtype: torch.dtype) -> tl.dtype:
    return tl.uint8 if dtype in MINIFLOATS else getattr(tl, type_name(dtype))


def index_dtype(*sizes: int) -> tl.dtype:
    return tl.int64 if is_beyond_int32(*sizes) else tl.int32


def _with_base(template: View | Index) -> Binder:
    """`_replace(base=tensor)`, at a quarter of its cost."""
    make, (_, *rest) = maker(type(template)), template
    return lambda tensor: make((tensor, *rest))


def bind_view(layout: Layout, *, broadcast: bool = False, native: bool = False) -> Binder:
    """With `broadcast`, an axis of stride 0 is left out of the addresses altogether.

    Float8 comes as bytes, or with `native` as Triton's own type.
    """
    packing, minifloat, layout = layout.packing, not native and layout.minifloat, layout.stored
    row_stride, column_stride = (
        tl.constexpr(0) if broadcast and not stride else stride
        for stride in (layout.row_stride, layout.column_stride)
    )
    bind = _with_base(
        View(
            base=None,
            batch_strides=layout.batch_strides,
            row_stride=row_stride,
            column_stride=column_stride,
            row_run=tl.constexpr(layout.transposed.run),
            column_run=tl.constexpr(layout.run),
            # Triton 3.6 cannot compare a tuple with None if the tuple holds one.
            packing=constant(packing) if packing else tl.constexpr(0),
            minifloat=tl.constexpr(minifloat.exponent_bits if minifloat else 0),
        )
    )
    if packing or layout.dtype not in MINIFLOATS:
        return bind
    seen = _NATIVE[layout.dtype] if native else tl.uint8
    return lambda tensor: bind(Reinterpreted(tensor, seen))


def as_elements(layout: Layout, dtype: torch.dtype) -> Layout:
    """The same rows, which must be whole vectors, counted in elements of another type."""

    def counted(size: int) -> int:
        return ceil_div(size * layout.dtype.itemsize, dtype.itemsize)

    strides, pitch = tuple(map(counted, layout.batch_strides)), counted(layout.row_stride)
    return Layout(dtype, layout.rows, counted(layout.columns), strides, pitch, 1, zero_padded=True)


def reinterpreting(bind: Binder, dtype: torch.dtype) -> Binder:
    return lambda tensor: bind(Reinterpreted(tensor, triton_dtype(dtype)))


def bind_optional(binder: Binder | None) -> Callable[[Any], Any]:
    """Without a binder, the kernel gets None."""
    return binder or (lambda _: None)


def bind_index(index: IndexLayout) -> Binder:
    stride, slot_stride, *_ = *index.strides, 0
    limit = min(index.limit, torch.iinfo(index.dtype).max + 1)  # below every negative index
    return _with_base(
        Index(
            base=None,
            stride=stride,
            slot_stride=slot_stride,
            encoded_limit=encode_size(limit),
            width=tl.constexpr(int(index.width)),
            along_k=tl.constexpr(index.along_k),
            is_im2col=tl.constexpr(False),
        )
    )


def bind_im2col(
    conv: ConvGeometry, tap_length: int = 0, channels: int = 0, is_filter: bool = False
) -> Im2col:
    sizes = {"images": conv.images}
    sizes["height"], sizes["width"] = conv.image
    sizes["down"], sizes["across"] = conv.positions
    fixed = {"tap_length": tap_length, "channels": channels, "is_filter": is_filter}
    fixed["filter_height"], fixed["filter_width"] = conv.size
    fixed["stride_down"], fixed["stride_across"] = conv.stride
    fixed["padding_above"], fixed["padding_left"] = conv.padding
    fixed |= {"pooled": conv.pool is not None, "is_im2col": True}
    return Im2col(
        **{name: encode_size(size) for name, size in sizes.items()},
        **{name: tl.constexpr(value) for name, value in fixed.items()},
    )


def bind_operand_inputs(
    operand: Layout, bind_lines: Binder | None = None
) -> Callable[[OperandTensors, Any], OperandInputs]:
    """Gives a function of the operand's tensors and of its index."""
    quantization = operand.quantization or Quantization(None, None, 0)
    make, sizes = maker(OperandInputs), (quantization.group_size, quantization.block_rows)
    group_size, block_rows = map(tl.constexpr, sizes)
    scale, zero = (x and bind_view(x) for x in (quantization.scale, quantization.zero))
    return lambda tensors, lines: make((
        bind_lines and bind_lines(lines), scale and scale(tensors.scale),
        zero and zero(tensors.zero), group_size, block_rows,
    ))  # fmt: skip


def _bind_taps(problem: Problem, per_element: int, is_filter: bool) -> Binder:
    assert problem.conv
    length, channels = (ceil_div(n, per_element) for n in (problem.tap_length, problem.a.columns))
    im2col = bind_im2col(problem.conv, length, channels, is_filter)
    return lambda _: im2col


def bind_mainloop_inputs(
    problem: Problem, tile: TileConfig, a_per_element: int = 1, b_per_element: int = 1
) -> Callable[[Arguments], MainloopInputs]:
    """The last two count the values of a, and of b, that the kernel loads as one element."""
    indices = problem.indices
    a_lines, b_lines, offsets = (
        index and bind_index(index) for index in (indices.a, indices.b, indices.offsets)
    )
    if problem.conv:
        a_lines = _bind_taps(problem, a_per_element, is_filter=False)
        b_lines = _bind_taps(problem, b_per_element, is_filter=True)
    a, b = bind_operand_inputs(problem.a, a_lines), bind_operand_inputs(problem.b, b_lines)
    row_offsets, k_offsets = (None, offsets) if problem.k_groups else (offsets, None)
    make, k_weights, grouped = maker(MainloopInputs), None, tl.constexpr(bool(offsets))
    if weights := indices.k_weights:
        (stride,) = weights.strides
        row = Layout(weights.dtype, 1, problem.k, (), 0, stride, indexed_columns=True)
        k_weights = bind_view(row)
    sides = tile.height * tile.cluster, tile.width * tile.cluster_n
    triangle = problem.triangle and encode_size(problem.count_in_triangle(*sides))

    def bind(arguments: Arguments) -> MainloopInputs:
        tensors = arguments.indices
        return make((
            a(arguments.a, tensors.a), b(arguments.b, tensors.b),
            row_offsets and row_offsets(tensors.offsets), k_offsets and k_offsets(tensors.offsets),
            k_weights and k_weights(tensors.k_weights), triangle, arguments.limit, grouped,
        ))  # fmt: skip

    reads_tensors = problem.is_gather_scatter or problem.a.quantization or problem.b.quantization
    return bind if reads_tensors or problem.limited else bind_once(bind)


def bind_once(bind: Callable[[Arguments], Any]) -> Callable[[Arguments], Any]:
    """For a bundle that holds no tensor, and so is the same in every call."""
    bundle = bind(NO_TENSORS)
    return lambda _: bundle
