"""Lists the steps of a problem's epilogue, and binds their inputs for a kernel."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import triton.language as tl

from tritongemm.core.bundles import maker
from tritongemm.core.layout import Layout
from tritongemm.core.problem import Arguments, Derivative, Problem
from tritongemm.device.epilogue import backward, steps
from tritongemm.device.epilogue.activation import activation_traits
from tritongemm.device.epilogue.apply import Epilogue, EpilogueTraits, Step
from tritongemm.device.epilogue.binary_metrics import key_of
from tritongemm.device.epilogue.steps import GatheredScale, RowSums
from tritongemm.device.traits import constant
from tritongemm.kernels.common.binding import (
    bind_im2col,
    bind_index,
    bind_once,
    bind_optional,
    bind_view,
    triton_dtype,
)

Reader = Callable[[Arguments], Any]  # gives a step's run-time inputs
BoundStep = tuple[Step, Reader | None]


def _tensor_step(problem: Problem, name: str, apply: Any, prefetch: Any) -> Iterator[BoundStep]:
    """A step that reads the field `name` of `EpilogueInputs`, if the problem has that."""
    if layout := getattr(problem.epilogue, name):
        if not layout.column_stride:  # in vectors, it would need a kernel for each alignment of M
            layout = layout._replace(indexed_rows=True)
        if problem.has_unaligned_halves:
            layout = layout._replace(indexed_columns=True)
        bind, tensor_of = (
            bind_view(layout, broadcast=name != "pre_activation"),
            operator.attrgetter(f"epilogue.{name}"),
        )
        yield Step(apply=apply, prefetch=prefetch), lambda arguments: bind(tensor_of(arguments))


def _scale_step(problem: Problem, operand: str) -> Iterator[BoundStep]:
    """The scale of the operand "a" or "b", which follows any index of that."""
    name, of_a = f"{operand}_scale", operand == "a"
    layout, index = getattr(problem.epilogue, name), getattr(problem.indices, operand)
    if not (layout and index and (layout.row_stride if of_a else layout.column_stride)):
        yield from _tensor_step(problem, name, steps.multiply_by_vector, steps.prefetch_vector)
        return
    bind = bind_view(layout._replace(indexed_rows=True, indexed_columns=True), broadcast=True)
    bind_lines, side = bind_index(index), tl.constexpr(of_a)

    def read(call: Arguments) -> GatheredScale:
        scale, lines = getattr(call.epilogue, name), getattr(call.indices, operand)
        return GatheredScale(bind(scale), bind_lines(lines), side)

    yield Step(apply=steps.multiply_by_gathered, prefetch=steps.prefetch_gathered), read


def _row_sums(problem: Problem) -> Reader:
    bind_a, bind_b = (bind_optional(x and bind_view(x, broadcast=True)) for x in problem.sums)
    a, b = problem.a.integer_type, problem.b.integer_type
    k = 0 if problem.conv else problem.k  # a convolution's patch sums include the constant
    encoding = (a.step * b.step, a.min, b.min, -k * a.min * b.min)
    # Scores do not use the encoding, and as constexprs it takes no kernel parameters.
    both_steps, a_min, b_min, shift = map(tl.constexpr if problem.metric else int, encoding)
    per_tap = tl.constexpr(problem.conv is not None)
    return lambda call: RowSums(
        bind_a(call.a.sums), bind_b(call.b.sums), both_steps, a_min, b_min, shift, per_tap
    )


def _needs_activation(problem: Problem) -> bool:
    """A cast to an unsigned type is a ReLU already, unless an average comes between."""
    out, averages = problem.out, problem.conv and problem.conv.pool == "avg"
    unsigned = not (out.packing.dtype.signed if out.packing else out.dtype.is_signed)
    return not (problem.activation == "relu" and unsigned and not averages)


def _derivative(problem: Problem, derivative: Derivative) -> BoundStep:
    tensors_of = operator.attrgetter(
        "pre_activation", "pre_activation_grad", "row_weights", "row_dots"
    )
    pre, pre_grad, weights, dots = (
        x._replace(batch_strides=()) for x in tensors_of(problem.epilogue)
    )
    binders = (
        *(bind_view(halves_apart(each, derivative.gated)) for each in (pre, pre_grad)),
        bind_view(weights._replace(indexed_rows=True), broadcast=True),
        bind_view(dots._replace(indexed_rows=True, indexed_columns=True)),
    )
    run, gated = tl.constexpr(1 if problem.n % 4 else 4), constant(derivative.gated)

    def read(arguments: Arguments) -> backward.BackwardInputs:
        views = (bind(x) for bind, x in zip(binders, tensors_of(arguments.epilogue), strict=True))
        return backward.BackwardInputs._make((*views, problem.n, run, gated))

    option = activation_traits(*derivative)
    return Step(apply=backward.through_activation, option=option), read


def halves_apart(layout: Layout, gated: str | None) -> Layout:
    """A pre-activation's layout, with no vectors that would run from one half into the next."""
    is_unaligned = gated == "halves" and layout.columns // 2 % layout.vector
    return layout._replace(indexed_columns=True) if is_unaligned else layout


