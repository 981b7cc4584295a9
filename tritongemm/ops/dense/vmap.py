"""`vmap` over `gemm`: the mapped axis becomes the first batch axis of one product."""

from collections.abc import Mapping
from typing import Any

import torch

from tritongemm.formats.tensor import PackedTensor
from tritongemm.ops.common.autograd import Multiply
from tritongemm.ops.dense.axes import has_groups_of_a, name_axes, with_batch
from tritongemm.ops.dense.plan import INPUTS, Options, Tensors


def over_axis(
    multiply: Multiply, tensors: Tensors, options: Options, axes: Mapping[str, int | None]
) -> torch.Tensor:
    """`axes` has each input's mapped axis, or None. The result's is its first."""
    inputs = {name: getattr(tensors, name) for name in INPUTS}
    mapped: dict[str, Any] = {}
    for name in INPUTS:
        axis = axes[name]
        if isinstance(inputs[name], PackedTensor) and (axis is not None or inputs[name].ndim == 1):
            raise ValueError(f"{name} is packed; under vmap it must be a matrix that is not mapped")
        if axis is not None:
            mapped[name] = inputs[name].movedim(axis, 0)
            inputs[name] = mapped[name].new_empty(mapped[name].shape[1:], device="meta")
    named = name_axes(Tensors(**inputs), options)
    batch = sum(isinstance(axis, int) for axis in named["out"])
    matrix_axes: dict[str, Any] = {"a": "mk", "b": "kn"}
    if has_groups_of_a(tensors, options):
        matrix_axes["a_scale"] = "m", "group"

    def laid_out(name: str, x: Any) -> Any:
        """With every axis of a batch of matrices, so that no 1-D rule applies."""
        if x is None or (name not in mapped and name != "c" and len(x.shape) > 1):
            return x
        axes = with_batch(batch, *matrix_axes.get(name, "mn"))
        index = [slice(None) if axis in named[name] else None for axis in axes]
        return mapped[name][:, *index] if name in mapped else x[*index]

    laid = {name: laid_out(name, x) for name, x in inputs.items()}
    if "a" not in mapped and "b" not in mapped:  # a term may not enlarge the result
        count, a = next(iter(mapped.values())).shape[0], laid["a"]
        laid["a"] = a.expand(count, *[1] * (batch + 2 - a.ndim), *a.shape)
    result = multiply(Tensors(**laid), options)
    return result.squeeze([at for at, axis in ((-2, "m"), (-1, "n")) if axis not in named["out"]])
