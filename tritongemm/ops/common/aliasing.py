"""Decides exactly whether `out` shares elements with itself or with an input."""

import types
from typing import Any

import numpy as np

from tritongemm.formats.tensor import PackedTensor, content_of, data_and_sums
from tritongemm.ops.common.tensor_info import TensorInfo, describe


def _stand_in(tensor: TensorInfo, address: int) -> np.ndarray:
    """An array at the tensor's addresses, for numpy's overlap solver. It is never read."""
    size = tensor.dtype.itemsize
    interface = {
        "version": 3,
        "data": (address, True),
        "typestr": f"|V{size}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * size for stride in tensor.strides),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def span_bytes(tensor: TensorInfo) -> int:
    """From the first byte to just past the last."""
    if 0 in tensor.shape:
        return 0
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.strides, strict=True))
    return (last + 1) * tensor.dtype.itemsize


def _check_distinct_elements(out: TensorInfo) -> None:
    if not span_bytes(out):
        return
    # Two indices of one element first differ along some axis; shift the lower one to 0 there.
    rest = _stand_in(out, address=4096)
    for _ in out.shape:
        if np.shares_memory(rest[:1], rest[1:]):
            raise ValueError(
                f"out has shape {list(out.shape)} and strides {list(out.strides)}, so some of its "
                "elements share memory; pass a tensor whose elements are distinct"
            )
        rest = rest[0, ...]


class OutGuard:
    """Checks each call's `out` against its inputs. Making one checks `out` against itself."""

    def __init__(self, tensors: Any, c_is_laid_as_out: bool) -> None:
        inputs = {
            name: describe(name, data_and_sums(x)[0])
            for name, x in tensors._asdict().items()
            if x is not None
        }
        out = inputs.pop("out")
        _check_distinct_elements(out)
        self._out, self._out_span, self._c_may_be_out = out, span_bytes(out), c_is_laid_as_out
        self._inputs = [(name, info, span_bytes(info)) for name, info in inputs.items()]

    def check(self, tensors: Any) -> None:
        start = tensors.out.data_ptr()
        for name, info, span in self._inputs:
            data = getattr(tensors, name)
            if type(data) is PackedTensor:
                data = content_of(data).words
            gap = data.data_ptr() - start
            in_place = gap == 0 and name == "c" and self._c_may_be_out
            near = -span < gap < self._out_span and not in_place
            if near and np.shares_memory(_stand_in(info, start + gap), _stand_in(self._out, start)):
                raise ValueError(
                    f"out shares memory with {name}; it may only be c itself, or apart from every "
                    "input"
                )
