"""A whole scattered product: the loop, and what must come before or after it.

| destinations              | before the loop       | the loop            | after it             |
|---------------------------|-----------------------|---------------------|----------------------|
| each hit once             | fill those it misses  | stores              |                      |
| repeated, a wide result   | fill, and `beta * c`  | adds to the result  |                      |
| repeated, a narrow result | clear wide sums       | adds to the sums    | add `beta * c`, cast |
| repeated, in order        |                       | stores the product  | sort and sum, too    |
"""

import torch

from tritongemm.kernels import ordered_sum, settle
from tritongemm.kernels.settle import Target
from tritongemm.problem import Arguments, Layout, Problem, Runner


def _in_order(problem: Problem, target: Target) -> bool:
    return target.in_order and problem.epilogue_dtype.is_floating_point  # integers commute


def _wide(problem: Problem, target: Target) -> Layout | None:
    """The buffer for the sums, unless the result can hold them."""
    out, dtype = target.out, problem.epilogue_dtype
    if out.dtype in (dtype, torch.float64) and not _in_order(problem, target):
        return None
    return Layout(dtype, out.rows, out.columns, (), out.columns, 1)


def loop_problem(problem: Problem, target: Target) -> Problem | None:
    """What the loop runs. `problem` is written as if no destination were hit twice."""
    if not (problem.m and problem.n and all(problem.batch)):
        return None
    if not target.repeats:
        return problem
    out, lookups = problem.out, problem.lookups
    if sums := _wide(problem, target):
        out = out._replace(
            dtype=sums.dtype, row_stride=sums.row_stride, column_stride=1, base_aligned=True
        )
    if in_order := _in_order(problem, target):
        lookups = lookups._replace(out_rows=None, out_columns=None)
        picked = problem.row_groups > 0
        out = out._replace(row_stride=problem.n, picked_rows=picked, picked_columns=False)
    terms = problem.terms._replace(c=None)
    return problem._replace(out=out, terms=terms, lookups=lookups, adds=not in_order)


def _after_filling(problem: Problem, target: Target, multiply: Runner | None) -> Runner:
    scatters = any(problem.lookups[-2:])
    # Before a loop adds, what it hits must hold `beta * c`, where a miss may differ from that.
    starts_as_miss = target.unit_beta if target.c else not target.keeps
    hits = bool(multiply and target.repeats and not starts_as_miss)
    has_misses = scatters or problem.row_groups or not multiply
    if not hits and (target.keeps or not has_misses):
        return multiply or (lambda _: None)
    fill = settle.prepare(problem, target, hits=hits, tail=bool(multiply) and not scatters)

    def run(arguments: Arguments) -> None:
        fill(arguments, None)
        if multiply:
            multiply(arguments)

    return run


def prepare(problem: Problem, target: Target, multiply: Runner) -> Runner:
    """`multiply` runs `loop_problem`."""
    if not (inner := loop_problem(problem, target)):
        return _after_filling(problem, target, None)
    if not target.repeats or not (wide := _wide(problem, target)):
        return _after_filling(problem, target, multiply)

    finish = settle.prepare(problem, target, hits=True, sums=wide)
    sum_in_order = None if inner.adds else ordered_sum.prepare(problem, inner.out, wide)

    def run(arguments: Arguments) -> None:
        out, shape = arguments.out, (wide.rows, wide.columns)
        if sum_in_order:  # the loop leaves the rows past the last offset as they are
            allocate = out.new_zeros if problem.row_groups else out.new_empty
            product = allocate((problem.m, problem.n), dtype=wide.dtype)
            multiply(arguments._replace(out=product))
            sums = out.new_empty(shape, dtype=wide.dtype)
            sum_in_order(product, sums, arguments.lookups[-2:])
        else:
            sums = out.new_zeros(shape, dtype=wide.dtype)
            multiply(arguments._replace(out=sums))
        finish(arguments, sums)

    return run
