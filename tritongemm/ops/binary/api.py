"""The public functions `binary_scores` and `binary_topk`."""

from typing import Any

import torch

from tritongemm.core.argument_checks import as_int
from tritongemm.core.tile_config import TileConfig
from tritongemm.formats.tensor import PackedTensor
from tritongemm.ops.binary.operation import BINARY_SEARCH
from tritongemm.ops.binary.plan import Options, Tensors, check, check_k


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
    config: TileConfig | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each query's best `binary_scores`, best first, and their rows' int64 indices.

    Both are `[M, min(k, N)]`. The search is exact, and ties go to the lower index. The `[M, N]`
    scores are never stored: it takes at most 256 MiB beside its inputs and results.

    Args:
        k: up to 1024.

    Example:
        >>> bits = torch.tensor([[1, 1, 0], [0, 0, 1], [0, 1, 0]], device="cuda")
        >>> query, database = tg.pack(bits[:1], tg.uint1), tg.pack(bits, tg.uint1)
        >>> distances, rows = tg.binary_topk(query, database, 2)
        >>> distances.tolist(), rows.tolist()
        ([[0, 1]], [[0, 2]])
    """
    scores, indices = BINARY_SEARCH.call(*topk_call_of(queries, database, k, metric, config))
    return scores, indices


def scores_call_of(
    a: Any, b: Any, metric: Any, out_dtype: Any, config: Any
) -> tuple[Tensors, Options]:
    options = Options(metric, out_dtype, config)
    check(tensors := Tensors(a, b), options)
    return tensors, options


def topk_call_of(
    queries: Any, database: Any, k: Any, metric: Any, config: Any
) -> tuple[Tensors, Options]:
    check_k(k)
    options = Options(metric, None, config, as_int(k))
    check(tensors := Tensors(queries, database), options)
    return tensors, options
