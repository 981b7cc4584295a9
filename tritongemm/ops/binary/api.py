"""`binary_scores` and `binary_topk`, and their operator."""

import functools
from typing import Any

import torch

from tritongemm.core.argument_checks import as_int
from tritongemm.core.problem import Arguments
from tritongemm.core.tile_config import TileConfig
from tritongemm.formats.tensor import PackedTensor, content_of
from tritongemm.kernels.dispatch.tuned import run_on
from tritongemm.ops.binary import plan as binary_call
from tritongemm.ops.binary.plan import BinaryCall, Given, Options
from tritongemm.ops.common import operation as flops
from tritongemm.ops.common import schema, tensor_info
from tritongemm.runtime.operators import define, is_plain

_SCHEMA = f"""(
    {schema.operand_arguments("a")}, {schema.operand_arguments("b")},
    str metric, ScalarType? out_dtype, int[]? tile, SymInt? k
) -> Tensor[]"""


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
    return _score(*scores_call_of(a, b, metric, out_dtype, config))[0]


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
    scores, indices = _score(*topk_call_of(queries, database, k, metric, config))
    return scores, indices


def scores_call_of(
    a: Any, b: Any, metric: Any, out_dtype: Any, config: Any
) -> tuple[Given, Options]:
    options = Options(metric, out_dtype, config)
    binary_call.check((a, b), options)
    return (a, b), options


def topk_call_of(
    queries: Any, database: Any, k: Any, metric: Any, config: Any
) -> tuple[Given, Options]:
    binary_call.check_k(k)
    options = Options(metric, None, config, as_int(k))
    binary_call.check((queries, database), options)
    return (queries, database), options


def _score(given: Given, options: Options) -> list[torch.Tensor]:
    return _run(given, options) if is_plain(given) else _dispatch(given, options)


def _run(given: Given, options: Options) -> list[torch.Tensor]:
    call = BinaryCall.known(given, options)
    if call.is_meta:
        return _dispatch(given, options)
    if call.staged:
        return [_run(*call.stage(given, options))[0].to(call.dtype)]
    (a, a_ones), (b, b_ones) = map(content_of, given)
    scores = torch.empty(call.shape, dtype=call.dtype, device=call.device)
    arguments = Arguments(a, b, scores, sums=(a_ones, b_ones))
    if options.k is None:
        run_on(call.device, call.product.run, arguments)
        return [scores]
    indices = torch.empty(call.shape, dtype=torch.int64, device=call.device)
    if call.product.problem:
        run_on(call.device, functools.partial(call.search, indices=indices), arguments)
    return [scores, indices]


def _dispatch(given: Given, options: Options) -> list[torch.Tensor]:
    return _operator(
        *schema.operand_fields(given[0]), *schema.operand_fields(given[1]),
        options.metric, options.out_dtype, schema.tile_as_ints(options.config), options.k,
    )  # fmt: skip


def _parse(*arguments: Any) -> tuple[Given, Options]:
    metric, out_dtype, tile, k = arguments[8:]
    given = schema.operand_from(*arguments[:4]), schema.operand_from(*arguments[4:8])
    return given, Options(metric, out_dtype, schema.tile_from_ints(tile), k)


def _fake(*arguments: Any) -> list[torch.Tensor]:
    given, options = _parse(*arguments)
    tensor_info.one_device(binary_call.describe(given, options))
    (m, n), dtype = (rows.shape[0] for rows in given), binary_call.result_type(options)
    if options.k is None:
        return [arguments[0].new_empty((m, n), dtype=dtype)]
    shape = (m, torch.sym_min(options.k, n))
    return [arguments[0].new_empty(shape, dtype=each) for each in (dtype, torch.int64)]


_operator = define("binary_search", lambda *given: _run(*_parse(*given)), _fake, schema=_SCHEMA)
flops.register(_operator, _parse, flops.binary)
