"""Register layouts under which one elementwise asm statement is one warp-level `mma.sync`.

The instruction takes eight words of K, each a float64 or 32 bits of integers. Lane 4g + t holds
words t and t + 4 of A's rows g and g + 8 and of B's column g, and the result's columns 2t and
2t + 1 in rows g and g + 8. So shape the accumulator [M / 8, 8, N / 8, 8], and relabel words t and
t + 4 as 2t and 2t + 1: then A and B broadcast to it with no data moving, and every four elements of
a lane are one MMA's operands.

Warps take turns along N every eight columns. That leaves each half of a tile's columns spread
over all warps, so the epilogue can cut subtiles without moving data either.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tritongemm.device.subbyte.bits import widen_nibbles

WORDS = gl.constexpr(8)


@gluon.constexpr_function
def bases(rank: int, axis: int, start: int, stop: int) -> list[list[int]]:
    """Basis vectors that step along `axis` by each power of two in [start, stop)."""
    steps = [1 << bit for bit in range(start.bit_length() - 1, stop.bit_length() - 1)]
    return [[step if i == axis else 0 for i in range(rank)] for step in steps]


@gluon.constexpr_function
def accumulator_layout(m: int, n: int, warps_m: int, warps_n: int) -> gl.DistributedLinearLayout:
    own_m = m // 8 // warps_m
    registers = bases(4, 3, 1, 2) + bases(4, 0, 1, own_m) + bases(4, 2, warps_n, n // 8)
    lanes = bases(4, 3, 2, 8) + bases(4, 1, 1, 8)
    warps = bases(4, 2, 1, warps_n) + bases(4, 0, own_m, m // 8)
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [m // 8, 8, n // 8, 8])


@gluon.constexpr_function
def _operand_layout(
    accumulator: gl.DistributedLinearLayout, axis: int, words: int
) -> gl.DistributedLinearLayout:
    """The layout of `[M or N, words]`, spread over warps as the accumulator is along `axis`."""
    registers = [[8 * basis[axis], 0] for basis in accumulator.reg_bases if basis[axis]]
    warps = [[8 * basis[axis], 0] for basis in accumulator.warp_bases]
    lanes = bases(2, 1, 1, 4) + bases(2, 0, 1, 8)
    shape = [8 * accumulator.shape[axis], words]
    return gl.DistributedLinearLayout(bases(2, 1, 4, words) + registers, lanes, warps, [], shape)


@gluon.jit
def _load_words(
    tile: gl.shared_memory_descriptor, INDEX: gl.constexpr, LAYOUT: gl.constexpr,
    AXIS: gl.constexpr, WIDEN: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Loads one MMA's operand as `[M or N / 8, 8, 8]`. WIDEN unpacks int4 to int8 on the way."""
    COUNT: gl.constexpr = WORDS if WIDEN is None else WORDS // 2
    words = tile.slice(INDEX * COUNT, COUNT, 1).load(_operand_layout(LAYOUT, AXIS, COUNT))
    if WIDEN is None:
        pairs = words.reshape(tile.shape[0], 2, 4).permute(0, 2, 1)
    else:
        pairs = gl.join(widen_nibbles(words, WIDEN.signed), widen_nibbles(words >> 4, WIDEN.signed))
    return pairs.reshape(tile.shape[0] // 8, 8, 8)


@gluon.jit
def load_fragments(
    a_tile: gl.shared_memory_descriptor, b_tile: gl.shared_memory_descriptor, INDEX: gl.constexpr,
    TRAITS: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """The operands of a stage's MMA number INDEX, ready to broadcast to the accumulator."""
    LAYOUT: gl.constexpr = TRAITS.layout
    a = _load_words(a_tile, INDEX, LAYOUT, 0, TRAITS.a.widen)
    b = _load_words(b_tile, INDEX, LAYOUT, 2, TRAITS.b.widen).permute(1, 0, 2)
    a = gl.convert_layout(a, gl.SliceLayout(2, LAYOUT), assert_trivial=True)
    b = gl.convert_layout(b, gl.SliceLayout(0, LAYOUT), assert_trivial=True)
    return gl.expand_dims(a, 2), gl.expand_dims(b, 0)
