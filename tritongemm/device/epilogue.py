"""The epilogue, which every loop and the split-K sum end in.

It makes no tensors of its own, so it runs under Triton's layouts and under Gluon's.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tritongemm.device.activations import activate
from tritongemm.device.scheduler import Schedule
from tritongemm.device.views import View, addresses


class Epilogue(NamedTuple):
    a_scale: View | None
    b_scale: View | None
    bias: View | None
    c: View | None
    scaled: tl.constexpr
    activation: tl.constexpr
    dtype: tl.constexpr
    out_dtype: tl.constexpr


class Scalars(NamedTuple):
    alpha: tl.tensor
    beta: tl.tensor


class Target(NamedTuple):
    """Stands for a TMA descriptor or a `View`: a kernel's annotations cannot be unions."""


class Output(NamedTuple):
    """Where a TMA loop writes: to a descriptor or, if `matrices` is None, to a view."""

    target: Target
    matrices: tl.tuple | None
    epilogue: Epilogue
    scalars: Scalars
    strip: tl.constexpr


@triton.jit
def make_scalars(alpha: tl.tensor, beta: tl.tensor) -> Scalars:
    # The interpreter passes Python floats, which it would otherwise round to float32.
    return Scalars(alpha=tl.full((), alpha, tl.float64), beta=tl.full((), beta, tl.float64))


@triton.jit
def split_columns(values: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """Cut a tile into strips. A whole large tile through the epilogue would spill registers."""
    if values.shape[1] <= WIDTH:
        return (values,)
    else:
        halves = values.reshape(values.shape[0], 2, values.shape[1] // 2)
        left, right = halves.permute(0, 2, 1).split()
        return split_columns(left, WIDTH) + split_columns(right, WIDTH)


@triton.jit
def _load(
    term: View,
    schedule: Schedule,
    batch: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    pointers, mask = addresses(term, batch, rows, columns, schedule.m, schedule.n)
    return tl.load(pointers, mask).to(DTYPE)


@triton.jit
def _round_half_even(values: tl.tensor) -> tl.tensor:
    # From 2^23 on every float32 is whole, so adding 2^23 rounds.
    magnitude = tl.abs(values)
    whole = tl.where(magnitude < 8388608.0, magnitude + 8388608.0 - 8388608.0, magnitude)
    return tl.where(values < 0, -whole, whole)


@triton.jit
def _cast(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """To an integer type: round half to even, saturate, and turn NaN into 0."""
    if DTYPE.is_floating() or values.dtype == DTYPE:
        return values.to(DTYPE)
    else:
        LOW: tl.constexpr = DTYPE.get_int_min_value()
        HIGH: tl.constexpr = DTYPE.get_int_max_value()
        if values.dtype.is_floating():
            values = _round_half_even(tl.where(values == values, values, 0.0))
        # Selecting after the conversion keeps 2^31 - 1, which float32 lacks.
        narrow = tl.where(values >= HIGH, HIGH, tl.maximum(values, LOW).to(tl.int32))
        return narrow.to(DTYPE)


@triton.jit
def finish(
    values: tl.tensor,
    epilogue: Epilogue,
    scalars: Scalars,
    schedule: Schedule,
    batch: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
) -> tl.tensor:
    """cast(activation(alpha * a_scale * values * b_scale + bias + beta * c))"""
    DTYPE: tl.constexpr = epilogue.dtype
    values = values.to(DTYPE)
    if epilogue.scaled:
        values *= scalars.alpha.to(DTYPE)
    if epilogue.a_scale is not None:
        values *= _load(epilogue.a_scale, schedule, batch, rows, columns, DTYPE)
    if epilogue.b_scale is not None:
        values *= _load(epilogue.b_scale, schedule, batch, rows, columns, DTYPE)
    if epilogue.bias is not None:
        values += _load(epilogue.bias, schedule, batch, rows, columns, DTYPE)
    if epilogue.c is not None:
        values += scalars.beta.to(DTYPE) * _load(epilogue.c, schedule, batch, rows, columns, DTYPE)
    return _cast(activate(values, epilogue.activation), epilogue.out_dtype)


@triton.jit
def store(
    values: tl.tensor,
    out: View,
    schedule: Schedule,
    batch: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
) -> None:
    pointers, mask = addresses(out, batch, rows, columns, schedule.m, schedule.n)
    tl.store(pointers, values, mask)


@triton.jit
def finish_and_store(
    values: tl.tensor,
    out: View,
    epilogue: Epilogue,
    scalars: Scalars,
    schedule: Schedule,
    batch: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
) -> None:
    values = finish(values, epilogue, scalars, schedule, batch, rows, columns)
    store(values, out, schedule, batch, rows, columns)
