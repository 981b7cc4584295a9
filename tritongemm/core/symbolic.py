"""Symbolic sizes, so that one plan serves calls of many sizes.

Planning code runs once with a `Size` in place of each int. Its arithmetic goes on a tape, and so
does the outcome of every comparison, as a guard. For another call the tape is evaluated on that
call's sizes. If all guards hold, planning would have taken the same branches, and passed the same
checks.

A `Size` is no int, so nothing can read its value unseen. Whatever needs a real int, such as
`range`, a hash or a string, specialises the plan on that value. That is always right, and only
makes the plan serve fewer calls.
"""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")
Function = Callable[..., Any]
Expression = tuple[Any, ...]  # (function, *operands), (_INPUT, position) or (_CONSTANT, value)

_INPUT, _CONSTANT = "input", "constant"
_active: ContextVar["Tape | None"] = ContextVar("tape", default=None)


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """`operator.itemgetter`, which gives a tuple for any count of positions."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    if not positions:
        return lambda _: ()
    (at,) = positions
    return lambda values: (values[at],)


class Tape:
    """Records one run of planning. `values` has the inputs, and then each constant and result."""

    def __init__(self, inputs: Sequence[int]) -> None:
        self.values: list[Any] = list(inputs)
        self.inputs = {value: Size(self, at, value) for at, value in enumerate(inputs)}
        self.buckets: dict[int, None] = {}  # the positions of `bucket`'s results
        self._steps: dict[tuple[Function, int, int | None], int] = {}
        self._constants: dict[tuple[float, type], int] = {}
        self._guards: dict[int, None] = {}

    def position(self, size: Any) -> int:
        """Where `values` has this size or int."""
        if type(size) is Size:
            if size.tape is not self:
                raise RuntimeError("a symbolic size has outlived the plan that it was made for")
            return size.at
        if (key := (size, type(size))) not in self._constants:
            self._constants[key] = len(self.values)
            self.values.append(size)
        return self._constants[key]

    def record(self, function: Function, left: Any, right: Any = None) -> int:
        """The position of the function's result. Equal steps are recorded once."""
        i, j, values = (
            self.position(left),
            None if right is None else self.position(right),
            self.values,
        )
        if (at := self._steps.get((function, i, j))) is None:
            values.append(function(values[i]) if j is None else function(values[i], values[j]))
            at = self._steps[function, i, j] = len(values) - 1
        return at

    def guard(self, at: int) -> Any:
        """The value at this position, which every call that shares the plan must then have."""
        self._guards[at] = None
        return self.values[at]

    def bucket_expressions(self) -> tuple[Expression, ...]:
        steps = {at: step for step, at in self._steps.items()}

        def expression(at: int) -> Expression:
            if at not in steps:
                return (_INPUT, at) if at < len(self.inputs) else (_CONSTANT, self.values[at])
            function, *operands = steps[at]
            return function, *[expression(each) for each in operands if each is not None]

        return tuple(map(expression, self.buckets))

    def evaluator(self) -> Callable[[Sequence[int]], list[Any] | None]:
        """Gives a function from other inputs to their `values`, or to None if a guard fails."""
        columns = tuple(zip(*self._steps, strict=True)) or ((), (), ())
        results, traced = tuple(self._steps.values()), tuple(self.values[len(self.inputs) :])
        guarded = picker([*self._guards])
        expected = guarded(self.values)

        def evaluate(inputs: Sequence[int]) -> list[Any] | None:
            values = [*inputs, *traced]
            try:
                for function, i, j, at in zip(*columns, results):  # noqa: B905
                    values[at] = (
                        function(values[i]) if j is None else function(values[i], values[j])
                    )
            except ZeroDivisionError:  # in a branch that these sizes would not have taken
                return None
            return values if guarded(values) == expected else None

        return evaluate


def evaluate(expression: Expression, inputs: Sequence[int]) -> int:
    function, *operands = expression
    if function is _INPUT:
        return inputs[operands[0]]
    if function is _CONSTANT:
        return operands[0]
    return function(*[evaluate(each, inputs) for each in operands])


