"""Copies of tensors whose dtype, or lazy negation, the kernels cannot read or write."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from tritongemm.core.hardware import INTERPRETED, INTERPRETER, Gpu
from tritongemm.core.minifloats import MINIFLOATS
from tritongemm.ops.common.tensor_info import TensorInfo


def without_repeats(tensor: torch.Tensor, end: int | None = None) -> torch.Tensor:
    """A view in which each broadcast axis before `end` has one entry."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride()[:end])]


class Staging(NamedTuple):
    interpreted: bool
    decoded: Collection[str]  # the arguments whose float8 the kernels read themselves

    @classmethod
    def on(cls, gpu: Gpu | None, decoded: Collection[str] = ()) -> "Staging":
        return cls(gpu == INTERPRETER if gpu else INTERPRETED, decoded)

    def dtype(self, dtype: torch.dtype, name: str = "") -> torch.dtype:
        """The type that kernels see: float32 for float8, and for bfloat16 in the interpreter.

        The interpreter miscomputes bfloat16.
        """
        if name in self.decoded and dtype in MINIFLOATS:
            return dtype
        float8 = dtype.is_floating_point and dtype.itemsize == 1
        return torch.float32 if float8 or (self.interpreted and dtype == torch.bfloat16) else dtype

    def precision(self, operands: Any, asked: str | None) -> str | None:
        widened = self.interpreted and operands == torch.bfloat16
        return "tf32" if widened else asked  # which holds every bfloat16 exactly

    def needed_by(self, tensors: Mapping[str, TensorInfo]) -> list[str]:
        return [
            name for name, x in tensors.items() if x.negated or x.dtype != self.dtype(x.dtype, name)
        ]

    def readable(self, tensor: Any, name: str = "") -> Any:
        """A copy that kernels can load, and that stays broadcast. Anything but a tensor passes
        through.
        """
        if not isinstance(tensor, torch.Tensor):
            return tensor
        distinct = without_repeats(tensor)
        return distinct.resolve_neg().to(self.dtype(tensor.dtype, name)).expand(tensor.shape)

    def all_readable(self, tensors: Any) -> Any:
        """`readable` for each of a call's tensors."""
        return tensors._make(map(self.readable, tensors, tensors._fields))
