"""A GEMM of p-bit by q-bit codes, as p * q passes of 1-bit MMAs into one accumulator.

Planes i and j weigh 2^(i + j). The passes go from the heaviest pair to the lightest, and the
accumulator doubles whenever the weight halves, which is Horner's rule. Sums wrap, so the result is
exact whenever it fits int32. A longer K is split, and the partial sums are added in int64.
"""

import triton
import triton.language as tl

from tritongemm.device.scheduler import Schedule


@triton.jit
def count_passes(schedule: Schedule) -> tl.tensor:
    if schedule.planes is None:
        return 1
    else:
        return schedule.planes[0] * schedule.planes[1]


@triton.jit
def first_pair(schedule: Schedule) -> tl.tuple:
    """The heaviest plane of a, and that of b."""
    if schedule.planes is None:
        return tl.cast(0, tl.int32), tl.cast(0, tl.int32)
    else:
        return tl.cast(schedule.planes[0] - 1, tl.int32), tl.cast(schedule.planes[1] - 1, tl.int32)


@triton.jit
def next_pair(schedule: Schedule, pair: tl.tuple) -> tl.tuple:
    """The next pair of equal weight, else the first of half the weight. The last one repeats."""
    if schedule.planes is None:
        return pair
    else:
        i, j = pair
        same_weight = (i > 0) & (j < schedule.planes[1] - 1)
        level = tl.maximum(i + j - 1, 0)
        first = tl.minimum(level, schedule.planes[0] - 1)
        return tl.where(same_weight, i - 1, first), tl.where(same_weight, j + 1, level - first)


@triton.jit
def doublings(pair: tl.tuple, following: tl.tuple) -> tl.tensor:
    """How often the accumulator must double between these two passes."""
    return pair[0] + pair[1] - following[0] - following[1]


@triton.jit
def next_k_tile(schedule: Schedule, k: tl.tensor, pair: tl.tuple, depth: tl.tensor) -> tl.tuple:
    """Advances a loop that runs all passes as one, each `depth` long. The last pass has no end."""
    k += schedule.block_k
    if schedule.planes is not None:
        ends = (k >= depth) & (pair[0] + pair[1] > 0)
        i, j = next_pair(schedule, pair)
        k, pair = tl.where(ends, 0, k), (tl.where(ends, i, pair[0]), tl.where(ends, j, pair[1]))
    return k, pair
