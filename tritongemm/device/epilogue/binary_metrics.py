"""Hamming distance and Tanimoto similarity, from the popcounts of two rows and of their AND."""

import triton
import triton.language as tl

from tritongemm.device.epilogue.casts import divide

WORST_KEY = tl.constexpr(2**30)


@triton.jit
def score(
    shared: tl.tensor, a_ones: tl.tensor, b_ones: tl.tensor, METRIC: tl.constexpr,
    DTYPE: tl.constexpr = tl.float32,
) -> tl.tensor:  # fmt: skip
    if METRIC == "hamming":
        return a_ones + (b_ones - 2 * shared)
    else:
        either = tl.maximum(a_ones + b_ones - shared, 1)
        return divide(shared.to(DTYPE), either.to(DTYPE))


@triton.jit
def key_of(scores: tl.tensor) -> tl.tensor:
    """An int32 that is smaller for a better score. Positive floats order as their bits do."""
    # It complements instead of negating: ptxas 12.8 drops negations when it fuses minima.
    return ~scores.to(tl.int32, bitcast=True) if scores.dtype.is_floating() else scores


@triton.jit
def score_of(keys: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return (~keys).to(DTYPE, bitcast=True) if DTYPE.is_floating() else keys
