"""Dequantizes weights from shared memory straight into an MMA's A fragment, two at a time.

Of each 32 weights, lane t of four needs the neighbours 2t and 2t + 1, and the pairs 8, 16 and 24
further on. A reader gives it two int32 of bit fields. Each 16-bit half holds the code of one weight
at its bottom, and above that the code of the weight 16 further on. Under a fixed exponent a code is
a float, so one LOP3 and one FMA make a half2 of exact values. `minifloats_half2.py` does the same
for float4 and float8.

The weights stay in their stored layout. One that suits the MMA's lanes would gain about 4%, and
need a second copy of them.
"""

import dataclasses

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tritongemm.core.minifloats import Minifloat
from tritongemm.core.packing import PackedDtype
from tritongemm.device.ptx.mma_fragments import bases
from tritongemm.device.ptx.scalar import fma_pairs, mask_and_flip, pair_of, pick_bytes, unpair
from tritongemm.device.subbyte.dequantize import apply_scale_and_zero
from tritongemm.device.subbyte.minifloats import decode
from tritongemm.device.subbyte.minifloats_half2 import constant_pair, decode_pairs

CHUNK = gl.constexpr(64)  # weights of a row that are dequantized together
_BOTH = gl.constexpr(0x00010001)


@dataclasses.dataclass(frozen=True)
class WeightFormat:
    """What a weight-only kernel knows of its weights at compile time."""

    dtype: PackedDtype
    minifloat: Minifloat | None  # if the weights are its codes
    scale_minifloat: Minifloat | None
    planes: int  # 1 for nibbles and bytes
    per_element: int  # weights in an element of shared memory: a plane's word, else 16 bits
    group_size: int
    has_scale: bool
    has_zero: bool
    in_half2: bool  # 16-bit arithmetic can apply the scale and zero point with one rounding


@gluon.constexpr_function
def _lanes(rows: int, columns: int, warps: int) -> gl.DistributedLinearLayout:
    """A layout with rows as an MMA spreads them, and neighbouring columns in neighbouring lanes."""
    registers = bases(2, 1, 4, columns) + bases(2, 0, 8, 16) + bases(2, 0, 16 * warps, rows)
    lanes = bases(2, 1, 1, 4) + bases(2, 0, 1, 8)
    return gl.DistributedLinearLayout(
        registers, lanes, bases(2, 0, 16, 16 * warps), [], [rows, columns]
    )