def _arithmetic(function: Function, neutral: int | None, is_reflected: bool = False) -> Function:
    def method(self: "Size", other: Any) -> Any:
        if type(other) is not Size:
            if not isinstance(other, int):
                pair = int(self), other
                return function(*pair[::-1] if is_reflected else pair)
            if other == neutral:
                return self
            if other == 0 and function is operator.mul:
                return 0
        tape = self.tape
        at = (
            tape.record(function, other, self)
            if is_reflected
            else tape.record(function, self, other)
        )
        return Size(tape, at, tape.values[at])

    return method


def _comparison(function: Function) -> Function:
    def method(self: "Size", other: Any) -> Any:
        if not isinstance(other, Size | int | float):
            return NotImplemented
        return self.tape.guard(self.tape.record(function, self, other))

    return method


class Size:
    """An int that a `Tape` follows."""

    __slots__ = ("at", "tape", "value")

    def __init__(self, tape: Tape, at: int, value: int) -> None:
        self.tape, self.at, self.value = tape, at, value

    __add__ = __radd__ = _arithmetic(operator.add, 0)
    __mul__ = __rmul__ = _arithmetic(operator.mul, 1)
    __sub__, __rsub__ = _arithmetic(operator.sub, 0), _arithmetic(operator.sub, None, True)
    __floordiv__ = _arithmetic(operator.floordiv, 1)
    __rfloordiv__ = _arithmetic(operator.floordiv, None, True)
    __mod__, __rmod__ = _arithmetic(operator.mod, None), _arithmetic(operator.mod, None, True)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)

    def __neg__(self) -> int:
        return apply(operator.neg, self)

    def __truediv__(self, other: float) -> float:
        return int(self) / other

    def __rtruediv__(self, other: float) -> float:
        return other / int(self)

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        return self.tape.guard(self.at)

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        return repr(int(self))

    def __format__(self, spec: str) -> str:
        return format(int(self), spec)


@contextlib.contextmanager
def tracing(inputs: Sequence[int]) -> Iterator[Tape]:
    """Within this block, `as_inputs` makes these distinct sizes symbolic."""
    token = _active.set(tape := Tape(inputs))
    try:
        yield tape
    finally:
        _active.reset(token)


def as_inputs(sizes: tuple[int, ...]) -> tuple[Any, ...]:
    """Some of a call's own sizes or strides. Equal ones share a symbol, and 0 and 1 have none."""
    if (tape := _active.get()) is None or not tape.inputs:
        return sizes
    return tuple([tape.inputs[size] if size > 1 else size for size in sizes])


def apply(function: Function, left: Any, right: Any = None) -> Any:
    """A function of one or two sizes, as a single step. Its branches add no guards."""
    if type(left) is Size or type(right) is Size:
        tape = left.tape if type(left) is Size else right.tape
        at = tape.record(function, left, right)
        return Size(tape, at, tape.values[at])
    return function(left) if right is None else function(left, right)


def bucket(function: Callable[[int], int], size: Any) -> int:
    """`function(size)`, as an int that the plan is specialised on, and is found by."""
    if type(rounded := apply(function, size)) is Size:
        rounded.tape.buckets[rounded.at] = None
    return operator.index(rounded)


def gcd(*sizes: int) -> int:
    return functools.reduce(functools.partial(apply, math.gcd), sizes) if sizes else 0


def map_tuples(change: Callable[[Any], Any], nested: Any) -> Any:
    """A copy of nested tuples, named or not, with `change` applied to all else in them."""
    if not isinstance(nested, tuple):
        return change(nested)
    items: Iterable[Any] = [
        map_tuples(change, each) if isinstance(each, tuple) else change(each) for each in nested
    ]
    return tuple.__new__(type(nested), items) if hasattr(nested, "_fields") else tuple(items)


def hint(nested: T) -> T:
    """With the values that the sizes have now, and no guard. Others must be equally well served."""
    return map_tuples(lambda x: x.value if type(x) is Size else x, nested)


def specialized(nested: T) -> T:
    """With the values that the sizes have now, and a guard on each."""
    return map_tuples(lambda x: int(x) if type(x) is Size else x, nested)
