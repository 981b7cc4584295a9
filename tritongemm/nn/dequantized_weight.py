"""`QuantLinear.weight`, for the modules that read their layers' weights."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

Tensor = torch.Tensor


def refuse_write() -> NoReturn:
    raise TypeError(
        "a QuantLinear's weight is decoded from integers, and cannot be written; change the float "
        "layer before quantizing it, or use load_state_dict"
    )


def _written(func: Any, args: Any, kwargs: Any) -> list[Any]:
    schema = func._schema.arguments
    given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
    return tree_leaves(
        [given.get(x.name) for x in schema if x.alias_info and x.alias_info.is_write]
    )


class DequantizedWeight(Tensor):
    """A read-only tensor that decodes its values when they are used.

    Most owners ask only for its dtype or its device, which then costs nothing.
    """

    decode: Callable[[], Tensor]

    @staticmethod
    def __new__(
        cls: Any, decode: Callable[[], Tensor], like: Tensor, shape: Any, strides: Any = None
    ) -> "DecodedWeight":
        weight = Tensor._make_wrapper_subclass(
            cls, shape, strides, dtype=like.dtype, device=like.device
        )
        weight.decode = decode
        return weight

    # Having this method also keeps torch's fused transformer layer from bypassing our kernels.
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.data.__set__ and isinstance(args[0], cls):  # type: ignore[attr-defined]
            refuse_write()
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__repr__, Tensor.__deepcopy__):
            args = (args[0].decode(), *args[1:])
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if any(isinstance(x, cls) for x in _written(func, args, kwargs or {})):
            refuse_write()
        args, kwargs = tree_map_only(cls, lambda x: x.decode(), (args, kwargs or {}))
        result = func(*args, **kwargs)
        # A write through a view would be lost as well.
        return tree_map_only(Tensor, _read_only, result) if func.is_view else result


def _read_only(view: Tensor) -> DequantizedWeight:
    return DequantizedWeight(functools.partial(Tensor.detach, view), view, view.shape, view.stride())
