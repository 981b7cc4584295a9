"""`QuantLinear.weight`, for the modules that read their layers' weights."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from tritongemm.runtime.torch_internals import (
    without_subclass_overrides,
    wrapper_subclass,
    written_arguments,
)
from tritongemm.runtime.trees import leaves, map_leaves

Tensor = torch.Tensor


def refuse_write() -> NoReturn:
    raise TypeError(
        "a QuantLinear's weight is computed from quantized values, and cannot be written; change "
        "the float layer before quantizing it, or use load_state_dict"
    )


class DequantizedWeight(Tensor):
    """A read-only tensor that dequantizes its values when they are used.

    Most owners ask only for its dtype or its device, which then costs nothing.
    """

    compute: Callable[[], Tensor]

    @staticmethod
    def __new__(
        cls: Any, compute: Callable[[], Tensor], like: Tensor, shape: Any, strides: Any = None
    ) -> "DequantizedWeight":
        weight = wrapper_subclass(cls, like, shape, strides)
        weight.compute = compute
        return weight

    # Having this method also keeps torch's fused transformer layer from bypassing our kernels.
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.data.__set__ and isinstance(args[0], cls):  # type: ignore[attr-defined]
            refuse_write()
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__repr__, Tensor.__deepcopy__):
            args = (args[0].compute(), *args[1:])
        with without_subclass_overrides():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if any(isinstance(x, cls) for x in leaves(written_arguments(func, args, kwargs or {}))):
            refuse_write()
        args, kwargs = map_leaves(cls, lambda x: x.compute(), (args, kwargs or {}))
        result = func(*args, **kwargs)
        # A write through a view would be lost as well.
        return map_leaves(Tensor, _read_only, result) if func.is_view else result


def _read_only(view: Tensor) -> DequantizedWeight:
    return DequantizedWeight(
        functools.partial(Tensor.detach, view), view, view.shape, view.stride()
    )
