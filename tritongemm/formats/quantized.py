"""`QuantizedMatrix`: what rounding and the readers of checkpoints give, and a layer holds."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch

from tritongemm.core.dtypes import FLOAT8_DTYPES
from tritongemm.core.packing import PACKED_DTYPES, PackedDtype
from tritongemm.formats.tensor import PackedTensor, data_and_sums, from_content, pack

Tensor = torch.Tensor
Dtype = torch.dtype | PackedDtype


class QuantizedMatrix(NamedTuple):
    """A weight is `(value - zero) * scale * global_scale`."""

    values: Tensor | PackedTensor  # [N, K]
    scale: Tensor  # [groups, N], or for square blocks [groups, blocks]
    zero: Tensor | None = None  # as scale
    group_size: int | None = None
    perm: Tensor | None = None  # for each column of `values`, the input that it multiplies
    global_scale: Tensor | None = None  # float32 [1], or [N] once matrices are joined
    activation_dtype: Dtype | None = None

    @classmethod
    def of_codes(
        cls, codes: Tensor, bits: int, scale: Tensor, zero: Tensor, group_size: int | None
    ) -> Self:
        """From unsigned values and zero points, both uint8."""
        if bits == 8:  # both fall by 128, since the kernels read int8
            codes, zero = ((x ^ 0x80).view(torch.int8) for x in (codes, zero))
        values = as_values(codes, PACKED_DTYPES.get(f"uint{bits}", torch.int8))
        return cls(values, scale, zero, group_size)

    @property
    def scheme(self) -> tuple[object, ...]:
        """Equal for matrices that one kernel can multiply by."""
        absent = self.zero is None, self.global_scale is None
        return self.values.dtype, self.group_size, self.activation_dtype, self.scale.dtype, *absent


def packed_type(dtype: Dtype) -> PackedDtype:
    """For int8 and float8, it is a signed byte."""
    return dtype if isinstance(dtype, PackedDtype) else PackedDtype(8, signed=True)


def as_values(x: Tensor, dtype: Dtype) -> Tensor | PackedTensor:
    if isinstance(dtype, PackedDtype):
        return pack(x, dtype, check_range=False)
    return x.to(dtype).contiguous()


def stored(values: Tensor | PackedTensor) -> tuple[Tensor, Tensor | None]:
    """`qdata` and `sums`. Float8 is kept as bytes, since loaders cast float buffers."""
    data, sums = data_and_sums(values)
    return data.view(torch.uint8) if values.dtype in FLOAT8_DTYPES else data, sums


def from_stored(
    qdata: Tensor, sums: Tensor | None, dtype: Dtype, length: int, form: Tensor | None = None
) -> Tensor | PackedTensor:
    """The inverse of `stored`, as a view."""
    if isinstance(dtype, PackedDtype):
        assert sums is not None
        return from_content(qdata, sums, dtype, length, False, form)
    return qdata if dtype is torch.int8 else qdata.view(dtype)


def join_rows(pieces: Sequence[QuantizedMatrix], interleave: bool = False) -> QuantizedMatrix:
    """The rows of matrices of one scheme: one matrix after another, or a row of each in turn."""

    def join(tensors: Sequence[Tensor | None], axis: int = 0) -> Tensor | None:
        if not (present := [x for x in tensors if x is not None]):
            return None
        if (dtype := present[0].dtype).itemsize == 1:  # torch cannot join every float8
            present = [x.view(torch.uint8) for x in present]
        if interleave:
            return torch.stack(present, axis + 1).flatten(axis, axis + 1).view(dtype)
        return torch.cat(present, axis).view(dtype)

    first = pieces[0]
    qdata, sums = map(join, zip(*[stored(x.values) for x in pieces], strict=True))
    scale = join([x.scale for x in pieces], 1)
    assert qdata is not None
    assert scale is not None
    by_row = [
        x.global_scale.expand(x.values.shape[0]) for x in pieces if x.global_scale is not None
    ]
    return first._replace(
        values=from_stored(qdata, sums, first.values.dtype, first.values.shape[1]),
        scale=scale,
        zero=join([x.zero for x in pieces], 1),
        global_scale=join(by_row),
    )
