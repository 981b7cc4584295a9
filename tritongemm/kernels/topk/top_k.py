"""The exact top k of each query, from the best score of each block of the database's rows.

Order rows by key and then index, and blocks by their best row. No row outside the first k blocks
can be among the first k, since each of those blocks has one before it. So only they are scored
again, and the work is the same whatever the data.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritongemm.core import symbolic
from tritongemm.core.layout import Layout
from tritongemm.core.problem import Arguments, Problem
from tritongemm.core.rounding import ceil_div, floor_power_of_2, next_power_of_2, round_up
from tritongemm.device.epilogue.binary_metrics import WORST_KEY, key_of, score_of
from tritongemm.device.ptx.pdl import pdl_launch_dependents, pdl_wait
from tritongemm.device.views import View
from tritongemm.kernels.common.binding import bind_view
from tritongemm.kernels.topk.scoring import score_rows, words_at_once
from tritongemm.kernels.topk.selection import KEYS_IN_A_VECTOR, select
from tritongemm.runtime.launch import Launch
from tritongemm.runtime.recording import allocate

MAX_K = 1024
_BLOCK_ROWS = (32, 128)  # the fewest and the most rows in a block
_RESCORING_COST = 4  # scoring a row again costs as much as selecting among this many blocks


@triton.jit(do_not_specialize=("count", "k"))
def choose_blocks(
    bests: View, blocks: View, count: tl.tensor, k: tl.tensor,
    CHUNK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program picks one query's k best blocks."""
    query = tl.program_id(0).to(tl.int64)
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    pitch = tl.cdiv(count, KEYS_IN_A_VECTOR) * KEYS_IN_A_VECTOR
    select(bests.base + query * pitch, count, blocks.base + query * k, k, CHUNK)


@triton.jit(do_not_specialize=("chosen", "n", "words"))
def rescore(
    queries: View, database: View, blocks: View, keys: View,
    query_ones: tl.tensor, row_ones: tl.tensor, chosen: tl.tensor, n: tl.tensor, words: tl.tensor,
    METRIC: tl.constexpr, ROWS: tl.constexpr, WORDS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program scores every row of one chosen block against its query."""
    work = tl.program_id(0).to(tl.int64)
    query = work // chosen
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    rows = tl.load(blocks.base + work).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    found = key_of(
        score_rows(queries, database, query_ones, row_ones, query, rows, n, words, METRIC, WORDS)
    )
    tl.store(keys.base + work * ROWS + tl.arange(0, ROWS), tl.where(rows < n, found, WORST_KEY))


@triton.jit(
    do_not_specialize=("chosen", "k", "worst"), do_not_specialize_on_alignment=("scores", "indices")
)
def rank_rows(
    keys: View, blocks: View, places: View, scores: tl.tensor, indices: tl.tensor,
    chosen: tl.tensor, k: tl.tensor, worst: tl.tensor,
    ROWS: tl.constexpr, CHUNK: tl.constexpr, K: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program picks one query's k best rows from its blocks, and stores them best first.

    A key above `worst` is that of a masked row.
    """
    query = tl.program_id(0).to(tl.int64)
    candidates, winners = keys.base + query * chosen * ROWS, places.base + query * k
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    select(candidates, chosen * ROWS, winners, k, CHUNK)
    tl.debug_barrier()

    # The winners are in the order of their indices. Each one's rank counts those before it.
    i = tl.arange(0, K)
    place = tl.load(winners + i, i < k, other=0)
    key = tl.load(candidates + place)
    index = tl.load(blocks.base + query * chosen + place // ROWS).to(tl.int64) * ROWS + place % ROWS
    rank = tl.zeros((K,), tl.int32)
    for start in range(0, k, 16):
        j = start + tl.arange(0, 16)[:, None]
        rival = tl.load(candidates + tl.load(winners + j, j < k, other=0), j < k, other=WORST_KEY)
        rank += tl.sum((rival < key + (j < i).to(tl.int32)).to(tl.int32), 0)
    DTYPE: tl.constexpr = scores.dtype.element_ty
    NO_SCORE: tl.constexpr = -math.inf if DTYPE.is_floating() else 2**31 - 1
    tl.store(
        scores + query * k + rank, tl.where(key > worst, NO_SCORE, score_of(key, DTYPE)), i < k
    )
    tl.store(indices + query * k + rank, tl.where(key > worst, -1, index), i < k)


def _block_rows(rows_for_each_result: int) -> int:
    fewest, most = _BLOCK_ROWS
    balanced = floor_power_of_2(1 + math.isqrt(rows_for_each_result // _RESCORING_COST))
    return min(max(balanced, fewest), most)


class Sizes(NamedTuple):
    """The sizes of the search for one query."""

    k: int
    block_rows: int
    blocks: int

    @classmethod
    def of(cls, n: int, k: int) -> "Sizes":
        rows = symbolic.bucket(_block_rows, n // k)
        return cls(k, rows, ceil_div(n, rows))

    @property
    def chosen(self) -> int:
        return min(self.k, self.blocks)

    @property
    def pitch(self) -> int:
        """From one query's best scores to the next's."""
        return round_up(self.blocks, KEYS_IN_A_VECTOR.value)

    @property
    def lengths(self) -> tuple[int, int, int]:
        """The lengths of three buffers: the chosen blocks, their rows' keys, and the winners."""
        return self.chosen, self.chosen * self.block_rows, self.k

    @property
    def workspace_bytes(self) -> int:
        return torch.int32.itemsize * (self.pitch + sum(self.lengths))


def _chunk(count: int) -> tuple[int, int]:
    """The keys that stay in registers, and the warps that hold them."""
    return (2048, 4) if count <= 2048 else (8192, 16)


def prepare(scan: Problem, sizes: Sizes) -> Callable[[Arguments, torch.Tensor, torch.Tensor], None]:
    """Gives a function of the finished scan's arguments, and of where the scores and indices go."""
    gpu, m, chosen, rows = scan.gpu, scan.m, sizes.chosen, sizes.block_rows
    flat = bind_view(Layout(torch.int32, 1, 1, (), 0, 1))
    chunk, warps = _chunk(sizes.blocks)
    choose = Launch(
        choose_blocks,
        gpu,
        m,
        [flat] * 2,
        count=sizes.blocks,
        k=chosen,
        CHUNK=chunk,
        num_warps=warps,
    )

    queries, database = scan.a.stored, scan.b.stored
    binders = (bind_view(queries), bind_view(database), flat, flat)
    width = words_at_once(queries)
    score_again = Launch(
        rescore, gpu, m * chosen, binders,
        chosen=chosen, n=scan.n, words=queries.columns, METRIC=scan.metric, ROWS=rows, WORDS=width,
    )  # fmt: skip

    chunk, warps = _chunk(chosen * rows)
    rank = Launch(
        rank_rows, gpu, m, [flat] * 3,
        chosen=chosen, k=sizes.k, worst=scan.k if scan.metric == "hamming" else ~0,
        ROWS=rows, CHUNK=chunk, K=max(16, next_power_of_2(sizes.k)), num_warps=warps,
    )  # fmt: skip

    def run(scanned: Arguments, scores: torch.Tensor, indices: torch.Tensor) -> None:
        blocks, keys, winners = (allocate(scores, (m * n,), torch.int32) for n in sizes.lengths)
        choose((scanned.out, blocks))
        score_again((scanned.a.data, scanned.b.data, blocks, keys), scanned.a.sums, scanned.b.sums)
        rank((keys, blocks, winners), scores, indices)

    return run
