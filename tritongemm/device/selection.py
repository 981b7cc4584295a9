"""One program finds the k smallest of a run of int32 keys. Ties go to the earlier place."""

import triton
import triton.language as tl

from tritongemm.device.metrics import WORST_KEY


@triton.jit
def _chunk(keys: tl.tensor, count: tl.tensor, start: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    places = start + tl.arange(0, CHUNK)
    return tl.load(keys + places, places < count, other=WORST_KEY)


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
def select(
    keys: tl.tensor, count: tl.tensor, places: tl.tensor, k: tl.tensor, CHUNK: tl.constexpr
) -> None:
    """Stores the k places in rising order."""
    threshold, smaller = _threshold(keys, count, k, CHUNK)
    room = k - smaller  # for keys that equal the threshold
    below_so_far, equal_so_far = tl.cast(0, tl.int32), tl.cast(0, tl.int32)
    for start in range(0, count, CHUNK):
        found = _chunk(keys, count, start, CHUNK)
        marks = (found < threshold).to(tl.int32) + ((found == threshold).to(tl.int32) << 16)
        before = tl.cumsum(marks, 0) - marks  # one scan for both counts
        below, equal = below_so_far + (before & 0xFFFF), equal_so_far + (before >> 16)
        wins = (found < threshold) | (found == threshold) & (equal < room)
        tl.store(places + below + tl.minimum(equal, room), start + tl.arange(0, CHUNK), wins)
        total = tl.sum(marks)
        below_so_far += total & 0xFFFF
        equal_so_far += total >> 16
