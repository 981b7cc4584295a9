"""Casts of the result. Those to integers round half to even, saturate, and turn NaN into 0."""

import triton
import triton.language as tl

from tritongemm.device.ptx.scalar import RUNS_ASM, nearest_byte


@triton.jit
def divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Correctly rounded division. In float32, `/` is only approximate."""
    if x.dtype == tl.float32:
        return tl.div_rn(x, y)
    else:
        return x / y


@triton.jit
def _round_half_even(values: tl.tensor) -> tl.tensor:
    # From this power of two on every float is whole, so adding it rounds.
    WHOLE: tl.constexpr = 2.0**values.dtype.fp_mantissa_width
    magnitude = tl.abs(values)
    whole = tl.where(magnitude < WHOLE, magnitude + WHOLE - WHOLE, magnitude)
    return tl.where(values < 0, -whole, whole)


@triton.jit
def _saturate(values: tl.tensor, LOW: tl.constexpr, HIGH: tl.constexpr) -> tl.tensor:
    if not values.dtype.is_floating():
        return tl.minimum(tl.maximum(values, LOW), HIGH).to(tl.int32)
    elif RUNS_ASM and LOW == 0 and HIGH < 256 and values.dtype == tl.float32:
        return nearest_byte(tl.minimum(values, HIGH, propagate_nan=tl.PropagateNan.ALL))
    elif HIGH < 2**22 and values.dtype == tl.float32:
        if LOW == 0:
            values = tl.where(values > 0, values, 0.0)
        else:
            values = tl.maximum(tl.where(values == values, values, 0.0), LOW)
        values = tl.minimum(values, HIGH)
        # Adding 1.5 * 2^23 rounds, and leaves the integer in the float's lowest bits.
        return (values + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000
    else:
        values = _round_half_even(tl.where(values == values, values, 0.0))
        INTEGER: tl.constexpr = tl.int32 if HIGH < 2**31 else tl.int64
        # Selecting after the conversion keeps HIGH exact, where the float type lacks it.
        return tl.where(values >= 1.0 * HIGH, HIGH, tl.maximum(values, 1.0 * LOW).to(INTEGER))


@triton.jit
def cast(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if DTYPE.is_floating() or values.dtype == DTYPE or (DTYPE.is_int64() and values.dtype.is_int()):
        return values.to(DTYPE)
    else:
        return _saturate(values, DTYPE.get_int_min_value(), DTYPE.get_int_max_value()).to(DTYPE)


@triton.jit
def cast_to_packed(values: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    """Casts to the values of a packed type, held in int32. It does not pack them."""
    DTYPE: tl.constexpr = PACKING.dtype
    if DTYPE.step == 2:
        return tl.where(values >= 0, 1, -1)
    else:
        return _saturate(values, DTYPE.min, DTYPE.max)
