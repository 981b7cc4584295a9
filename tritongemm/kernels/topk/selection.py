"""Finds the k smallest of a run of int32 keys within one program, with no sort.

It bisects on the key, marks the winners as bits, and places them by one prefix sum. Ties go to the
earlier position.
"""

import triton
import triton.language as tl

from tritongemm.device.epilogue.binary_metrics import WORST_KEY
from tritongemm.device.ptx.scalar import count_ones
from tritongemm.device.views import round_down

KEYS_IN_A_VECTOR = tl.constexpr(4)
_LINE = tl.constexpr(16)


@triton.jit
def _chunk(keys: tl.tensor, count: tl.tensor, start: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    places = start + _LINE * tl.arange(0, CHUNK // _LINE)[:, None] + tl.arange(0, _LINE)
    found = tl.load(keys + places, round_down(places, KEYS_IN_A_VECTOR) < count)
    return tl.where(places < count, found, WORST_KEY)


@triton.jit
def _threshold(keys: tl.tensor, count: tl.tensor, k: tl.tensor, CHUNK: tl.constexpr) -> tl.tuple:
    """The k-th smallest key, by bisection, and how many are smaller.

    The first chunk stays in registers. It must hold k keys below `WORST_KEY`.
    """
    head = _chunk(keys, count, 0, CHUNK)
    lowest = head + 0
    for start in range(CHUNK, count, CHUNK):
        lowest = tl.minimum(lowest, _chunk(keys, count, start, CHUNK))
    low, high = tl.min(lowest), tl.max(tl.where(head < WORST_KEY, head, -WORST_KEY))
    smaller = tl.cast(0, tl.int32)
    while low < high:
        middle = (low + high) >> 1
        within = (head <= middle).to(tl.int32)
        for start in range(CHUNK, count, CHUNK):
            within += (_chunk(keys, count, start, CHUNK) <= middle).to(tl.int32)
        found = tl.sum(within)
        if found >= k:
            high = middle
        else:
            low, smaller = middle + 1, found
    return low, smaller


@triton.jit
def _count_marks(marks: tl.tensor) -> tl.tensor:
    """The popcount of each half of the word, in that half."""
    return count_ones(marks & 0xFFFF) + (count_ones(marks & ~0xFFFF) << 16)


@triton.jit
def select(
    keys: tl.tensor, count: tl.tensor, places: tl.tensor, k: tl.tensor, CHUNK: tl.constexpr
) -> None:
    """Stores the k places in rising order. `keys` must be aligned, and padded to a whole vector.

    Few keys win, so each line becomes one word: a bit for each key below the threshold, and in the
    upper half one for each that equals it.
    """
    threshold, smaller = _threshold(keys, count, k, CHUNK)
    room = k - smaller  # for keys that equal the threshold
    below_so_far, equal_so_far = tl.cast(0, tl.int32), tl.cast(0, tl.int32)
    for start in range(0, count, CHUNK):
        found = _chunk(keys, count, start, CHUNK)
        kinds = tl.where(found == threshold, 1 << 16, (found < threshold).to(tl.int32))
        marks = tl.sum(kinds << tl.arange(0, _LINE), 1)
        counts = _count_marks(marks)
        before = tl.cumsum(counts, 0) - counts
        below, equal = below_so_far + (before & 0xFFFF), equal_so_far + (before >> 16)
        left = (marks | marks >> 16) & 0xFFFF
        for _ in range(tl.max(count_ones(left))):
            bit = left & -left
            is_below, is_equal = marks & bit != 0, marks >> 16 & bit != 0
            place = start + _LINE * tl.arange(0, CHUNK // _LINE) + count_ones(bit - 1)
            wins = is_below | is_equal & (equal < room)
            tl.store(places + below + tl.minimum(equal, room), place, wins)
            below, equal, left = below + is_below, equal + is_equal, left - bit
        total = tl.sum(counts)
        below_so_far += total & 0xFFFF
        equal_so_far += total >> 16
