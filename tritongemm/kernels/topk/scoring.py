"""Scores a few rows of the database against one query, by `popc`."""

import triton
import triton.language as tl

from tritongemm.core.layout import Layout
from tritongemm.core.rounding import next_power_of_2
from tritongemm.device.epilogue.binary_metrics import score
from tritongemm.device.ptx.scalar import count_ones
from tritongemm.device.views import View, addresses


@triton.jit
def score_rows(
    queries: View, database: View, query_ones: tl.tensor, row_ones: tl.tensor, query: tl.tensor,
    rows: tl.tensor, n: tl.tensor, words: tl.tensor, METRIC: tl.constexpr, WORDS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Rows from `n` on are not read."""
    ones = tl.load(query_ones + query), tl.load(row_ones + rows, rows < n, other=0)
    shared = tl.zeros((rows.shape[0], WORDS), tl.int32)
    for start in range(0, words, WORDS):
        columns = start + tl.arange(0, WORDS)[None, :]
        pointers, mask = addresses(queries, (0, 0), query + 0 * columns, columns, query + 1, words)
        wanted = tl.load(pointers, mask, other=0)
        pointers, mask = addresses(database, (0, 0), rows[:, None], columns, n, words)
        shared += count_ones(tl.load(pointers, mask, other=0) & wanted)
    return score(tl.sum(shared, 1), ones[0], ones[1], METRIC)


def words_at_once(stored: Layout) -> int:
    return min(32, max(4, next_power_of_2(stored.columns)))
