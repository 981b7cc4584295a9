"""The arithmetic of emulated float64, which docs/fp64.md derives.

A line is a row of a or a column of b. Its unit is a power of two that its norm does not exceed.
"""

import functools
import math
from fractions import Fraction
from typing import NamedTuple

MODULI = (256, 255, 253, 251, 247, 241, 239, 233, 229, 227, 223, 217, 211, 199, 197, 193, 191, 181)
FEWEST = 14  # fewer can keep the bound, but err more than the native kernel does
SQUARED_NORMS = (2.0**-900, 2.0**900)  # within these, no scaling overflows or underflows
MAX_PANEL_K = 2**14  # the most of K that one int8 GEMM takes

_RANGE = Fraction(49, 100)  # a result may reach this share of the moduli's product, either way
_HEAD_STEP = Fraction(1, 2**38)  # heads are below 4, so sums of 18 bytes times heads are exact
_MARGIN = 1.125  # covers the product of two roundings, and the tails' errors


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

    a_bits: int  # a's integers count in 2^-a_bits of their line's unit
    b_bits: int
    weights: tuple[Parts, ...]  # each is 1 by its own modulus, and 0 by the others
    period: Parts  # the moduli's product


@functools.cache
def basis(count: int) -> Basis:
    period = math.prod(MODULI[:count])
    bits = int(period * _RANGE).bit_length() - 1
    weights = [
        period // modulus * pow(period // modulus, -1, modulus) for modulus in MODULI[:count]
    ]
    *parts, whole = (Parts.of(Fraction(value, 2**bits)) for value in (*weights, period))
    return Basis(bits // 2, bits - bits // 2, tuple(parts), whole)


def magnitude_bits(k: int) -> int:
    """Magnitudes count in 2^-bits of the unit, so that a line's typical one fills a byte."""
    return 7 + ((k - 1).bit_length() + 1) // 2


def count_needed(k: int, least: float) -> int | None:
    """The fewest moduli that keep the bound, if no product of magnitudes is below `least`."""
    allowed = (k - 1) * math.ldexp(least, -53 - 2 * magnitude_bits(k))
    counts = range(FEWEST, len(MODULI) + 1)
    errors = {count: math.ldexp(_MARGIN * math.sqrt(k), -basis(count).a_bits) for count in counts}
    return next((count for count, error in errors.items() if error <= allowed), None)
