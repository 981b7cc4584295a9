"""Each operation's tuning space, and its tuner."""

import torch

from tritongemm.autotune import keys
from tritongemm.autotune.selector import Tuner
from tritongemm.autotune.space import Space
from tritongemm.core.layout import Layout
from tritongemm.core.problem import Arguments, Problem, EpilogueInputs
from tritongemm.kernels.dispatch import whole_gemm
from tritongemm.kernels.dispatch.candidates import estimates

_FEW_ROWS = sorted({1, *map(keys.side_bucket, range(1, 513))})


def _other_batch_sizes(problem: Problem) -> list[Problem]:
    """A served model multiplies one weight by any few rows."""

    def with_rows(layout: Layout, rows: int) -> Layout:
        pitch = layout.row_stride or (
            layout.packing.row_size(layout.columns) if layout.packing else layout.columns
        )
        return layout._replace(rows=rows, row_stride=pitch if rows > 1 else 0)

    if problem.m > _FEW_ROWS[-1]:
        return []
    return [
        problem._replace(a=with_rows(problem.a, m), out=with_rows(problem.out, m), terms=EpilogueInputs())
        for m in _FEW_ROWS
    ]


def _updated(problem: Problem, arguments: Arguments) -> torch.Tensor | None:
    c, out = arguments.epilogue[-1], arguments.out
    return out if problem.atomic_add or (c is not None and c.data_ptr() == out.data_ptr()) else None


DENSE = Space(
    name="dense",
    key=keys.dense_key,
    estimates=estimates,
    broken_rules=whole_gemm.broken_rules,
    prepare=whole_gemm.prepare,
    updated=_updated,
    siblings=_other_batch_sizes,
    binary=whole_gemm.binary,
)
INDEXED = DENSE._replace(name="indexed", key=keys.gather_scatter_key, siblings=lambda _: ())
CONVOLUTION = INDEXED._replace(name="convolution", key=keys.convolution_key)
SCORES = INDEXED._replace(name="scores", key=keys.scores_key)
TUNERS = tuple(map(Tuner, (DENSE, INDEXED, CONVOLUTION, SCORES)))
tuner, _indexed_tuner, _convolution_tuner, _scores_tuner = TUNERS


def tuner_for(problem: Problem) -> Tuner:
    if problem.conv:
        return _convolution_tuner
    return _scores_tuner if problem.metric else _indexed_tuner if problem.is_gather_scatter else tuner
