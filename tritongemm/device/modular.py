"""Device functions that emulated float64 shares. `core/moduli.py` has the arithmetic."""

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
    return (squared_norms.to(tl.int64, bitcast=True) >> 52) - 1021 >> 1


@triton.jit
def power_of_2(exponent: tl.tensor) -> tl.tensor:
    return (exponent + 1023 << 52).to(tl.float64, bitcast=True)
