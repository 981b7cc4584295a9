"""The public functions `binary_scores`, `binary_topk` and `binary_range`."""

import math
from typing import Any

import torch

from tritongemm.core.argument_checks import as_int
from tritongemm.core.tile_config import TileConfig
from tritongemm.device.epilogue.binary_metrics import masked_ones
from tritongemm.formats.tensor import PackedTensor, cast_and_pack, content_of, from_content
from tritongemm.ops.binary import range_plan
from tritongemm.ops.binary.operation import BINARY_RANGE, BINARY_SEARCH
from tritongemm.ops.binary.plan import SEARCH_NAMES, Options, Tensors, check, check_k, check_mask
from tritongemm.ops.common.checks import is_number


def binary_scores(
    a: PackedTensor,
    b: PackedTensor,
    *,
    metric: str = "hamming",
    out_dtype: torch.dtype | None = None,
    config: TileConfig | None = None,
) -> torch.Tensor:
    """The score of each row of `a` with each row of `b`, as `[M, N]`.

    Args:
        a, b: `uint1` rows, `[M, K]` and `[N, K]`.
        metric: `"hamming"` counts the bits that differ, as int32. `"tanimoto"` is the ones that
            both rows have over those that either has, as float32, and 0 for two empty rows.
        out_dtype, config: as for `gemm`.

    Example:
        >>> rows = tg.pack(torch.tensor([[1, 1, 0], [0, 1, 0]], device="cuda"), tg.uint1)
        >>> tg.binary_scores(rows, rows, metric="tanimoto").tolist()
        [[1.0, 0.5], [0.5, 1.0]]
    """
    return BINARY_SEARCH.call(*scores_call_of(a, b, metric, out_dtype, config))


def binary_topk(
    queries: PackedTensor,
    database: PackedTensor,
    k: int,
    *,
    metric: str = "hamming",
    mask: torch.Tensor | None = None,
    config: TileConfig | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each query's best `binary_scores`, best first, and their rows' int64 indices.

    Both are `[M, min(k, N)]`. The search is exact, and ties go to the lower index. The `[M, N]`
    scores are never stored: it takes at most 256 MiB beside its inputs and results.

    Args:
        k: up to 1024.
        mask: bool `[N]`, True for the rows to search. Where fewer than k remain, the spare indices
            are -1, and their scores are the largest int32 or minus infinity.

    Example:
        >>> bits = torch.tensor([[1, 1, 0], [0, 0, 1], [0, 1, 0]], device="cuda")
        >>> query, database = tg.pack(bits[:1], tg.uint1), tg.pack(bits, tg.uint1)
        >>> distances, rows = tg.binary_topk(query, database, 2)
        >>> distances.tolist(), rows.tolist()
        ([[0, 1]], [[0, 2]])
    """
    scores, indices = BINARY_SEARCH.call(*topk_call_of(queries, database, k, metric, mask, config))
    return scores, indices


def binary_range(
    queries: PackedTensor,
    database: PackedTensor,
    threshold: float,
    *,
    metric: str = "hamming",
    mask: torch.Tensor | None = None,
    config: TileConfig | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Every row whose score is `threshold` or better, as `(offsets, scores, indices)`.

    Query i's hits are `offsets[i]:offsets[i + 1]` of the other two, by rising index. Offsets and
    indices are int64. It waits for the GPU to count the hits, and never stores all the scores. The
    arguments that `binary_topk` has mean the same here.

    Args:
        threshold: the greatest distance, or the least similarity. A similarity is compared in
            float64, as RDKit's is.

    Example:
        >>> bits = torch.tensor([[1, 1, 0], [0, 0, 1], [0, 1, 0]], device="cuda")
        >>> rows = tg.pack(bits, tg.uint1)
        >>> offsets, similarities, found = tg.binary_range(rows[:2], rows, 0.5, metric="tanimoto")
        >>> offsets.tolist(), similarities.tolist(), found.tolist()
        ([0, 2, 3], [1.0, 0.5, 1.0], [0, 2, 1])
    """
    call = range_call_of(queries, database, threshold, metric, mask, config)
    offsets, scores, indices = BINARY_RANGE.call(*call)
    return offsets, scores, indices


def scores_call_of(
    a: Any, b: Any, metric: Any, out_dtype: Any, config: Any
) -> tuple[Tensors, Options]:
    options = Options(metric, out_dtype, config)
    check(tensors := Tensors(a, b), options, Tensors._fields)
    return tensors, options


def topk_call_of(
    queries: Any, database: Any, k: Any, metric: Any, mask: Any, config: Any
) -> tuple[Tensors, Options]:
    check_k(k)
    options = Options(metric, None, config, as_int(k))
    check(tensors := Tensors(queries, database), options, SEARCH_NAMES)
    if mask is None:
        return tensors, options
    check_mask(mask, database)
    # Scores read each row's count of ones anyway, so a mask in those costs the kernels nothing.
    (words, ones), bits = content_of(database), database.shape[1]
    ones = ones.where(mask, masked_ones(metric, bits))
    return Tensors(queries, from_content(words, ones, database.dtype, bits)), options


def range_call_of(
    queries: Any, database: Any, threshold: Any, metric: Any, mask: Any, config: Any
) -> tuple[range_plan.Tensors, range_plan.Options]:
    check(Tensors(queries, database), Options(metric, None, config), SEARCH_NAMES)
    if not is_number(threshold) or isinstance(threshold, bool):
        raise TypeError(f"threshold must be a real number, got {threshold!r}")
    if not -math.inf <= threshold <= math.inf:
        raise ValueError("threshold is NaN; it must be a distance or a similarity")
    if mask is not None:
        check_mask(mask, database)
        mask = cast_and_pack(mask, database.dtype)
    options = range_plan.Options(metric, config, float(threshold))
    return range_plan.Tensors(queries, database, mask), options
