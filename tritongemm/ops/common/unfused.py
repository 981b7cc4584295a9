"""The epilogue, dequantization and pooling as elementwise torch, for where no kernel fuses them.

Gradients, complex GEMMs and the test references use these.
"""

from typing import Any

import torch
import torch.nn.functional as F

from tritongemm.device.epilogue.activations import ACTIVATIONS


def gate_and_up(x: torch.Tensor, gated: str) -> tuple[torch.Tensor, ...]:
    if gated == "halves":
        return x.unflatten(-1, (2, x.shape[-1] // 2)).unbind(-2)
    return x.unflatten(-1, (x.shape[-1] // 2, 2)).unbind(-1)


def joined(gate: torch.Tensor, up: torch.Tensor, gated: str) -> torch.Tensor:
    """The inverse of `gate_and_up`."""
    return torch.stack([gate, up], -2 if gated == "halves" else -1).flatten(-2)


def activate(x: torch.Tensor, activation: str | None, gated: str | None = None) -> torch.Tensor:
    """For a built-in activation."""
    if gated:
        gate, up = gate_and_up(x, gated)
        return activate(gate, activation) * up
    return x if activation is None else ACTIVATIONS[activation].in_torch(x)


def widened(*dtypes: Any) -> torch.dtype:
    """The type that arithmetic on these takes: single precision, unless one of them is double."""
    is_double = torch.float64 in dtypes or torch.complex128 in dtypes
    if torch.complex64 in dtypes or torch.complex128 in dtypes:
        return torch.complex128 if is_double else torch.complex64
    return torch.float64 if is_double else torch.float32


def cast(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """As in a kernel, a cast to integers rounds half to even, saturates, and turns NaN into 0."""
    if dtype.is_floating_point or dtype.is_complex or dtype == x.dtype:
        return x.to(dtype)
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    wide = x.double().nan_to_num().round() if x.is_floating_point() else x.long()
    return wide.clamp(min=low).to(dtype).where(wide < high, high)


def epilogue(
    product: torch.Tensor,
    vectors: tuple[bool, bool],
    c: torch.Tensor | None = None,
    *,
    alpha: complex = 1,
    beta: complex = 1,
    a_scale: torch.Tensor | None = None,
    b_scale: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    gated: str | None = None,
) -> torch.Tensor:
    """`product` is `[..., M, N]`; `vectors` says which of a and b were 1-D and leave no axis."""
    values = product * alpha
    if a_scale is not None:
        values = values * (a_scale[:, None] if a_scale.ndim == 1 else a_scale).to(product.dtype)
    if b_scale is not None:
        values = values * b_scale.to(product.dtype)
    if bias is not None:
        values = values + bias.to(product.dtype)
    values = without_vector_axes(values, vectors)
    if c is not None and beta != 0:
        values = values + beta * c.to(product.dtype)
    return activate(values, activation, gated)


def as_matrices(a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b


def without_vector_axes(product: torch.Tensor, vectors: tuple[bool, bool]) -> torch.Tensor:
    """Drops the axes that `as_matrices` gave to a, to b or to both."""
    lost = [axis for axis, gone in zip((-2, -1), vectors, strict=True) if gone]
    return product.squeeze(lost) if lost else product


def dequantized(
    b: torch.Tensor,
    dtype: torch.dtype,
    b_scale: torch.Tensor | None = None,
    b_zero: torch.Tensor | None = None,
    group_size: int | None = None,
) -> torch.Tensor:
    """The floats that quantized weights `[..., K, N]` stand for."""

    def of_each_weight(term: torch.Tensor) -> torch.Tensor:
        term = term.to(dtype)
        for axis in (-2, -1):
            if group_size and term.shape[axis] != b.shape[axis]:
                term = term.repeat_interleave(group_size, axis).narrow(axis, 0, b.shape[axis])
        return term

    values = b.to(dtype) if b_zero is None else b.to(dtype) - of_each_weight(b_zero)
    return values if b_scale is None else values * of_each_weight(b_scale)


def places(index: torch.Tensor, count: int) -> torch.Tensor:
    """The index with -1 and every bad value sent to `count`, which is one spare row."""
    index = index.long()
    return torch.where((index >= 0) & (index < count), index, count)


def take(matrix: torch.Tensor, axis: int, index: torch.Tensor | None) -> torch.Tensor:
    """The rows or columns that an index picks, and zeros where it picks none."""
    if index is None:
        return matrix
    lines = matrix.movedim(axis, 0)
    if (count := lines.shape[0]) == 0:  # `len` would specialise a traced size
        return lines.new_zeros((index.shape[0], *lines.shape[1:])).movedim(0, axis)
    found = places(index, count)
    present = (found < count).reshape(-1, *[1] * (matrix.ndim - 1))
    return torch.where(present, lines[found * present.flatten()], 0).movedim(0, axis)


def pool2d(
    images: torch.Tensor, kind: str | None, size: Any = 2, stride: Any = 2, padding: Any = 0
) -> torch.Tensor:
    """With the channels last."""
    if kind is None:
        return images
    pool: Any = F.max_pool2d if kind == "max" else F.avg_pool2d
    if images.shape[3] == 0:  # which torch refuses
        return pool2d(images.sum(3, keepdim=True), kind, size, stride, padding)[..., :0]
    return pool(images.permute(0, 3, 1, 2), size, stride, padding).permute(0, 2, 3, 1)
