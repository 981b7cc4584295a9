"""`TensorInfo`, which describes a tensor for planning, and the checks on kinds and devices."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from tritongemm.core.argument_checks import dense_tensor
from tritongemm.core.hardware import INTERPRETED
from tritongemm.core.layout import VECTOR_BYTES, contiguous_strides
from tritongemm.core.packing import PackedDtype, Packing
from tritongemm.core.symbolic import as_inputs
from tritongemm.formats.tensor import PackedTensor, content_of, is_transposed

Dtype = torch.dtype | PackedDtype
Operand = torch.Tensor | PackedTensor


class TensorInfo(NamedTuple):
    """Everything about a tensor that a plan depends on."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    aligned: bool
    negated: bool
    packing: Packing | None = None  # with one, the dtype and strides are those of its words

    @property
    def value_type(self) -> Dtype:
        return self.packing.dtype if self.packing else self.dtype

    @property
    def mT(self) -> "TensorInfo":
        shape, strides = ((*x[:-2], x[-1], x[-2]) for x in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)

    @classmethod
    def allocated(
        cls, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> "TensorInfo":
        """That of a tensor which the plan allocates."""
        return cls(shape, contiguous_strides(shape), dtype, device, True, False)


def check_tensors(tensors: Mapping[str, Any]) -> None:
    """All that can be checked of a traced call's tensors before it reaches an operator."""
    for name, tensor in tensors.items():
        if isinstance(tensor, PackedTensor) and name in ("a", "b"):
            _check_packed_along_k(name, tensor)
        elif tensor is not None or name in ("a", "b"):
            dense_tensor(name, tensor)


def describe(name: str, tensor: Any, fake: bool = False) -> TensorInfo:
    if isinstance(tensor, PackedTensor) and name in ("a", "b"):
        _check_packed_along_k(name, tensor)
        return _describe_packed(tensor)
    dense_tensor(name, tensor)
    aligned = fake or tensor.data_ptr() % VECTOR_BYTES == 0
    shape, strides = as_inputs(tensor.shape), as_inputs(tensor.stride())
    return TensorInfo(shape, strides, tensor.dtype, tensor.device, aligned, tensor.is_neg())


def _check_packed_along_k(name: str, packed: PackedTensor) -> None:
    shape = packed.shape
    if len(shape) > 1 and is_transposed(packed) != (name == "b"):
        axis, right = (
            ("M", "pack(x, dtype) for x") if name == "a" else ("N", "pack(w, dtype).T for w")
        )
        raise ValueError(
            f"{name} has shape {list(shape)} and is packed along {axis}; it must be packed along "
            f"K, as {right} of shape [{axis}, K]"
        )


def check_packed_rows(name: str, packed: PackedTensor) -> None:
    if is_transposed(packed):
        raise ValueError(f"{name} must be packed along its last axis; pass it without .T")


def describe_rows(name: str, tensor: Any, fake: bool = False) -> TensorInfo:
    """`describe` for a tensor that may be packed along its last axis."""
    packed = isinstance(tensor, PackedTensor)
    return _describe_packed(tensor) if packed else describe(name, tensor, fake)


def _describe_packed(packed: PackedTensor) -> TensorInfo:
    words = content_of(packed).words
    shape, strides = as_inputs(packed.shape), as_inputs(words.stride())
    if is_transposed(packed):
        strides = (*strides[:-2], strides[-1], strides[-2])
    packing = Packing.of(packed.dtype)
    return TensorInfo(shape, strides, torch.int32, words.device, True, False, packing)


def describe_all(tensors: Mapping[str, Any], fake: bool = False) -> dict[str, TensorInfo]:
    return {
        name: describe(name, tensor, fake)
        for name, tensor in tensors.items()
        if tensor is not None or name in ("a", "b")
    }


def one_device(tensors: Mapping[str, TensorInfo]) -> torch.device:
    first = next(iter(tensors))
    device = tensors[first].device
    for name, tensor in tensors.items():
        if tensor.device != device:
            raise ValueError(
                f"{name} is on {tensor.device} and {first} is on {device}; move both to one device"
            )
    return device


def common_device(tensors: Mapping[str, TensorInfo]) -> torch.device:
    """The device that all of them are on, which must be one that kernels can run on."""
    first, device = next(iter(tensors)), one_device(tensors)
    if device.type not in ("cuda", "meta") and not (device.type == "cpu" and INTERPRETED):
        raise ValueError(
            f"{first} is on {device}; use CUDA tensors. CPU tensors run only when "
            "TRITON_INTERPRET=1 was set before importing triton or tritongemm"
        )
    return device
