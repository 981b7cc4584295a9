"""Plans a threshold search as a 1-bit GEMM whose result is one bit for each score."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable
from fractions import Fraction
from typing import Any, NamedTuple

import torch

from tritongemm.core.hardware import Gpu
from tritongemm.core.layout import VECTOR_BYTES, Layout
from tritongemm.core.packing import PACKED_DTYPES, Packing
from tritongemm.core.problem import Arguments, Problem
from tritongemm.core.tile_config import TileConfig
from tritongemm.kernels.dispatch.tuned import TunedGemm
from tritongemm.kernels.topk import hits
from tritongemm.ops.binary import plan
from tritongemm.ops.common import tensor_info
from tritongemm.ops.common.plan import CallPlan
from tritongemm.ops.common.tensor_info import TensorInfo
from tritongemm.runtime import recording

_BITS = Packing.of(PACKED_DTYPES["uint1"])
_MOST_BITS_IN_INT32 = 2**15 - 1  # the comparison's terms reach 2 K^2


class Tensors(NamedTuple):
    a: Any  # the queries
    b: Any  # the database
    mask: Any = None  # packed


class Options(NamedTuple):
    metric: str
    config: TileConfig | None
    threshold: float
    # The same as integers, from `as_integers`. So a new threshold needs no new plan.
    alpha: int = 0
    beta: int = 0


@functools.lru_cache(maxsize=1024)
def as_integers(metric: str, threshold: float, bits: int) -> tuple[int, int]:
    """The greatest distance that passes; or the least such similarity, as a fraction.

    A similarity passes if it does as a float64, so that 4/5 reaches 0.8.
    """
    if metric == "hamming":
        return math.floor(min(max(threshold, -1), bits)), 0
    if not 0 < threshold <= 1:
        return 2 * (threshold > 1), 1
    most = max(1, bits)
    p, q = Fraction(threshold).limit_denominator(most).as_integer_ratio()
    if p / q >= threshold:
        return p, q
    below = most - (most + pow(p, -1, q)) % q  # that of the next fraction in the Farey sequence
    return (p * below + 1) // q, below


def describe(tensors: Tensors) -> dict[str, TensorInfo]:
    named = zip(("queries", "database", "mask"), tensors, strict=True)
    return {name: tensor_info.describe_rows(name, x) for name, x in named if x is not None}


def _queries_in_a_turn(n: int) -> int:
    count = plan.WORKSPACE_BYTES // (torch.int32.itemsize * _BITS.row_size(n))
    aligned = VECTOR_BYTES // torch.int32.itemsize  # so that all turns' sums suit one kernel
    return count // aligned * aligned or max(1, count)


class RangePlan(CallPlan):
    has_c = True  # or it would get no beta
    staged_form = "turns"

    def __init__(self, tensors: Tensors, options: Options, gpu: Gpu | None = None) -> None:
        self._place(infos := describe(tensors), gpu)
        self.dtype = plan.SCORE_TYPES[options.metric]
        a, b = plan.layout_of(infos["queries"]), plan.layout_of(infos["database"])
        self._m, self.staged = a.rows, []
        if not (a.rows and b.rows):
            return
        if a.rows > _queries_in_a_turn(b.rows):
            self.staged = ["queries"]
            return
        out = Layout.packed(_BITS, (1,), a.rows, b.rows)
        terms = torch.int32 if a.columns <= _MOST_BITS_IN_INT32 else torch.int64
        scan = Problem(self._gpu, (1,), a, b, out, "ieee", terms, metric=options.metric)
        mask = out._replace(rows=1, row_stride=0) if "mask" in infos else None
        self.gemm = TunedGemm(scan, options.config)
        self._list = hits.prepare(scan, mask, self.dtype)

    @staticmethod
    def options_key(tensors: Tensors, options: Options) -> Hashable:
        return options.metric, options.config

    def launch(self, tensors: Tensors, alpha: Any, beta: Any) -> hits.Results:
        a, b, mask = tensors
        if not (scan := self.gemm.problem):
            scores, indices = (
                recording.allocate(a.data, (0,), dtype) for dtype in (self.dtype, torch.int64)
            )
            return recording.zeros(a.data, (self._m + 1,), torch.int64), scores, indices
        bits = recording.allocate(a.data, (scan.m, scan.out.row_stride), torch.int32)
        self.gemm.run(arguments := Arguments(a, b, bits, alpha=alpha, beta=beta))
        return self._list(arguments, mask and mask.data)

    def stage(self, tensors: Tensors, options: Options) -> tuple[Tensors, Options]:
        """The first turn."""
        return tensors._replace(a=tensors.a[: _queries_in_a_turn(len(tensors.b))]), options

    def run_staged(self, run: Callable[[Any, Any], Any], tensors: Tensors, options: Options) -> Any:
        queries, count = tensors.a, _queries_in_a_turn(len(tensors.b))
        turns = (queries[first : first + count] for first in range(0, len(queries), count))
        offsets, scores, indices = zip(
            *(run(tensors._replace(a=turn), options) for turn in turns), strict=True
        )
        starts = itertools.accumulate(map(len, indices), initial=0)
        ends = [part[1:] + start for part, start in zip(offsets, starts, strict=False)]
        return torch.cat([offsets[0][:1], *ends]), torch.cat(scores), torch.cat(indices)
