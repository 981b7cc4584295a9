"""Decodes minifloats two at a time, into the halves of an int32. `minifloats.py` is its twin.

At the top of a wider float's mantissa, a code differs from its value by a power of two, also if it
is subnormal. So it takes only shifts, masks and one FMA.
"""

import triton
import triton.language as tl

from tritongemm.device.ptx.scalar import fma_pairs, max_pairs, pair_of


@triton.constexpr_function
def in_both_halves(bits: int) -> int:
    """As a signed int32."""
    return (bits * 0x00010001 ^ 2**31) - 2**31


@triton.jit
def constant_pair(VALUE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    return pair_of(tl.cast(1.0 * VALUE, DTYPE))


@triton.jit
def _shifted(words: tl.tensor, BY: tl.constexpr) -> tl.tensor:
    return words << BY if BY >= 0 else words >> -BY


@triton.jit
def _placed(
    fields: tl.tensor, AT: tl.constexpr, FORMAT: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Moves each code's magnitude and its sign to where DTYPE has them."""
    WIDTH: tl.constexpr = FORMAT.magnitude_bits + 1
    PLACE: tl.constexpr = DTYPE.fp_mantissa_width - FORMAT.mantissa_bits
    MAGNITUDE: tl.constexpr = (1 << FORMAT.magnitude_bits) - 1 << PLACE
    if PLACE + 2 * WIDTH <= 16:  # one multiplication makes both copies, since they lie apart
        codes = fields & in_both_halves((1 << WIDTH) - 1 << AT)
        copies = codes * ((1 << PLACE - AT) + (1 << 16 - WIDTH - AT))
        return copies & in_both_halves(MAGNITUDE | 0x8000)
    else:
        magnitudes = _shifted(fields, PLACE - AT) & in_both_halves(MAGNITUDE)
        return fields << 16 - WIDTH - AT & in_both_halves(0x8000) | magnitudes


@triton.jit
def decode_pairs(
    fields: tl.tensor, AT: tl.constexpr, FORMAT: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """The values of the codes at bit AT of each half. e5m2 needs float16, and e8m0 bfloat16."""
    zero = constant_pair(0, DTYPE)
    if FORMAT.name == "e5m2":
        return fields << 8 - AT & in_both_halves(0xFF00)
    elif FORMAT.name == "e8m0":
        # The first code is a subnormal. The last would be Inf, and 0 * Inf makes it NaN.
        powers = max_pairs(fields << 7, in_both_halves(0x0040), DTYPE)
        return fma_pairs(powers, zero, powers, DTYPE)
    else:
        factor = constant_pair(2.0 ** (DTYPE.exponent_bias - FORMAT.bias), DTYPE)
        values = fma_pairs(_placed(fields, AT, FORMAT, DTYPE), factor, zero, DTYPE)
        if FORMAT.name == "e4m3":  # its NaN is 480 so far. Only that overflows by this factor
            factor = constant_pair(140.0 * 2.0 ** (DTYPE.exponent_bias - 15), DTYPE)
            values = fma_pairs(fma_pairs(values, factor, zero, DTYPE), zero, values, DTYPE)
        return values
