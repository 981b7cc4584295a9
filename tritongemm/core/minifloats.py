"""The float formats of 8 bits and fewer. Kernels get them as bytes, since sm_80 lacks the types."""

import dataclasses

import torch


@dataclasses.dataclass(frozen=True)
class Minifloat:
    exponent_bits: int
    mantissa_bits: int
    max: float  # larger codes are Inf or NaN

    @property
    def name(self) -> str:
        """As PTX has it."""
        return f"e{self.exponent_bits}m{self.mantissa_bits}"

    @property
    def bias(self) -> int:
        return 2 ** (self.exponent_bits - 1) - 1

    @property
    def magnitude_bits(self) -> int:
        return self.exponent_bits + self.mantissa_bits


E2M1, E4M3, E5M2 = Minifloat(2, 1, 6.0), Minifloat(4, 3, 448.0), Minifloat(5, 2, 57344.0)
E8M0 = Minifloat(8, 0, 2.0**127)  # for scales: a power of two, with no sign and no zero
MINIFLOATS = {torch.float8_e4m3fn: E4M3, torch.float8_e5m2: E5M2, torch.float8_e8m0fnu: E8M0}
BY_EXPONENT_BITS = {each.exponent_bits: each for each in (E2M1, E4M3, E5M2, E8M0)}
