"""Gradients through quantized operands: those of the floats that they stand for, and the chain."""

from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.nn.functional as F

from tritongemm.core.dtypes import FLOAT8_DTYPES
from tritongemm.formats.tensor import plain
from tritongemm.ops.common import unfused
from tritongemm.ops.common.autograd import Gradients, Recorded

Tensor = torch.Tensor
Shape = tuple[int, ...]

_TERMS = {"a": ("a_scale", "a_zero"), "b": ("b_scale", "b_zero")}


class Operand:
    """A call's "a" or "b" as `[..., K, M or N]`, with those of its terms that are in `names`."""

    def __init__(self, call: Recorded, name: str, names: Collection[str]) -> None:
        self._call, self._name = call, name
        self.scale, self.zero = (
            x if x in names and x in call.described else "" for x in _TERMS[name]
        )
        is_grouped = name == "b" or call.described["a"].dtype in FLOAT8_DTYPES
        self._group_size = call.options.group_size if is_grouped else None

    def _matrices(self, name: str) -> Shape:
        """A tensor's shape with the axes that it leaves out, before any transposition."""
        shape = tuple(self._call.described[name].shape)
        is_vector = name == "b" or (name == "a_scale" and not self._group_size)
        if len(shape) == 1 and is_vector:
            return *shape, 1
        if len(shape) == 2 and name in _TERMS["b"] and "offsets" in self._call.described:
            return shape[0], 1, shape[1]
        return (1, 1, *shape)[-max(2, len(shape)) :]

    def _turned(self, x: Tensor) -> Tensor:
        return x.mT if self._name == "a" else x

    def _value(self, name: str) -> Any:
        x = self._call.values.get(name)
        return None if x is None else self._turned(plain(x).reshape(self._matrices(name)))

    def _as_given(self, name: str, x: Tensor) -> Tensor:
        """Sums a value for each element of the operand into the shape of this tensor."""
        x, shape, size = self._turned(x), self._matrices(name), self._group_size or 0
        for axis in (-2, -1) if size else ():
            if x.shape[axis] != shape[axis]:
                padded = F.pad(x, (0, 0) * (-1 - axis) + (0, -x.shape[axis] % size))
                x = padded.unflatten(axis, (-1, size)).sum(axis)
        return x.sum_to_size(shape).reshape(self._call.described[name].shape)

    def floats(self, dtype: torch.dtype) -> Tensor | None:
        """In the operand's own shape. None if backward does not need it."""
        if (values := self._value(self._name)) is None:
            return None
        terms = self._value(self.scale), self._value(self.zero), self._group_size
        found = unfused.dequantized(values, unfused.widened(dtype), *terms).to(dtype)
        return self._turned(found).reshape(self._call.described[self._name].shape)

    def chain(self, of_floats: Tensor, wanted: Collection[str]) -> Gradients:
        """The gradients of the values and of the terms, from that of `floats`."""
        wide, grads = unfused.widened(of_floats.dtype), {}
        grad = self._turned(of_floats.reshape(self._matrices(self._name)))
        if self.scale in wanted:
            values, zero = self._value(self._name), self._value(self.zero)
            unscaled = unfused.dequantized(values, wide, None, zero, self._group_size)
            grads[self.scale] = self._as_given(self.scale, grad * unscaled)
        for name, sign in ((self._name, 1), (self.zero, -1)):
            if name in wanted:
                scaled = unfused.dequantized(
                    grad, wide, self._value(self.scale), None, self._group_size
                )
                grads[name] = self._as_given(name, sign * scaled)
        return grads


def through_floats(
    gradients: Callable[[Recorded, Tensor, Collection[str]], Gradients], call: Recorded,
    grad: Tensor, wanted: Collection[str], terms: Collection[str], dtype: torch.dtype,
) -> Gradients:  # fmt: skip
    """`gradients` of the same call on both operands as `dtype`, with `terms` applied to them."""
    operands = {name: Operand(call, name, terms) for name in _TERMS}
    needed = {name for name, x in operands.items() if {name, x.scale, x.zero} & set(wanted)}
    described = {name: x for name, x in call.described.items() if name not in terms}
    on_floats = call._replace(
        options=call.options._replace(group_size=None, precision=None),
        values=call.values
        | dict.fromkeys(terms)
        | {name: x.floats(dtype) for name, x in operands.items()},
        described=described | {name: described[name]._replace(dtype=dtype) for name in operands},
    )
    grads = gradients(on_floats, grad, set(wanted) - set(terms) | needed)
    for name in needed:
        grads |= operands[name].chain(grads[name], wanted)
    return grads


def float_type(result: torch.dtype) -> torch.dtype:
    """For `through_floats`. Float16 would flush the values of small scales."""
    return result if result == torch.bfloat16 else unfused.widened(result)
