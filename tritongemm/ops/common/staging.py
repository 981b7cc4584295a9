"""Copies of the tensors that kernels cannot read or write as they are."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from tritongemm.core.hardware import INTERPRETED, INTERPRETER, Gpu
from tritongemm.ops.common.tensor_info import TensorInfo


def without_repeats(tensor: torch.Tensor, end: int | None = None) -> torch.Tensor:
    """A view in which each broadcast axis before `end` has one entry."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride()[:end])]


class Staging(NamedTuple):
    interpreted: bool

    @classmethod
    def on(cls, gpu: Gpu | None) -> "Staging":
        return cls(gpu == INTERPRETER if gpu else INTERPRETED)

    def dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Kernels see float8 as float32. So does the interpreter bfloat16, which it miscomputes."""
        float8 = dtype.is_floating_point and dtype.itemsize == 1
        return torch.float32 if float8 or (self.interpreted and dtype == torch.bfloat16) else dtype

    def precision(self, operands: Any, asked: str | None) -> str | None:
        widened = self.interpreted and operands == torch.bfloat16
        return "tf32" if widened else asked  # which holds every bfloat16 exactly

    def needed_by(self, tensors: Mapping[str, TensorInfo]) -> list[str]:
        return [name for name, x in tensors.items() if x.negated or x.dtype != self.dtype(x.dtype)]

    def readable(self, tensor: Any) -> Any:
        """All but a plain tensor passes through. What is broadcast stays so."""
        if not isinstance(tensor, torch.Tensor):
            return tensor
        distinct = without_repeats(tensor)
        return distinct.resolve_neg().to(self.dtype(tensor.dtype)).expand(tensor.shape)