@gluon.jit
def _blank(ROWS: gl.constexpr, WARPS: gl.constexpr) -> gl.tensor:
    """Zeros in the layout of a chunk's bit fields: rows, runs of 32 weights, and pairs."""
    return gl.zeros([ROWS, CHUNK // 4], gl.int32, _lanes(ROWS, CHUNK // 4, WARPS)).reshape(
        ROWS, CHUNK // 32, 8
    )


@gluon.jit
def _halfwords(
    block: gl.shared_memory_descriptor, INDEX: gl.constexpr, COUNT: gl.constexpr,
    WARPS: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    loaded = block.slice(INDEX * COUNT, COUNT, 1).load(_lanes(block.shape[0], COUNT, WARPS))
    return loaded.to(gl.uint16, bitcast=True).to(gl.int32)


@gluon.jit
def _read_nibbles(
    block: gl.shared_memory_descriptor, INDEX: gl.constexpr, WARPS: gl.constexpr
) -> gl.tensor:
    both = _halfwords(block, INDEX, CHUNK // 4, WARPS)
    return pick_bytes(both, 0, 0x4140).reshape(block.shape[0], CHUNK // 32, 8)


@gluon.jit
def _read_bytes(
    block: gl.shared_memory_descriptor, INDEX: gl.constexpr, WARPS: gl.constexpr
) -> gl.tensor:
    both = _halfwords(block, INDEX, CHUNK // 2, WARPS).reshape(block.shape[0], CHUNK // 32, 2, 8)
    near, far = both.permute(0, 1, 3, 2).split()
    return pick_bytes(near, far, 0x5140)


@gluon.jit
def _read_planes(
    blocks: gl.tuple, INDEX: gl.constexpr, LAYOUT: gl.constexpr, STEP: gl.constexpr
) -> gl.tensor:
    """Byte j of `even` collects the bits of weight 8j + 2t, and `odd` those of its neighbour."""
    WORDS: gl.constexpr = CHUNK // 32
    pair = gl.arange(0, 8, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]
    even, odd = 0, 0
    for plane in gl.static_range(len(blocks)):
        words = blocks[plane].slice(INDEX * WORDS, WORDS, 1).load(gl.SliceLayout(2, LAYOUT))
        words = words[:, :, None] >> 2 * (pair & 3)
        even += (words & 0x01010101) * (STEP << plane)
        odd += (words >> 1 & 0x01010101) * (STEP << plane)
    return pick_bytes(even, odd, 0x6420 + 0x1111 * (pair >> 2))


@gluon.jit
def _integers(
    fields: gl.tensor, AT: gl.constexpr, zero: gl.tensor | None, FORMAT: gl.constexpr,
    DTYPE: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """The half2 of weights whose codes lie at bit AT, less any zero point. The values are exact."""
    MANTISSA: gl.constexpr = DTYPE.fp_mantissa_width
    EXPONENT: gl.constexpr = DTYPE.exponent_bias + MANTISSA << MANTISSA  # the last bit counts 1
    WIDTH: gl.constexpr = FORMAT.dtype.bits + FORMAT.dtype.step // 2
    PLACE: gl.constexpr = AT if AT + WIDTH <= MANTISSA else 0
    FLIP: gl.constexpr = FORMAT.dtype.sign_bit * (FORMAT.per_element < 32)  # planes hold codes
    fields >>= AT - PLACE
    if WIDTH > MANTISSA:  # int8 in bfloat16: the sign doubles what is taken from the other bits
        biased = mask_and_flip(fields, 0x7F * _BOTH, EXPONENT * _BOTH)
        offset = mask_and_flip(fields, 0x80 * _BOTH, (EXPONENT | 0x8000) * _BOTH)
    else:
        MASK: gl.constexpr = (1 << WIDTH) - 1 << PLACE
        biased = mask_and_flip(fields, MASK * _BOTH, (EXPONENT | FLIP << PLACE) * _BOTH)
        offset = constant_pair(FORMAT.dtype.min - (1 << MANTISSA - PLACE), DTYPE)
    if (
        zero is not None and DTYPE.is_fp16()
    ):  # float16 can fold the zero point into the offset exactly
        offset = fma_pairs(zero, constant_pair(-1, DTYPE), offset, DTYPE)
    values = fma_pairs(biased, constant_pair(1 / (1 << PLACE), DTYPE), offset, DTYPE)
    if zero is not None and not DTYPE.is_fp16():
        values = fma_pairs(zero, constant_pair(-1, DTYPE), values, DTYPE)
    return values


@gluon.jit
def _values(
    fields: gl.tensor, AT: gl.constexpr, zero: gl.tensor | None, FORMAT: gl.constexpr,
    DTYPE: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    MINIFLOAT: gl.constexpr = FORMAT.minifloat
    if MINIFLOAT is None:
        return _integers(fields, AT, zero, FORMAT, DTYPE)
    else:
        return decode_pairs(fields, AT, MINIFLOAT, DTYPE)


@gluon.jit
def _scale_as_applied(scale: gl.tensor, FORMAT: gl.constexpr, DTYPE: gl.constexpr) -> gl.tensor:
    MINIFLOAT: gl.constexpr = FORMAT.scale_minifloat
    if MINIFLOAT is None:
        return pair_of(scale) if FORMAT.in_half2 else scale
    elif FORMAT.in_half2:
        return decode_pairs(scale.to(gl.int32) * _BOTH, 0, MINIFLOAT, DTYPE)
    else:
        return decode(scale, MINIFLOAT)


@gluon.jit
def _weights(
    fields: gl.tensor,
    AT: gl.constexpr,
    scale_and_zero: gl.tuple,
    FORMAT: gl.constexpr,
    DTYPE: gl.constexpr,
) -> gl.tensor:
    """Those weights with their scale applied, and a last axis for the two halves."""
    scale = _scale_as_applied(scale_and_zero[0], FORMAT, DTYPE) if FORMAT.has_scale else None
    zero = scale_and_zero[-1] if FORMAT.has_zero else None
    if FORMAT.in_half2:
        pairs = _values(
            fields, AT, None if zero is None else pair_of(zero.to(DTYPE)), FORMAT, DTYPE
        )
        if FORMAT.has_scale:
            pairs = fma_pairs(pairs, scale, constant_pair(0, DTYPE), DTYPE)
        first, second = unpair(pairs, DTYPE)
    else:
        EXACT: gl.constexpr = DTYPE if FORMAT.minifloat is None else gl.float16
        first, second = [
            apply_scale_and_zero(each, zero, scale, DTYPE)
            for each in unpair(_values(fields, AT, None, FORMAT, EXACT), EXACT)
        ]
    return gl.join(first, second)


@gluon.jit
def _load_lines(
    block: gl.shared_memory_descriptor, FIRST: gl.constexpr, COUNT: gl.constexpr, like: gl.tensor
) -> gl.tensor:
    # Triton would ignore a transposition of the block itself, which has no swizzle.
    LINES: gl.constexpr = gl.SliceLayout(2, like.permute(1, 0, 2).type.layout)
    loaded = block.slice(FIRST, COUNT, 0).load(LINES).permute(1, 0)
    return gl.convert_layout(loaded, gl.SliceLayout(2, like.type.layout), assert_trivial=True)


@gluon.jit
def _load_per_group(
    block: gl.shared_memory_descriptor, INDEX: gl.constexpr, IS_FAR: gl.constexpr,
    GROUP: gl.constexpr, like: gl.tensor,
) -> gl.tensor:  # fmt: skip
    """The scales or zero points of the first 16 weights of each run in a chunk, or of the others.

    A stage holds whole groups, or lies within one.
    """
    FIRST: gl.constexpr = INDEX * CHUNK // GROUP if GROUP else 0
    if GROUP == CHUNK // 4:
        runs = gl.arange(0, 2, gl.SliceLayout(0, gl.SliceLayout(2, like.type.layout)))[None, :]
        first = _load_lines(block, FIRST + IS_FAR, 1, like)
        loaded = gl.where(runs == 0, first, _load_lines(block, FIRST + IS_FAR + 2, 1, like))
    else:
        loaded = _load_lines(block, FIRST, 2 if GROUP == CHUNK // 2 else 1, like)
    return loaded[:, :, None]


@gluon.jit
def dequantize_chunk(
    blocks: gl.tuple, scale_and_zero_blocks: gl.tuple, INDEX: gl.constexpr, FORMAT: gl.constexpr,
    DTYPE: gl.constexpr, MMA: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Chunk INDEX of a stage as an A fragment, from a buffer for each plane, scale and zero."""
    ROWS: gl.constexpr = blocks[0].shape[0]
    WARPS: gl.constexpr = MMA.warps_per_cta[0]
    LAYOUT: gl.constexpr = _blank(ROWS, WARPS).type.layout
    if FORMAT.per_element == 32:
        fields = _read_planes(blocks, INDEX, LAYOUT, FORMAT.dtype.step)
    elif FORMAT.per_element == 4:
        fields = _read_nibbles(blocks[0], INDEX, WARPS)
    else:
        fields = _read_bytes(blocks[0], INDEX, WARPS)
    fields = gl.convert_layout(fields, LAYOUT, assert_trivial=True)
    GROUP: gl.constexpr = FORMAT.group_size
    of_near = [_load_per_group(each, INDEX, 0, GROUP, fields) for each in scale_and_zero_blocks]
    of_far = of_near
    if GROUP == CHUNK // 4:
        of_far = [_load_per_group(each, INDEX, 1, GROUP, fields) for each in scale_and_zero_blocks]
    near = _weights(fields, 0, of_near, FORMAT, DTYPE)
    far = _weights(fields, 4 if FORMAT.per_element == 4 else 8, of_far, FORMAT, DTYPE)
    in_order = gl.join(near, far).permute(0, 1, 4, 2, 3).reshape(ROWS, CHUNK)
    return gl.convert_layout(in_order, gl.DotOperandLayout(0, MMA, 2), assert_trivial=True)
