"""Plans a binary search as a 1-bit GEMM. For a top-k it keeps only each block's best score."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from tritongemm.core.argument_checks import dense_tensor, is_size
from tritongemm.core.hardware import Gpu
from tritongemm.core.layout import Layout
from tritongemm.core.packing import PACKED_DTYPES, PackedDtype
from tritongemm.core.problem import Arguments, OperandTensors, Problem
from tritongemm.core.rounding import ceil_div
from tritongemm.core.tile_config import TileConfig
from tritongemm.formats.tensor import PackedTensor
from tritongemm.kernels.dispatch.tuned import TunedGemm
from tritongemm.kernels.topk import top_k
from tritongemm.ops.common import checks, tensor_info, type_rules
from tritongemm.ops.common.plan import CallPlan
from tritongemm.ops.common.tensor_info import Dtype, TensorInfo
from tritongemm.runtime import recording

SCORE_TYPES = {"hamming": torch.int32, "tanimoto": torch.float32}
WORKSPACE_BYTES = 192 * 2**20
SEARCH_NAMES = ("queries", "database")
_MAX_BITS = 2**29  # keys lie within 2^30


class Tensors(NamedTuple):
    a: Any  # the queries
    b: Any  # the database


class Options(NamedTuple):
    metric: str
    out_dtype: Dtype | None
    config: TileConfig | None
    k: int | None = None  # None for all scores


def names(options: Options) -> tuple[str, str]:
    return ("a", "b") if options.k is None else SEARCH_NAMES


def check(tensors: Tensors, options: Options, given_as: tuple[str, ...]) -> None:
    """All that a traced call can check."""
    for name, rows in zip(given_as, tensors, strict=True):
        if not isinstance(rows, PackedTensor) or rows.dtype != PACKED_DTYPES["uint1"]:
            raise TypeError(
                f"{name} is {getattr(rows, 'dtype', type(rows).__name__)}; it must be uint1, from "
                "pack(bits, uint1) or PackedTensor.from_bytes(data, uint1)"
            )
        tensor_info.check_packed_rows(name, rows)
    (first, second), (a, b) = given_as, (list(rows.shape) for rows in tensors)
    if len(a) != 2 or len(b) != 2 or a[1] != b[1] or a[1] >= _MAX_BITS:
        raise ValueError(
            f"{first} has shape {a} and {second} {b}; they must be [M, K] and [N, K], with K "
            "below 2^29"
        )
    if not isinstance(options.metric, str) or options.metric not in SCORE_TYPES:
        raise ValueError(f"metric must be one of {tuple(SCORE_TYPES)}, got {options.metric!r}")
    checks.check_options(options.out_dtype, None, options.config)
    if isinstance(options.out_dtype, PackedDtype):
        raise TypeError(f"out_dtype is {options.out_dtype}; scores need a torch.dtype")


def check_k(k: Any) -> None:
    if not is_size(k):
        raise TypeError(f"k must be an int, got {k!r}")
    if not 0 <= k <= top_k.MAX_K:
        raise ValueError(
            f"k is {k}; it must be from 0 to {top_k.MAX_K}. For more, sort binary_scores"
        )


def check_mask(mask: Any, database: PackedTensor) -> None:
    dense_tensor("mask", mask)
    if mask.dtype != torch.bool:
        raise TypeError(f"mask is {mask.dtype}; it must be torch.bool, True for the rows to search")
    if mask.shape != database.shape[:1] or database.shape[1] >= _MAX_BITS // 2:
        raise ValueError(
            f"mask has shape {list(mask.shape)} and database {list(database.shape)}; they must be "
            "[N] and [N, K], with K below 2^28"
        )
    if mask.device != database.device:
        raise ValueError(f"mask is on {mask.device}; move it to the database's {database.device}")


def result_type(options: Options) -> Any:
    return type_rules.result_dtype(SCORE_TYPES[options.metric], False, None, options.out_dtype)


def describe(tensors: Tensors, options: Options) -> dict[str, TensorInfo]:
    return {
        name: tensor_info.describe_rows(name, x)
        for name, x in zip(names(options), tensors, strict=True)
    }


def layout_of(rows: TensorInfo) -> Layout:
    (count, bits), (pitch, _) = rows.shape, rows.strides
    return Layout(rows.dtype, count, bits, (0,), pitch, 1, zero_padded=True, packing=rows.packing)


class BinaryPlan(CallPlan):
    def __init__(self, tensors: Tensors, options: Options, gpu: Gpu | None = None) -> None:
        infos = describe(tensors, options)
        self._place(infos, gpu)
        self.dtype = result_type(options)
        m, n = (rows.shape[0] for rows in infos.values())
        self._is_search = options.k is not None
        self.shape = (m, n if options.k is None else min(options.k, n))
        self._stored_dtype = self._staging.dtype(self.dtype)
        self.staged = ["out"] * (self._stored_dtype != self.dtype)
        if 0 in self.shape or self.is_meta or self.staged:
            return

        a, b = map(layout_of, infos.values())
        out, is_ratio = Layout.dense(self.dtype, (1,), m, n), options.metric == "tanimoto"
        scores = type_rules.epilogue_dtype(infos, self.dtype, is_ratio, may_overflow=False)
        problem = Problem(self._gpu, (1,), a, b, out, "ieee", scores, metric=options.metric)
        if options.k is None:
            self.gemm = TunedGemm(problem, options.config)
            return
        self._sizes = sizes = top_k.Sizes.of(n, self.shape[1])
        batches = ceil_div(m, max(1, WORKSPACE_BYTES // sizes.workspace_bytes))
        self._queries = ceil_div(m, batches)  # at a time
        bests = Layout.dense(torch.int32, (1,), self._queries, sizes.pitch)
        scan = problem._replace(
            a=a._replace(rows=self._queries), out=bests, best_of=sizes.block_rows
        )
        self.gemm, self._finish = TunedGemm(scan, options.config), top_k.prepare(scan, sizes)

    def stage(self, tensors: Tensors, options: Options) -> tuple[Tensors, Options]:
        return tensors, options._replace(out_dtype=self._stored_dtype)

    def run_staged(self, run: Callable[[Any, Any], Any], tensors: Tensors, options: Options) -> Any:
        return run(*self.stage(tensors, options)).to(self.dtype)

    def launch(self, tensors: Tensors, alpha: Any, beta: Any) -> Any:
        a, b = tensors
        scores = recording.allocate(a.data, self.shape, self.dtype)
        if not self._is_search:
            self.gemm.run(Arguments(a, b, scores))
            return scores
        indices = recording.allocate(scores, self.shape, torch.int64)
        if self.gemm.problem:
            bests = recording.allocate(scores, (self._queries * self._sizes.pitch,), torch.int32)
            for queries, *results in self._batches(a, scores, indices):
                self.gemm.run(scan := Arguments(queries, b, bests))
                self._finish(scan, *results)
        return scores, indices

    def _batches(self, queries: Any, scores: Any, indices: Any) -> Iterator[tuple[Any, Any, Any]]:
        """Takes the queries in equal batches, so the last one may repeat a few of them."""
        yield queries, scores, indices
        m, count = self.shape[0], self._queries
        if count < m:
            recording.refuse()
            for start in range(count, m, count):
                first = min(start, m - count)
                ones = queries.sums[first : first + count].clone()  # a copy is aligned
                yield OperandTensors(queries.data[first:], ones), scores[first:], indices[first:]
