"""Connects the GEMM kernels to the selector."""

import torch

from tritongemm.autotune import keys, wgmma_model
from tritongemm.autotune.selector import Selector
from tritongemm.autotune.space import Space
from tritongemm.core.layout import Layout
from tritongemm.core.problem import Arguments, EpilogueInputs, Problem
from tritongemm.kernels.dispatch import candidates, whole_gemm
from tritongemm.kernels.dispatch.registry import kernels_for
from tritongemm.kernels.dispatch.routes import choose_routes

_FEW_ROWS = sorted({1, *map(keys.side_bucket, range(1, 513))})


def _other_batch_sizes(problem: Problem) -> list[Problem]:
    """The same dense GEMM at every small M, since serving multiplies one weight by any few rows."""

    def with_rows(layout: Layout, rows: int) -> Layout:
        pitch = layout.row_stride or (
            layout.packing.row_size(layout.columns) if layout.packing else layout.columns
        )
        return layout._replace(rows=rows, row_stride=pitch if rows > 1 else 0)

    is_dense = not (problem.conv or problem.metric or problem.is_gather_scatter or problem.triangle)
    if problem.m > max(_FEW_ROWS) or problem.batch != (1,) or not is_dense:
        return []
    bare = problem._replace(epilogue=EpilogueInputs())
    return [
        bare._replace(a=with_rows(problem.a, m), out=with_rows(problem.out, m)) for m in _FEW_ROWS
    ]


def _updated(problem: Problem, arguments: Arguments) -> torch.Tensor | None:
    """The result, if the GEMM also reads it."""
    c, out = arguments.epilogue.c, arguments.out
    return out if problem.atomic_add or (c is not None and c.data_ptr() == out.data_ptr()) else None


SELECTOR = Selector(
    Space(
        key=keys.cache_key,
        kernels=kernels_for,
        routes=choose_routes,
        estimate=candidates.estimate,
        broken_rules=whole_gemm.broken_rules,
        prepare=whole_gemm.prepare,
        is_modelled=wgmma_model.covers,
        bucket_key=keys.bucket_key,
        updated=_updated,
        siblings=_other_batch_sizes,
        have_same_bits=whole_gemm.have_same_bits,
        binary=whole_gemm.binary,
    )
)
