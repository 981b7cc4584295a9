"""TMA descriptors, and the buffers in shared memory that they fill."""

import dataclasses
from typing import Any, NamedTuple

import torch
from triton.experimental.gluon import language as gl

from tritongemm.core import symbolic
from tritongemm.core.layout import Layout
from tritongemm.core.minifloats import MINIFLOATS
from tritongemm.kernels.common.binding import reinterpreting, triton_dtype
from tritongemm.runtime.parameters import Binder, Descriptor


def tma_can_store(layout: Layout) -> bool:
    # TMA stores whole vectors, even past the end of a ragged row.
    return layout.rows_vectorized


def shared_layout(dtype: torch.dtype, length: int, swizzled: bool = True) -> gl.NVMMASharedLayout:
    line_bytes = length * dtype.itemsize
    swizzle = min(128, line_bytes) if swizzled and line_bytes >= 32 else 0
    return gl.NVMMASharedLayout(swizzle, 8 * dtype.itemsize, rank=3)


@dataclasses.dataclass(frozen=True)
class Buffer:
    """The shared memory that holds one k-tile of an operand."""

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
    dtype: torch.dtype

    @classmethod
    def of(cls, layout: Layout, batch: tuple[int, ...], rows: int, columns: int) -> "TensorMap":
        if packing := layout.packing:
            batch += (packing.planes,) * (packing.order == "planes")
            layout, columns = layout.stored, columns // packing.per_word
        transposed = not layout.rows_aligned
        if transposed:
            layout, rows, columns = layout.transposed, columns, rows
        pitch = layout.row_stride or layout.vector
        unit = symbolic.gcd(*layout.batch_strides) or pitch
        steps = tuple(stride // unit for stride in layout.batch_strides)
        matrices = 1 + sum((size - 1) * step for size, step in zip(batch, steps, strict=True))
        shape = [matrices, layout.rows, layout.columns]
        return cls(shape, [unit, pitch, 1], [1, rows, columns], steps, transposed, layout.dtype)

    def bind(
        self, descriptor_type: type, *layout: Any, box: tuple[int, ...] = (), tf32: bool = False
    ) -> Binder:
        """Gluon's descriptors also take the buffer's shared-memory layout.

        TMA moves `box` if there is one, while the kernel is compiled for `block`. With `tf32`, it
        rounds what it loads, at no cost.
        """
        fields = tuple(self.shape), tuple(self.strides), tuple(self.block), box, tf32

        def bind(tensor: Any) -> Descriptor:
            return Descriptor(tensor, *fields, descriptor_type, layout)

        return reinterpreting(bind, torch.uint8) if self.dtype in MINIFLOATS else bind

    @property
    def lines(self) -> int:
        return self.block[1]

    @property
    def length(self) -> int:
        """Of each of the block's lines, in elements."""
        return self.block[2]
