"""Device functions that the kernels of emulation share. `core/moduli.py` has the arithmetic."""

import triton
import triton.language as tl

from tritongemm.core import moduli
from tritongemm.device.views import View, addresses

_MODULI = tl.constexpr(moduli.MODULI)
_COUNT = tl.constexpr(len(moduli.MODULI))


@triton.jit
def residues_of(sums: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Reduces sums of at most 2^28 in magnitude by the modulus with this index."""
    divisor = tl.cast(0, tl.uint32)
    for i in tl.static_range(_COUNT):
        divisor = tl.where(index == i, _MODULI[i], divisor)
    positive = sums.to(tl.uint32) + (divisor << 21)
    rest = positive - tl.umulhi(positive, 0xFFFFFFFF // divisor) * divisor
    return tl.minimum(rest, rest - divisor).to(tl.uint8)  # the quotient may be one short


@triton.jit
def load_squared_norms(
    norms: View, batch: tl.tuple, lines: tl.tensor, count: tl.tensor
) -> tl.tensor:
    pointers, mask = addresses(norms, batch, lines, lines, count, count)
    return tl.load(pointers, mask, other=0)


@triton.jit
def unit_exponent(squared_norms: tl.tensor) -> tl.tensor:
    """A line of zeros takes 0, which every type can scale by."""
    bits = squared_norms.to(tl.int64, bitcast=True)
    return tl.where(bits == 0, 0, (bits >> 52).to(tl.int32) - 1021 >> 1)


@triton.jit
def power_of_2(exponent: tl.tensor, DTYPE: tl.constexpr = tl.float64) -> tl.tensor:
    biased = (exponent + DTYPE.exponent_bias).to(tl.int64 if DTYPE.is_fp64() else tl.int32)
    return (biased << DTYPE.fp_mantissa_width).to(DTYPE, bitcast=True)
