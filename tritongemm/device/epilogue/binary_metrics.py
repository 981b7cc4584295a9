"""Hamming distance and Tanimoto similarity, from the popcounts of two rows and of their AND."""

import triton
import triton.language as tl

from tritongemm.device.epilogue.casts import divide

WORST_KEY = tl.constexpr(2**30)


def masked_ones(metric: str, bits: int) -> int:
    """A count of ones that puts a row's score behind any real one: above K, or negative."""
    return 2 * bits + 1 if metric == "hamming" else -bits - 1


@triton.jit
def score(
    shared: tl.tensor, a_ones: tl.tensor, b_ones: tl.tensor, METRIC: tl.constexpr,
    DTYPE: tl.constexpr = tl.float32,
) -> tl.tensor:  # fmt: skip
    if METRIC == "hamming":
        return a_ones + (b_ones - 2 * shared)
    else:
        # As unsigned, a masked row's negative count stays.
        either = tl.maximum((a_ones + b_ones - shared).to(tl.uint32), 1).to(tl.int32)
        return divide(shared.to(DTYPE), either.to(DTYPE))


@triton.jit
def margin(
    shared: tl.tensor, a_ones: tl.tensor, b_ones: tl.tensor, p: tl.tensor, q: tl.tensor,
    METRIC: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Positive where the distance is at most p, or the similarity is at least p / q."""
    if METRIC == "hamming":
        return 2 * shared + (p + 1 - a_ones) - b_ones
    else:  # an empty query counts as one bit, so that 0 / 0 is 0
        return (p + q) * shared + (1 - p * tl.maximum(a_ones, 1)) - p * b_ones


@triton.jit
def key_of(scores: tl.tensor) -> tl.tensor:
    """An int32 that is smaller for a better score. Positive floats order as their bits do."""
    if scores.dtype.is_floating():
        # It complements instead of negating: ptxas 12.8 drops negations when it fuses minima.
        return tl.minimum(~scores.to(tl.int32, bitcast=True), 0)  # 0 for a masked row
    else:
        return scores


@triton.jit
def score_of(keys: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return (~keys).to(DTYPE, bitcast=True) if DTYPE.is_floating() else keys
