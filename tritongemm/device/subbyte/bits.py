"""Arithmetic on the 32-bit words of packed rows. It runs under Triton's layouts and Gluon's."""

import triton
import triton.language as tl


@triton.jit
def low_bits(count: tl.tensor) -> tl.tensor:
    """A word with its lowest `count` bits set, for any count."""
    shift = tl.minimum(tl.maximum(count, 0), 31).to(tl.int32)
    return tl.where(count < 32, ~(-1 << shift), -1)


@triton.jit
def widen_nibbles(words: tl.tensor, SIGNED: tl.constexpr) -> tl.tensor:
    """Extends the low nibble of each byte to an int8 in that byte."""
    widened = words & 0x0F0F0F0F
    if SIGNED:
        widened |= (words & 0x08080808) * 0x1E  # 8 * 0x1E is 0xF0
    return widened
