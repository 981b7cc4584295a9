"""A kernel's arguments, as Triton takes them to compile, and as the GPU takes them to run."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import triton

from tritongemm.core import symbolic
from tritongemm.core.hardware import INTERPRETED
from tritongemm.runtime.driver import Kind

# Turns a tensor into a kernel argument: a `Descriptor`, None, or a tuple that starts with it.
Binder = Callable[[Any], Any]


@dataclasses.dataclass(slots=True)
class Reinterpreted:
    """A tensor's memory, as elements of another type."""

    base: Any
    dtype: Any


@dataclasses.dataclass(slots=True)
class Descriptor:
    """A TMA descriptor of three axes. Triton's own class checks too much to make at each call."""

    base: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block: tuple[int, ...]  # that the kernel is compiled for
    box: tuple[int, ...]  # that TMA moves, if it is not the block
    tf32: bool  # TMA rounds what it loads
    triton_type: type
    more: tuple[Any, ...]  # the rest of that type's arguments


def for_triton(arguments: tuple[Any, ...], value_of: Callable[[Any], Any]) -> tuple[Any, ...]:
    """With Triton's own types, and `value_of` applied to every other leaf."""

    def convert(x: Any) -> Any:
        if type(x) is Reinterpreted:
            if INTERPRETED:
                return triton.reinterpret(value_of(x.base), x.dtype)
            return _Pointer(x.dtype, x.base.data_ptr())
        if type(x) is Descriptor:
            sizes = (list(map(value_of, each)) for each in (x.shape, x.strides, x.block))
            return x.triton_type(convert(x.base), *sizes, *x.more)
        return value_of(x)

    return symbolic.map_tuples(convert, arguments)


@dataclasses.dataclass
class _Pointer:
    """All that compiling needs to know of a tensor."""

    dtype: Any
    address: int

    def data_ptr(self) -> int:
        return self.address


def tensor_of(pointer: Any) -> Any:
    return pointer.base if type(pointer) is Reinterpreted else pointer


class Flat(NamedTuple):
    """The arguments that reach the GPU."""

    kinds: list[Kind]  # of all the kernel's parameters
    others: list[tuple[Kind, Any]]  # every tensor, descriptor and float
    integers: list[Any]


def _run_time_leaves(types: Sequence[Any], arguments: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    for name, argument in zip(types, arguments, strict=True):
        if type(name) is not str:
            yield from _run_time_leaves(name, argument)
        elif name != "constexpr":
            yield name, argument


def flatten(types: Sequence[Any], arguments: Sequence[Any]) -> Flat:
    """`types` is `Specialization.types`."""
    flat = kinds, others, integers = Flat([], [], [])
    for name, argument in _run_time_leaves(types, arguments):
        if name[0] in "iu":
            kinds.append(Kind.INTEGER)
            integers.append(argument)
        elif type(argument) is Descriptor:  # Triton passes its sizes and strides too
            sizes = (*argument.shape, *argument.strides)
            kinds += [Kind.TENSOR_MAP, *[Kind.INTEGER] * len(sizes)]
            others.append((Kind.TENSOR_MAP, argument))
            integers += sizes
        else:
            kinds.append(kind := Kind.POINTER if name[0] == "*" else {"fp64": Kind.FLOAT64}[name])
            others.append((kind, tensor_of(argument)))
    return flat
