"""A whole scattered product: the loop, and what must come before or after it.

| destinations               | before the loop      | the loop           | after it             |
|----------------------------|----------------------|--------------------|----------------------|
| each hit once              | fill those it misses | stores             |                      |
| repeated, a wide result    | fill, and `beta * c` | adds to the result |                      |
| repeated, a narrow result  | clear wide sums      | adds to the sums   | add `beta * c`, cast |
| repeated, the product held |                      | stores the product | sort and sum, too    |
"""

import torch

from tritongemm.autotune import cost_model
from tritongemm.core.layout import Layout
from tritongemm.core.problem import Arguments, Problem, Runner
from tritongemm.kernels.gather_scatter import finalize, sorting
from tritongemm.kernels.gather_scatter.finalize import Destinations


def _held_product(problem: Problem, target: Destinations) -> Layout | None:
    """For a fixed order, or where memory is well spent: in a backward, and on experts' sums."""
    if not problem.epilogue_dtype.is_floating_point:  # integers commute
        return None
    dtype = target.out.dtype if target.is_gradient else problem.epilogue_dtype  # as autograd does
    may_hold = target.is_gradient or (problem.row_groups and problem.epilogue.a_scale)
    if not target.in_order and not (may_hold and cost_model.materializing_pays(problem, dtype.itemsize)):
        return None
    return Layout(dtype, problem.m, problem.n, (), problem.n, 1, indexed_rows=problem.row_groups > 0)


def _wide_sums(problem: Problem, target: Destinations) -> Layout | None:
    """Unless the result can hold them."""
    out, dtype = target.out, problem.epilogue_dtype
    if out.dtype in (dtype, torch.float64):
        return None
    return Layout(dtype, out.rows, out.columns, (), out.columns, 1)


def gemm_problem(problem: Problem, target: Destinations) -> Problem | None:
    """What the loop runs. `problem` is written as if no destination were hit twice."""
    if not (problem.m and problem.n and all(problem.batch)):
        return None
    if not target.repeats:
        return problem
    out, problem = problem.out, problem._replace(terms=problem.epilogue._replace(c=None))
    if product := _held_product(problem, target):
        indices = problem.indices._replace(out_rows=None, out_columns=None)
        out = product._replace(batch_strides=out.batch_strides)
        return problem._replace(out=out, indices=indices)
    if sums := _wide_sums(problem, target):
        out = out._replace(
            dtype=sums.dtype, row_stride=sums.row_stride, column_stride=1, base_aligned=True
        )
    return problem._replace(out=out, atomic_add=True)


def _after_filling(problem: Problem, target: Destinations, multiply: Runner | None) -> Runner:
    scatters = any(problem.indices[-2:])
    # Before a loop adds, what it hits must hold `beta * c`, where a miss may differ from that.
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


def _through(buffer: Layout, cleared: bool, multiply: Runner, finish: finalize.Settler) -> Runner:
    def run(arguments: Arguments) -> None:
        allocate = arguments.out.new_zeros if cleared else arguments.out.new_empty
        written = allocate((buffer.rows, buffer.columns), dtype=buffer.dtype)
        multiply(arguments._replace(out=written))
        finish(arguments, written)

    return run


def prepare(problem: Problem, target: Destinations, multiply: Runner) -> Runner:
    """`multiply` runs `gemm_problem`."""
    if not gemm_problem(problem, target):
        return _after_filling(problem, target, None)
    if target.repeats and (product := _held_product(problem, target)):
        if target.in_order:
            sort = sorting.stable_hits(problem, target.out.rows, target.out.columns)
        else:
            sort = sorting.unordered_hits(problem)
        picked = product._replace(indexed_rows=True, indexed_columns=problem.out.indexed_columns)
        finish = finalize.prepare(problem, target, hits=True, sums=picked, sort=sort)
        return _through(product, False, multiply, finish)
    if target.repeats and (sums := _wide_sums(problem, target)):
        return _through(
            sums, True, multiply, finalize.prepare(problem, target, hits=True, sums=sums)
        )
    return _after_filling(problem, target, multiply)
