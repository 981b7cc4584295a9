"""Turns layouts into kernel arguments. All work is done once; a call adds only the tensor."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.experimental.gluon import language as gl

from tritongemm.core.conv_geometry import ConvGeometry
from tritongemm.core.hardware import INTERPRETED
from tritongemm.core.layout import Layout
from tritongemm.core.problem import Arguments, IndexLayout, Problem, is_beyond_int32, type_name
from tritongemm.core.rounding import ceil_div
from tritongemm.device.epilogue.apply import Epilogue
from tritongemm.device.im2col import Im2col
from tritongemm.device.indexing import Index, Indices
from tritongemm.device.subbyte.bit_planes import Encoding
from tritongemm.device.views import View, encode_size
from tritongemm.runtime.triton_internals import Binder


def triton_dtype(dtype: torch.dtype) -> tl.dtype:
    return getattr(tl, type_name(dtype))


def index_dtype(*sizes: int) -> tl.dtype:
    return tl.int64 if is_beyond_int32(*sizes) else tl.int32


def constant(value: Any) -> Any:
    """An object inside a tuple of arguments. The interpreter would not unwrap a constexpr."""
    return value if INTERPRETED else tl.constexpr(value)


def bind_view(layout: Layout, *, broadcast: bool = False) -> Binder:
    """With `broadcast`, an axis of stride 0 is left out of the addresses altogether."""
    packing, layout = layout.packing, layout.stored
    strides = [layout.row_stride, layout.column_stride]
    fields = (
        layout.batch_strides,
        *(tl.constexpr(0) if broadcast and not stride else stride for stride in strides),
        tl.constexpr(layout.vector if layout.transposed.rows_vectorized else 1),
        tl.constexpr(layout.vector if layout.rows_vectorized else 1),
        constant(packing) if packing else tl.constexpr(0),  # with None, 3.6 cannot test the tuple
    )
    return lambda tensor: View(tensor, *fields)


def as_elements(layout: Layout, dtype: torch.dtype) -> Layout:
    """Rows of whole vectors, counted in another type."""

    def counted(size: int) -> int:
        return ceil_div(size * layout.dtype.itemsize, dtype.itemsize)

    strides, pitch = tuple(map(counted, layout.batch_strides)), counted(layout.row_stride)
    return Layout(dtype, layout.rows, counted(layout.columns), strides, pitch, 1, zero_padded=True)


def reinterpreting(bind: Binder, dtype: torch.dtype) -> Binder:
    return lambda tensor: bind(triton.reinterpret(tensor, triton_dtype(dtype)))


def _encoding(problem: Problem) -> Encoding | None:
    if problem.metric or not any(problem.sums):
        return None
    a, b = problem.a.integer_type, problem.b.integer_type
    k = 0 if problem.conv else problem.k  # the windows' sums have this term
    return Encoding(a.step * b.step, a.min, b.min, -k * a.min * b.min)


def bind_optional(binder: Binder | None) -> Callable[[Any], Any]:
    return binder or (lambda _: None)


def bind_index(lookup: IndexLayout) -> Binder:
    stride, slot_stride = (*lookup.strides, 0)[:2]
    limit = min(lookup.limit, torch.iinfo(lookup.dtype).max + 1)  # below every negative index
    constants = tl.constexpr(lookup.width), tl.constexpr(lookup.along_k), tl.constexpr(False)
    fields = (stride, slot_stride, encode_size(limit), *constants)
    return lambda tensor: Index(tensor, *fields)


def bind_im2col(
    conv: ConvGeometry, tap_length: int = 0, channels: int = 0, is_filter: bool = False
) -> Im2col:
    sizes = map(encode_size, (conv.images, *conv.image, *conv.positions))
    geometry = (*conv.size, *conv.stride, *conv.padding, conv.pool is not None)
    constants = (*geometry, tap_length, channels, is_filter, True)
    return Im2col._make([*sizes, *map(tl.constexpr, constants)])


def _bind_taps(problem: Problem, per_element: int, is_filter: bool) -> Callable[[Any], Im2col]:
    assert problem.conv
    length, channels = (ceil_div(n, per_element) for n in (problem.tap_length, problem.a.columns))
    im2col = bind_im2col(problem.conv, length, channels, is_filter)
    return lambda _: im2col


def _bundle(
    kind: Any, binders: Sequence[Any], fixed: list[Any], pick: Callable[[Arguments], Sequence[Any]]
) -> Callable[[Arguments], Any]:
    """Makes a NamedTuple of what each binder, if there is one, makes of its tensor."""
    if not any(binders):
        empty = kind._make([*binders, *fixed])
        return lambda _: empty
    return lambda arguments: kind._make(
        [bind and bind(x) for bind, x in zip(binders, pick(arguments), strict=True)] + fixed
    )


def bind_indices(
    problem: Problem, per_element: tuple[int, int] = (1, 1)
) -> Callable[[Arguments], Indices]:
    """`per_element` counts the values of a, and of b, that a loop loads as one element."""
    a, b, ends, weights, *_ = problem.indices
    row_offsets, k_offsets = (None, ends) if problem.k_groups else (ends, None)
    binders = [lookup and bind_index(lookup) for lookup in (a, b, row_offsets, k_offsets)]
    if problem.conv:
        binders[:2] = map(_bind_taps, [problem] * 2, per_element, (False, True))
    row = weights and Layout(
        weights.dtype, 1, problem.k, (), 0, weights.strides[0], indexed_columns=True
    )
    scale, zero, group_size = problem.decoding or (None, None, 0)
    binders += [layout and bind_view(layout) for layout in (row, scale, zero)]
    fixed = [tl.constexpr(group_size), tl.constexpr(bool(ends))]
    return _bundle(Indices, binders, fixed, lambda x: x.indices[:3] + x.indices[2:4] + x.decoding)


def _activation(problem: Problem) -> str | None:
    """A cast to an unsigned type is a ReLU already."""
    out, averages = problem.out, problem.conv and problem.conv.pool == "avg"
    unsigned = not (out.packing.dtype.signed if out.packing else out.dtype.is_signed)
    return (
        None if problem.activation == "relu" and unsigned and not averages else problem.activation
    )


def bind_epilogue(problem: Problem) -> Callable[[Arguments], Epilogue]:
    layouts = (*problem.epilogue, *problem.sums)
    binders = [layout and bind_view(layout, broadcast=True) for layout in layouts]
    binders += [lookup and bind_index(lookup) for lookup in problem.indices[-2:]]
    dtypes = [triton_dtype(dtype) for dtype in (problem.epilogue_dtype, problem.out.dtype)]
    conv = problem.conv
    has_c = problem.epilogue.c is not None
    options = (has_c, problem.has_alpha, problem.scales_bias, problem.atomic_add, problem.best_of > 0)
    fixed = [_encoding(problem), conv and bind_im2col(conv), *map(tl.constexpr, options)]
    fixed += map(tl.constexpr, (problem.modular, _activation(problem)))
    fixed += map(constant, (conv and conv.pool, problem.metric, *dtypes, problem.out.packing))
    return _bundle(Epilogue, binders, fixed, lambda x: x.epilogue + x.sums + x.indices[-2:])


def tma_can_store(layout: Layout) -> bool:
    # TMA stores whole vectors, even past the end of a ragged row.
    return layout.rows_vectorized


def shared_layout(dtype: torch.dtype, length: int, swizzled: bool = True) -> gl.NVMMASharedLayout:
    line_bytes = length * dtype.itemsize
    swizzle = min(128, line_bytes) if swizzled and line_bytes >= 32 else 0
    return gl.NVMMASharedLayout(swizzle, 8 * dtype.itemsize, rank=3)


@dataclasses.dataclass(frozen=True)
class Buffer:
    """Holds one block of an operand, in shared memory."""

    dtype: gl.dtype
    lines: int
    length: int
    layout: gl.NVMMASharedLayout

    @classmethod
    def of(cls, dtype: torch.dtype, lines: int, length: int, swizzled: bool = True) -> "Buffer":
        return cls(triton_dtype(dtype), lines, length, shared_layout(dtype, length, swizzled))


class TensorMap(NamedTuple):
    """A layout as three TMA axes: matrix, line and element.

    The matrix axis steps by the greatest common divisor of the batch strides. That reaches
    every matrix of any number of batch axes, broadcast or not.
    """

    shape: list[int]
    strides: list[int]
    block: list[int]
    matrix_strides: tuple[int, ...]
    transposed: bool

    @classmethod
    def of(cls, layout: Layout, batch: tuple[int, ...], rows: int, columns: int) -> "TensorMap":
        if packing := layout.packing:
            batch += (packing.planes,) * (packing.order == "planes")
            layout, columns = layout.stored, columns // packing.per_word
        transposed = not layout.rows_aligned
        if transposed:
            layout, rows, columns = layout.transposed, columns, rows
        pitch = layout.row_stride or layout.vector
        unit = math.gcd(*layout.batch_strides) or pitch
        steps = tuple(stride // unit for stride in layout.batch_strides)
        matrices = 1 + sum((size - 1) * step for size, step in zip(batch, steps, strict=True))
        shape = [matrices, layout.rows, layout.columns]
        return cls(shape, [unit, pitch, 1], [1, rows, columns], steps, transposed)

    def bind(self, descriptor_type: type, *extra: Any) -> Binder:
        fields: dict[str, Any] = {}

        def bind(tensor: torch.Tensor) -> Any:
            # The constructor's checks cost more than a launch, so only the first call runs it.
            if not fields:
                first = descriptor_type(tensor, self.shape, self.strides, self.block, *extra)
                fields.update(vars(first), base=None)
            descriptor: Any = object.__new__(descriptor_type)
            descriptor.__dict__.update(fields, base=tensor)
            return descriptor

        return bind
