"""The packed types, which are integers of 1 to 7 bits and float4, and their layouts in memory."""

import dataclasses
from typing import Literal

from tritongemm.core.minifloats import E2M1
from tritongemm.core.rounding import ceil_div

Order = Literal["planes", "nibbles", "little", "big"]

WORD_BITS = 32
_VECTOR_WORDS = 4


@dataclasses.dataclass(frozen=True)
class PackedDtype:
    """A type of a few bits: `float4` (E2M1), or integers whose values are `min + step * code`.

    Example:
        >>> [(dtype.min, dtype.max) for dtype in (tg.uint1, tg.int1, tg.int4)]
        [(0, 1), (-1, 1), (-8, 7)]
    """

    bits: int
    signed: bool
    is_floating_point: bool = False

    @property
    def name(self) -> str:
        kind = "float" if self.is_floating_point else "int" if self.signed else "uint"
        return f"{kind}{self.bits}"

    @property
    def min(self) -> int:
        if self.is_floating_point:
            return -self.max
        return -(2 ** (self.bits - 1)) if self.signed else 0

    @property
    def step(self) -> int:
        return 2 if self.signed and self.bits == 1 else 1

    @property
    def max(self) -> int:
        if self.is_floating_point:
            return int(E2M1.max)
        return self.min + self.step * (2**self.bits - 1)

    @property
    def magnitude(self) -> int:
        """The largest absolute value."""
        return max(-self.min, self.max)

    @property
    def sign_bit(self) -> int:
        """The bit in which a code differs from two's complement. It is 0 for 1-bit types."""
        return -self.min if self.bits > 1 else 0

    @property
    def stored(self) -> "PackedDtype":
        """The integers that lie in memory. For float4 those are its codes."""
        return PackedDtype(self.bits, signed=False) if self.is_floating_point else self

    def __repr__(self) -> str:
        return f"tritongemm.{self.name}"


PACKED_DTYPES = {  # the integers
    dtype.name: dtype
    for dtype in (PackedDtype(bits, signed) for signed in (False, True) for bits in range(1, 8))
}
FLOAT4 = PackedDtype(4, signed=True, is_floating_point=True)
PACKED_BY_NAME = PACKED_DTYPES | {FLOAT4.name: FLOAT4}


@dataclasses.dataclass(frozen=True)
class Packing:
    """How a row of one type lies in memory.

    - planes: one run of words for each bit of the codes, lowest first. With codes rather than two's
      complement, every plane's weight is positive.
    - nibbles: 16 bytes for 32 values, with value i in the low half of byte i and value 16 + i in
      its high half. So a mask or a shift gives a run of K, and no value has to change threads.
    - little, big: the stream of bytes that users see.

    Zeros fill each plane, and a row of nibbles, up to a whole vector. A module's `state_dict`
    holds planes and nibbles as they are, so changing either takes a migration.
    """

    dtype: PackedDtype
    order: Order

    @classmethod
    def of(cls, dtype: PackedDtype) -> "Packing":
        """What a `PackedTensor` holds."""
        return cls(dtype, "nibbles" if dtype.bits == 4 else "planes")

    @property
    def is_stream(self) -> bool:
        return self.order in ("little", "big")

    @property
    def planes(self) -> int:
        return self.dtype.bits if self.order == "planes" else 1

    @property
    def per_word(self) -> int:
        """How many values have a bit in one word."""
        return WORD_BITS * self.planes // self.dtype.bits

    def plane_size(self, length: int) -> int:
        """The length of one plane of a row: in words, or for a stream in bytes."""
        if self.is_stream:
            return ceil_div(length * self.dtype.bits, 8)
        return ceil_div(length, _VECTOR_WORDS * self.per_word) * _VECTOR_WORDS

    def row_size(self, length: int) -> int:
        return self.planes * self.plane_size(length)
