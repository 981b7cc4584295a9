"""The arithmetic of emulated float32 and float64, which docs/emulation.md derives.

A line is a row of a or a column of b. Its unit is a power of two that its norm does not exceed.
"""

import functools
import math
from fractions import Fraction
from typing import NamedTuple

import torch

MODULI = (256, 255, 253, 251, 247, 241, 239, 233, 229, 227, 223, 217, 211, 199, 197, 193, 191, 181)
SQUARED_NORMS = (2.0**-900, 2.0**900)  # within these, no scaling overflows or underflows
MAX_PANEL_K = 2**14  # the most of K that one int8 GEMM takes

_RANGE = Fraction(49, 100)  # a result may reach this share of the moduli's product, either way
_HEAD_STEP = Fraction(1, 2**38)  # so coarse that sums of 18 bytes times heads are exact
_MARGIN = 1.125  # covers the product of two roundings, and the tails' errors


class Format(NamedTuple):
    """What differs between the emulated types."""

    digits: int  # of the significand
    fewest: int  # moduli. Fewer can keep the bound, but err more than the native kernel does
    most: int
    # A line's integers are cut in two at this bit, so that the type itself can reduce them exactly.
    cut: int
    shortest_sample: int  # of K, for the guard

    def sample(self, k: int) -> int:
        """Any part of K bounds |a| @ |b| from below, and a long K leaves bits to spare."""
        return min(k, MAX_PANEL_K, max(self.shortest_sample, k // 8))


FORMATS = {
    torch.float32: Format(24, 7, 9, cut=22, shortest_sample=1024),
    torch.float64: Format(53, 14, 18, cut=35, shortest_sample=2048),
}


class Parts(NamedTuple):
    """A constant as an exactly summable head, and the small rest."""

    head: float
    tail: float

    @classmethod
    def of(cls, value: Fraction) -> "Parts":
        head = round(value / _HEAD_STEP) * _HEAD_STEP
        return cls(float(head), float(value - head))


class Basis(NamedTuple):
    """The constants for the first few moduli. Floats count in the product of two lines' units."""

    # Integers count in 2^-bits of their line's unit. With one width, `x @ x.T` is symmetric.
    bits: int
    weights: tuple[Parts, ...]  # each is 1 by its own modulus, and 0 by the others
    period: Parts  # the moduli's product


@functools.cache
def basis(count: int) -> Basis:
    period = math.prod(MODULI[:count])
    bits = (int(period * _RANGE).bit_length() - 1) // 2
    weights = [
        period // modulus * pow(period // modulus, -1, modulus) for modulus in MODULI[:count]
    ]
    *parts, whole = (Parts.of(Fraction(value, 4**bits)) for value in (*weights, period))
    return Basis(bits, tuple(parts), whole)


def magnitude_bits(k: int) -> int:
    """Magnitudes count in 2^-bits of the unit, so that a line's typical one fills a byte."""
    return 7 + ((k - 1).bit_length() + 1) // 2


def threshold(dtype: torch.dtype, k: int) -> float:
    """A basis keeps the bound if every product of magnitudes, times 2^bits, reaches this."""
    scale = FORMATS[dtype].digits + 2 * magnitude_bits(k)
    return math.ldexp(_MARGIN * math.sqrt(k) / (k - 1), scale) if k > 1 else math.inf
