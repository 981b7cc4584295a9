"""Converts between float32 and the codes of `core/minifloats.py`, on any GPU.

Triton's own casts will not do. sm_80 has no e4m3, and the interpreter rounds wrongly and loses NaN.
"""

import triton
import triton.language as tl

from tritongemm.core.minifloats import BY_EXPONENT_BITS, Minifloat
from tritongemm.device.ptx.scalar import nearest_float8
from tritongemm.device.views import View


@triton.jit
def decode(codes: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Exact for every code, with Inf and NaN."""
    codes = codes.to(tl.int32)
    if FORMAT.name == "e8m0":
        codes &= 0xFF
        # The first code is a subnormal and the last is NaN. The same bit makes both.
        bits = codes << 23 | tl.where((codes == 0) | (codes == 0xFF), 1 << 22, 0)
        return bits.to(tl.float32, bitcast=True)
    else:
        # At the top of a float16's mantissa, a code differs from its value by a power of two.
        magnitude = codes & (1 << FORMAT.magnitude_bits) - 1
        bits = magnitude << 10 - FORMAT.mantissa_bits | codes >> FORMAT.magnitude_bits << 15
        if FORMAT.name == "e4m3":
            bits = tl.where(magnitude == 0x7F, 0x7FFF, bits)
        halves = bits.to(tl.int16).to(tl.float16, bitcast=True)
        return halves.to(tl.float32) * (1 << 15 - FORMAT.bias)


@triton.jit
def encode(values: tl.tensor, FORMAT: tl.constexpr, HAS_FLOAT8: tl.constexpr) -> tl.tensor:
    """The nearest codes to float32 values that are not NaN, as uint8. It saturates."""
    if HAS_FLOAT8 and FORMAT.magnitude_bits == 7:
        NAME: tl.constexpr = FORMAT.name
        return nearest_float8(values, NAME)
    else:
        LEAST: tl.constexpr = 128 - FORMAT.bias  # the exponent field of the least normal value
        magnitude = tl.minimum(tl.abs(values), FORMAT.max)
        exponent = tl.maximum(magnitude.to(tl.int32, bitcast=True) >> 23, LEAST)
        # Adding this power of two rounds, and leaves the count of steps in the lowest bits.
        power = exponent + (23 - FORMAT.mantissa_bits) << 23
        steps = (magnitude + power.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - power
        sign = (values.to(tl.int32, bitcast=True) >> 31 & 1) << FORMAT.magnitude_bits
        return ((exponent - LEAST << FORMAT.mantissa_bits) + steps | sign).to(tl.uint8)


@triton.constexpr_function
def _format(exponent_bits: int) -> Minifloat:
    return BY_EXPONENT_BITS[exponent_bits]


@triton.jit
def values_of(loaded: tl.tensor, view: View) -> tl.tensor:
    """What was loaded from this view, decoded if it holds minifloats."""
    if view.minifloat == 0:
        return loaded
    else:
        return decode(loaded, _format(view.minifloat))