def _activation(problem: Problem) -> Iterator[BoundStep]:
    yield from _tensor_step(problem, "pre_activation", steps.keep_for_backward, None)
    if problem.gated or (problem.activation and _needs_activation(problem)):
        option = activation_traits(problem.activation, problem.gated)
        half = (lambda _: problem.n // 2) if problem.in_halves else None
        yield Step(apply=steps.apply_activation, option=option), half


def _steps(problem: Problem) -> Iterator[BoundStep]:
    """The steps in their order, each with the reader of any run-time inputs."""
    if any(problem.sums):
        of_metric = steps.compare_scores if problem.out.packing else steps.score_bits
        apply = of_metric if problem.metric else steps.codes_to_values
        step = Step(apply=apply, prefetch=steps.prefetch_sums, option=problem.metric)
        yield step, _row_sums(problem)
    yield Step(apply=steps.convert, option=triton_dtype(problem.epilogue_dtype)), None
    if problem.has_alpha:
        yield Step(apply=steps.multiply_by_alpha), None
    yield from _scale_step(problem, "a")
    yield from _scale_step(problem, "b")
    yield from _tensor_step(problem, "bias", steps.add_vector, steps.prefetch_vector)
    if not problem.adds_c_last:
        yield from _tensor_step(problem, "c", steps.add_beta_c, None)
    if problem.derivative:
        yield _derivative(problem, problem.derivative)
    else:
        yield from _activation(problem)
        yield from _tensor_step(
            problem, "row_weights", steps.multiply_by_vector, steps.prefetch_vector
        )
    if problem.adds_c_last:
        yield from _tensor_step(problem, "c", steps.add_beta_c, None)
    if problem.conv and problem.conv.pool:
        yield Step(apply=steps.pool_2x2, option=problem.conv.pool), None
    if problem.best_of:
        yield Step(apply=steps.elementwise, option=key_of), None
    elif problem.modular:
        yield Step(apply=steps.reduce_by_modulus), None
    elif problem.out.packing:
        yield Step(apply=steps.cast_result_to_packed, option=problem.out.packing), None
    else:
        yield Step(apply=steps.cast_result, option=triton_dtype(problem.out.dtype)), None


def bind_epilogue(problem: Problem) -> Callable[[Arguments], Epilogue]:
    listed, readers = zip(*_steps(problem), strict=True)
    traits = EpilogueTraits(
        steps=listed,
        count=len(listed),
        dtype=triton_dtype(problem.epilogue_dtype),
        out_dtype=triton_dtype(problem.out.dtype),
        packing=problem.out.packing,
        atomic_add=problem.atomic_add,
        keeps_best=problem.best_of > 0,
        gated=problem.gated,
        gate_step=[x.apply for x in listed].index(steps.apply_activation) if problem.gated else 0,
        pooled=bool(problem.conv and problem.conv.pool),
        fill=problem.triangle and problem.triangle.fill,
        skew=bool(problem.triangle and problem.triangle.skew),
    )
    scattered = problem.indices.out_rows, problem.indices.out_columns
    bind_rows, bind_columns = (index and bind_index(index) for index in scattered)
    im2col = problem.conv and bind_im2col(problem.conv)
    make, fixed, nothing = maker(Epilogue), constant(traits), tl.constexpr(0)

    def bind(arguments: Arguments) -> Epilogue:
        inputs = tuple([read(arguments) if read else nothing for read in readers])
        rows = bind_rows and bind_rows(arguments.indices.out_rows)
        columns = bind_columns and bind_columns(arguments.indices.out_columns)
        return make((inputs, rows, columns, im2col, fixed))

    return bind if any(readers) or any(scattered) else bind_once(bind)
