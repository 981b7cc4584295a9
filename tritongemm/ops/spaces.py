"""Each operation's tuning space, and its tuner."""

import torch

from tritongemm.kernels import product
from tritongemm.layout import Layout
from tritongemm.ops.candidates import estimates
from tritongemm.problem import Arguments, Problem, Terms
from tritongemm.tuning import keys
from tritongemm.tuning.space import Space
from tritongemm.tuning.tuner import Tuner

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
        problem._replace(a=with_rows(problem.a, m), out=with_rows(problem.out, m), terms=Terms())
        for m in _FEW_ROWS
    ]


def _updated(problem: Problem, arguments: Arguments) -> torch.Tensor | None:
    c, out = arguments.terms[-1], arguments.out
    return out if problem.adds or (c is not None and c.data_ptr() == out.data_ptr()) else None


DENSE = Space(
    name="dense",
    key=keys.product_key,
    estimates=estimates,
    broken_rules=product.broken_rules,
    prepare=product.prepare,
    updated=_updated,
    siblings=_other_batch_sizes,
    binary=product.binary,
)
INDEXED = DENSE._replace(name="indexed", key=keys.indexed_key, siblings=lambda _: ())
CONVOLUTION = INDEXED._replace(name="convolution", key=keys.convolution_key)
SCORES = INDEXED._replace(name="scores", key=keys.scores_key)
TUNERS = tuple(map(Tuner, (DENSE, INDEXED, CONVOLUTION, SCORES)))
tuner, _indexed_tuner, _convolution_tuner, _scores_tuner = TUNERS


def tuner_for(problem: Problem) -> Tuner:
    if problem.sliding:
        return _convolution_tuner
    return _scores_tuner if problem.metric else _indexed_tuner if problem.is_indexed else tuner
