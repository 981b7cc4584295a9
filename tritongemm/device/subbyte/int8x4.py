"""Converts blocks of rows between int8 and each layout of `core/packing.py`.

Values travel as int8x4, four neighbours in one int32, so that one instruction works on all four.
Blocks start on a multiple of 32 values, and values outside the matrix read as 0.
"""

import triton
import triton.language as tl

from tritongemm.device.subbyte.bits import low_bits, widen_nibbles
from tritongemm.device.views import View, addresses, with_plane


@triton.jit
def to_int8x4(values: tl.tensor) -> tl.tensor:
    fours = values.to(tl.int32).reshape(values.shape[0], values.shape[1] // 4, 4)
    return tl.sum((fours & 0xFF) << 8 * tl.arange(0, 4), 2)


@triton.jit
def from_int8x4(packed: tl.tensor) -> tl.tensor:
    fours = (packed[:, :, None] >> 8 * tl.arange(0, 4)).to(tl.int8)
    return fours.reshape(packed.shape[0], 4 * packed.shape[1])


@triton.jit
def _words(
    view: View, batch: tl.tuple, rows: tl.tensor, first: tl.tensor, m: tl.tensor, n: tl.tensor,
    WIDTH: tl.constexpr, PER_WORD: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """`addresses` of the words that hold WIDTH values."""
    words = first // WIDTH * (WIDTH // PER_WORD) + tl.arange(0, WIDTH // PER_WORD)[None, :]
    return addresses(view, batch, rows, words, m, tl.cdiv(n, PER_WORD))


@triton.jit
def _present(first: tl.tensor, n: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """For each word of a plane, the bits that stand for values."""
    return low_bits(n - first - 32 * tl.arange(0, WIDTH // 32))[None, :]


@triton.jit
def _spread(words: tl.tensor) -> tl.tensor:
    """One bit to a byte, as int8x4. The multiplication puts bit i of a nibble at bit 8 * i."""
    nibbles = words[:, :, None] >> 4 * tl.arange(0, 8) & 0xF
    return (nibbles * 0x00204081 & 0x01010101).reshape(words.shape[0], 8 * words.shape[1])


@triton.jit
def _collect(packed: tl.tensor) -> tl.tensor:
    """The inverse of `_spread`, for the lowest bit of each byte."""
    nibbles = (packed & 0x01010101) * 0x01020408 >> 24
    return tl.sum(
        nibbles.reshape(packed.shape[0], packed.shape[1] // 8, 8) << 4 * tl.arange(0, 8), 2
    )


@triton.jit
def read_plane(
    view: View, batch: tl.tuple, rows: tl.tensor, first: tl.tensor, m: tl.tensor, n: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Reads the bit plane that ends `batch`, as zeros and ones."""
    pointers, mask = _words(view, batch, rows, first, m, n, WIDTH, 32)
    return _spread(tl.load(pointers, mask, other=0))


@triton.jit
def read_planes(
    view: View, batch: tl.tuple, rows: tl.tensor, first: tl.tensor, m: tl.tensor, n: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    DTYPE: tl.constexpr = view.packing.dtype
    packed = tl.zeros((rows.shape[0], WIDTH // 4), tl.int32)
    PLANES: tl.constexpr = DTYPE.bits
    for plane in tl.static_range(PLANES):
        pointers, mask = _words(view, with_plane(batch, plane), rows, first, m, n, WIDTH, 32)
        words = tl.load(pointers, mask, other=0)
        if DTYPE.signed and plane == DTYPE.bits - 1:  # a 0 here means negative
            present = tl.where(mask, _present(first, n, WIDTH), 0)
            packed += _spread(~words & present) * (DTYPE.min & 0xFF)
        if not DTYPE.signed or plane < DTYPE.bits - 1 or DTYPE.bits == 1:
            packed += _spread(words) << plane
    return packed


@triton.jit
def write_planes(
    packed: tl.tensor, view: View, batch: tl.tuple, rows: tl.tensor, first: tl.tensor, m: tl.tensor,
    n: tl.tensor,
) -> None:  # fmt: skip
    DTYPE: tl.constexpr = view.packing.dtype
    WIDTH: tl.constexpr = 4 * packed.shape[1]
    PLANES: tl.constexpr = DTYPE.bits
    for plane in tl.static_range(PLANES):
        if DTYPE.signed and plane == DTYPE.bits - 1:
            words = ~_collect(packed >> 7) & _present(first, n, WIDTH)
        else:
            words = _collect(packed >> plane)
        pointers, mask = _words(view, with_plane(batch, plane), rows, first, m, n, WIDTH, 32)
        tl.store(pointers, words, mask)


@triton.jit
def read_nibbles(
    view: View, batch: tl.tuple, rows: tl.tensor, first: tl.tensor, m: tl.tensor, n: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    pointers, mask = _words(view, batch, rows, first, m, n, WIDTH, 8)
    words = tl.load(pointers, mask, other=0).reshape(rows.shape[0], WIDTH // 32, 4)
    SIGNED: tl.constexpr = view.packing.dtype.signed
    halves = tl.join(widen_nibbles(words, SIGNED), widen_nibbles(words >> 4, SIGNED))
    return halves.permute(0, 1, 3, 2).reshape(rows.shape[0], WIDTH // 4)


@triton.jit
def write_nibbles(
    packed: tl.tensor, view: View, batch: tl.tuple, rows: tl.tensor, first: tl.tensor, m: tl.tensor,
    n: tl.tensor,
) -> None:  # fmt: skip
    WIDTH: tl.constexpr = 4 * packed.shape[1]
    halves = (packed & 0x0F0F0F0F).reshape(rows.shape[0], WIDTH // 32, 2, 4)
    words = tl.sum(halves << 4 * tl.arange(0, 2)[:, None], 2)
    pointers, mask = _words(view, batch, rows, first, m, n, WIDTH, 8)
    tl.store(pointers, words.reshape(rows.shape[0], WIDTH // 8), mask)


@triton.jit
def _stream_bytes(
    view: View, batch: tl.tuple, rows: tl.tensor, first: tl.tensor, m: tl.tensor, n: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """`addresses` as [rows, octets, 8]. Eight values take as many bytes as one takes bits."""
    BITS: tl.constexpr = view.packing.dtype.bits
    byte = tl.arange(0, 8)[None, None, :]
    columns = (first // 8 + tl.arange(0, WIDTH // 8))[None, :, None] * BITS + byte
    count = n // 8 * BITS + tl.cdiv(n % 8 * BITS, 8)
    pointers, mask = addresses(view, batch, rows[:, :, None], columns, m, count)
    return pointers, mask & (byte < BITS)


@triton.jit
def read_stream(
    view: View, batch: tl.tuple, rows: tl.tensor, first: tl.tensor, m: tl.tensor, n: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    DTYPE: tl.constexpr = view.packing.dtype
    pointers, mask = _stream_bytes(view, batch, rows, first, m, n, WIDTH)
    byte, value = tl.arange(0, 8), tl.arange(0, 8)
    if view.packing.order == "big":
        byte, value = tl.maximum(DTYPE.bits - 1 - byte, 0), 7 - value
    octets = tl.sum(tl.load(pointers, mask, other=0).to(tl.int64) << 8 * byte, 2, keep_dims=True)
    fields = (octets >> DTYPE.bits * value).to(tl.int32) & (1 << DTYPE.bits) - 1
    if DTYPE.signed:
        fields = DTYPE.min + DTYPE.step * (fields ^ DTYPE.sign_bit)
    values = fields.reshape(rows.shape[0], WIDTH)
    return to_int8x4(tl.where(first + tl.arange(0, WIDTH) < n, values, 0))


@triton.jit
def write_stream(
    packed: tl.tensor, view: View, batch: tl.tuple, rows: tl.tensor, first: tl.tensor, m: tl.tensor,
    n: tl.tensor,
) -> None:  # fmt: skip
    DTYPE: tl.constexpr = view.packing.dtype
    WIDTH: tl.constexpr = 4 * packed.shape[1]
    values = from_int8x4(packed).reshape(rows.shape[0], WIDTH // 8, 8)
    fields = (values > 0 if DTYPE.step == 2 else values).to(tl.int64) & (1 << DTYPE.bits) - 1
    octets = tl.sum(fields << DTYPE.bits * tl.arange(0, 8), 2, keep_dims=True)
    pointers, mask = _stream_bytes(view, batch, rows, first, m, n, WIDTH)
    tl.store(pointers, (octets >> 8 * tl.arange(0, 8)).to(tl.uint8), mask)
