"""A whole scattering GEMM: the kernel, and the passes that must come before or after it.

| destinations               | before the GEMM      | the GEMM           | after it             |
|----------------------------|----------------------|--------------------|----------------------|
| each hit once              | fill those it misses | stores             |                      |
| repeated, a wide result    | fill, and `beta * c` | adds to the result |                      |
| repeated, a narrow result  | clear wide sums      | adds to the sums   | add `beta * c`, cast |
| repeated, materialized     |                      | stores the product | sort and sum, too    |

Atomics run at full speed only while their sums stay in L2, and streaming operands evict those. So a
large product may be materialized instead, and summed through an inverse index.
"""

import torch

from tritongemm.autotune import cost_model, keys
from tritongemm.core import symbolic
from tritongemm.core.layout import Layout
from tritongemm.core.problem import Arguments, Problem, Runner
from tritongemm.kernels.gather_scatter import finalize, sorting
from tritongemm.kernels.gather_scatter.finalize import Destinations
from tritongemm.runtime.recording import allocate, zeros


def _rounded(problem: Problem) -> Problem:
    """The problem with the sizes that the cost model reads rounded up, so that plans are shared."""
    indices, sizes = problem.indices, (problem.m, problem.n, problem.k)
    m, n, k = (symbolic.bucket(keys.side_bucket, size) for size in sizes)
    if rows := indices.out_rows:
        rows = rows._replace(limit=symbolic.bucket(keys.side_bucket, rows.limit))
    batch = symbolic.specialized(problem.batch)
    rounded = problem._replace(batch=batch, indices=indices._replace(out_rows=rows))
    return keys.resized(symbolic.hint(rounded), m, n, k)


def _materialized(problem: Problem, target: Destinations) -> Layout | None:
    """The layout of the whole product, if it is to be stored and then summed.

    That gives a fixed order. It also gains speed, but costs memory, so otherwise it is kept to
    backward passes and to the experts' weighted sums.
    """
    if (
        not problem.epilogue_dtype.is_floating_point
    ):  # integer atomics give the same sum in any order
        return None
    dtype = target.out.dtype if target.is_gradient else problem.epilogue_dtype  # as autograd does
    may_materialize = target.is_gradient or (problem.row_groups and problem.epilogue.row_weights)
    if not target.in_order and not (
        may_materialize and cost_model.materializing_pays(_rounded(problem), dtype.itemsize)
    ):
        return None
    n = problem.out.columns
    return Layout(dtype, problem.m, n, (), n, 1, indexed_rows=problem.row_groups > 0)


def _wide_sums(problem: Problem, target: Destinations) -> Layout | None:
    """A buffer at the accumulator's width for the atomics; None if the result is that wide."""
    out, dtype = target.out, problem.epilogue_dtype
    if out.dtype in (dtype, torch.float64):
        return None
    return Layout(dtype, out.rows, out.columns, (), out.columns, 1)


def gemm_problem(problem: Problem, target: Destinations) -> Problem | None:
    """What the GEMM kernel runs. `problem` is written as if no destination were hit twice."""
    if not (problem.m and problem.n and all(problem.batch)):
        return None
    if not target.repeats:
        return problem
    out, problem = problem.out, problem._replace(epilogue=problem.epilogue._replace(c=None))
    if product := _materialized(problem, target):
        indices = problem.indices._replace(out_rows=None, out_columns=None)
        out = product._replace(batch_strides=out.batch_strides)
        return problem._replace(out=out, indices=indices)
    if sums := _wide_sums(problem, target):
        out = out._replace(
            dtype=sums.dtype, row_stride=sums.row_stride, column_stride=1, base_aligned=True
        )
    return problem._replace(out=out, atomic_add=True)


def _after_filling(problem: Problem, target: Destinations, multiply: Runner | None) -> Runner:
    scatters = problem.indices.out_rows or problem.indices.out_columns
    # Before the GEMM adds, each destination that it hits must hold `beta * c`. One that it misses
    # may need another value.
    starts_as_miss = target.unit_beta if target.c else not target.keeps
    hits = bool(multiply and target.repeats and not starts_as_miss)
    has_misses = scatters or problem.row_groups or not multiply
    if not hits and (target.keeps or not has_misses):
        return multiply or (lambda _: None)
    fill = finalize.prepare(problem, target, hits=hits, tail=bool(multiply) and not scatters)

    def run(arguments: Arguments) -> None:
        fill(arguments, None)
        if multiply:
            multiply(arguments)

    return run


def _through(
    buffer: Layout, cleared: bool, multiply: Runner, run_finalize: finalize.Finalizer
) -> Runner:
    def run(arguments: Arguments) -> None:
        written = (zeros if cleared else allocate)(
            arguments.out, (buffer.rows, buffer.columns), buffer.dtype
        )
        multiply(arguments._replace(out=written))
        run_finalize(arguments, written)

    return run


def prepare(problem: Problem, target: Destinations, multiply: Runner) -> Runner:
    """Adds those passes to `multiply`, which runs `gemm_problem`."""
    if not gemm_problem(problem, target):
        return _after_filling(problem, target, None)
    if target.repeats and (product := _materialized(problem, target)):
        if target.in_order:
            sort = sorting.stable_inverse(problem, target.out.rows, target.out.columns)
        else:
            sort = sorting.unordered_inverse(problem)
        picked = product._replace(indexed_rows=True, indexed_columns=problem.out.indexed_columns)
        run_finalize = finalize.prepare(problem, target, hits=True, sums=picked, sort=sort)
        return _through(product, False, multiply, run_finalize)
    if target.repeats and (sums := _wide_sums(problem, target)):
        return _through(
            sums, True, multiply, finalize.prepare(problem, target, hits=True, sums=sums)
        )
    return _after_filling(problem, target, multiply)
