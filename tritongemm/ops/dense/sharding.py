"""The ways in which DTensor may split `gemm` along one axis of a mesh. It picks the cheapest."""

from collections.abc import Iterator
from typing import Any

import torch

from tritongemm.core.dtypes import BYTE_DTYPES
from tritongemm.core.layout import Layout
from tritongemm.core.problem import max_split_length
from tritongemm.ops.common.operation import Operation
from tritongemm.ops.dense.axes import Axis, name_axes, present_inputs
from tritongemm.ops.dense.plan import Options, Tensors

_ADDED = ("bias", "c")


def can_merge_rows(x: Any) -> bool:
    """DTensor in torch 2.11 cannot flatten axes of which an inner one is sharded."""
    inner = range(1, x.ndim - 1)
    return not any(getattr(each, "dim", None) in inner for each in getattr(x, "placements", ()))


def _can_sum_parts(inputs: dict[str, Any], options: Options) -> bool:
    """Whether K may be sharded: the epilogue is linear, and its cast loses nothing in a sum."""
    dtypes = {name: x.tensor_meta.dtype for name, x in inputs.items()}
    # DTensor adds a term once by giving each rank a fraction of it.
    divisible = all(dtypes[name].is_floating_point for name in _ADDED if name in dtypes)
    result = options.out_dtype
    if isinstance(result, torch.dtype) and result.is_floating_point:
        faithful = result.itemsize > 1
    else:
        scaled = dtypes.keys() - {"a", "b"} or options.alpha != 1
        faithful = result is None or (result in (torch.int32, torch.int64) and not scaled)
    if result in (None, torch.int32) and dtypes["a"] in BYTE_DTYPES:
        # The ranks' int32 results would wrap as they are added.
        k = inputs["a"].shape[-1]
        a, b = (Layout.dense(dtypes[name], (), 1, k) for name in ("a", "b"))
        faithful &= not max_split_length(a, b, k)
    return options.activation is options.gated is None and divisible and faithful


def register(operation: Operation) -> None:
    if not torch.distributed.is_available():
        return
    from torch.distributed.tensor import Partial, Replicate, Shard
    from torch.distributed.tensor.experimental import register_sharding

    names = operation.argument_names

    def splits(tensors: Tensors, options: Options) -> Iterator[dict[str, Any]]:
        inputs = present_inputs(tensors)
        axes = name_axes(tensors, options)

        def along(axis: Axis) -> dict[str, Any]:
            """A tensor that is broadcast along it stays whole."""
            places = {name: axes[name].index(axis) for name in inputs if axis in axes[name]}
            return {name: Shard(at) for name, at in places.items() if inputs[name].shape[at] != 1}

        yield {}
        has_blocks = any("block" in each for each in axes.values())
        for at, axis in enumerate(axes["out"]):
            parts_columns = axis == "n" and (options.gated or has_blocks)
            if not parts_columns and (split := along(axis)):
                yield split | {"out": Shard(at)}
        if not options.group_size and _can_sum_parts(inputs, options) and (split := along("k")):
            yield split | dict.fromkeys((*_ADDED, "out"), Partial())

    @register_sharding(operation.operator)
    def placements(*arguments: Any) -> list[tuple[list[Any], list[Any]]]:
        specs = [x if hasattr(x, "placements") else None for x in arguments]
        return [
            (
                [split.get("out", Replicate())],
                [x and split.get(name, Replicate()) for name, x in zip(names, specs, strict=True)],
            )
            for split in splits(*operation.parse(*arguments))
        ]
