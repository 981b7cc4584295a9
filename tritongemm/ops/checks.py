"""The checks on arguments that do not depend on shapes, and the type rules."""

import numbers
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from tritongemm import unfused
from tritongemm.formats.checks import dense_tensor
from tritongemm.formats.tensor import PackedTensor, content_of, is_transposed
from tritongemm.hardware import INTERPRETED
from tritongemm.packing import PackedDtype, Packing
from tritongemm.problem import GROUP_MULTIPLE, VECTOR_BYTES, accumulator_of, type_name
from tritongemm.tuning.tile import TileConfig

ACTIVATIONS = tuple(unfused.ACTIVATIONS)
HALF_DTYPES = (torch.float16, torch.bfloat16)
FLOAT_DTYPES = (*HALF_DTYPES, torch.float32, torch.float64)
COMPLEX_DTYPES = (torch.complex64, torch.complex128)
BYTE_DTYPES = (torch.int8, torch.uint8)
INTEGER_RESULTS = (torch.int32, torch.int16, torch.int8, torch.uint8)
FLOAT_RESULTS = (
    *FLOAT_DTYPES,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.float8_e4m3fnuz,
    torch.float8_e5m2fnuz,
)
_PRECISIONS: dict[object, tuple[str, ...]] = {
    torch.float32: ("ieee", "tf32", "tf32x3"),
    torch.float64: ("ieee", "emulated"),
}
_PRECISIONS |= {dtype: _PRECISIONS[dtype.to_real()] for dtype in COMPLEX_DTYPES}

SYMBOLIC = (torch.SymInt, torch.SymFloat)

Dtype = torch.dtype | PackedDtype
Operand = torch.Tensor | PackedTensor


class TensorInfo(NamedTuple):
    """All of a tensor that a call's preparation depends on."""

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


def check_tensors(given: Mapping[str, Any]) -> None:
    """All that can be checked of a traced call's tensors before it reaches an operator."""
    for name, tensor in given.items():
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
    return TensorInfo(
        tensor.shape, tensor.stride(), tensor.dtype, tensor.device, aligned, tensor.is_neg()
    )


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
    """Of a tensor that may be packed along its last axis."""
    packed = isinstance(tensor, PackedTensor)
    return _describe_packed(tensor) if packed else describe(name, tensor, fake)


def _describe_packed(packed: PackedTensor) -> TensorInfo:
    shape, strides = packed.shape, content_of(packed).words.stride()
    if is_transposed(packed):
        strides = (*strides[:-2], strides[-1], strides[-2])
    packing = Packing.of(packed.dtype)
    return TensorInfo(shape, strides, torch.int32, packed.device, True, False, packing)


def describe_all(given: Mapping[str, Any], fake: bool = False) -> dict[str, TensorInfo]:
    return {
        name: describe(name, tensor, fake)
        for name, tensor in given.items()
        if tensor is not None or name in ("a", "b")
    }


def is_number(value: Any) -> bool:
    return isinstance(value, (int, float, *SYMBOLIC, numbers.Real))


def is_complex_scalar(value: Any) -> bool:
    return isinstance(value, numbers.Complex) and not isinstance(value, numbers.Real)


def is_float_scalar(name: str, value: Any) -> bool:
    if isinstance(value, float | torch.SymFloat):
        return True
    if isinstance(value, int | torch.SymInt | numbers.Integral):
        return False
    if isinstance(value, numbers.Real):
        return True
    hint = "; pass a tensor as a scale or as row weights" if isinstance(value, torch.Tensor) else ""
    raise TypeError(f"{name} must be a real number, got {type(value).__name__}{hint}")


def has_floats(inputs: Mapping[str, TensorInfo], alpha: Any, beta: Any) -> bool:
    is_complex = inputs["a"].dtype.is_complex
    alpha, beta = (1.0 if is_complex and is_complex_scalar(x) else x for x in (alpha, beta))
    float_alpha, float_beta = is_float_scalar("alpha", alpha), is_float_scalar("beta", beta)
    tensors = any(info.dtype.is_floating_point for info in inputs.values())
    return float_alpha or (float_beta and "c" in inputs) or tensors or is_complex


def check_integer_scalars(
    alpha: float, beta: float, names: tuple[str, str] = ("alpha", "beta")
) -> None:
    if max(abs(alpha), abs(beta)) >= 2**31:
        raise ValueError(
            f"{names[0]} is {alpha} and {names[1]} is {beta}; an integer epilogue needs both "
            "within int32, so pass larger ones as floats"
        )


def refuse_out_with_gradients(out: torch.Tensor | None) -> None:
    if out is not None:
        raise ValueError("out cannot record gradients; leave it out, or use torch.no_grad()")


def check_options(activation: Any, out_dtype: Any, precision: Any, config: Any) -> None:
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {ACTIVATIONS}, got {activation!r}")
    if out_dtype is not None and not isinstance(out_dtype, (torch.dtype, PackedDtype)):
        raise TypeError(f"out_dtype must be a torch.dtype or a packed type, got {out_dtype!r}")
    if precision is not None and not isinstance(precision, str):
        raise TypeError(f"precision must be a string such as 'ieee', got {precision!r}")
    if config is not None and not isinstance(config, TileConfig):
        raise TypeError(f"config must be a tritongemm.TileConfig, got {config!r}")


def check_group_size(group_size: Any) -> None:
    if group_size is None:
        return
    if not isinstance(group_size, int) or isinstance(group_size, bool):
        raise TypeError(f"group_size must be an int or None, got {group_size!r}")
    if group_size <= 0 or group_size % GROUP_MULTIPLE:
        raise ValueError(
            f"group_size is {group_size}; it must be a positive multiple of {GROUP_MULTIPLE}"
        )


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
    """One that kernels can run on."""
    first, device = next(iter(tensors)), one_device(tensors)
    if device.type not in ("cuda", "meta") and not (device.type == "cpu" and INTERPRETED):
        raise ValueError(
            f"{first} is on {device}; use CUDA tensors. CPU tensors run only when "
            "TRITON_INTERPRET=1 was set before importing triton or tritongemm"
        )
    return device


def _names(dtypes: Iterable[torch.dtype]) -> str:
    return ", ".join(map(type_name, dtypes))


def is_weights_only(tensors: Mapping[str, TensorInfo]) -> bool:
    b = tensors["b"]
    return tensors["a"].dtype.is_floating_point and bool(b.packing or b.dtype == torch.int8)


def is_integer_operand(dtype: Dtype) -> bool:
    return isinstance(dtype, PackedDtype) or dtype in BYTE_DTYPES


def check_dtypes(tensors: Mapping[str, TensorInfo], widened: bool = False) -> None:
    a, b = tensors["a"].value_type, tensors["b"].value_type
    weights_only = is_weights_only(tensors) and (a in HALF_DTYPES or widened)
    integers = is_integer_operand(a) and is_integer_operand(b)
    floats = (*FLOAT_DTYPES, *COMPLEX_DTYPES)
    if not integers and not weights_only and (a != b or a not in floats):
        raise TypeError(
            f"a is {a} and b is {b}; both must be the same one of {_names(floats)}, or each "
            "must be int8, uint8 or packed, or a must be float16 or bfloat16 and b int8 or packed"
        )
    for name, tensor in tensors.items():
        if tensor.dtype.is_complex and a not in COMPLEX_DTYPES:
            raise TypeError(f"{name} is {tensor.dtype}; real operands need a real dtype there")


def epilogue_dtype(operands: torch.dtype, has_floats: bool, has_arithmetic: bool) -> torch.dtype:
    if operands.is_floating_point:
        return accumulator_of(operands)
    if has_floats:
        return torch.float32
    return torch.int64 if has_arithmetic else torch.int32  # wide, so that the cast can saturate


def dtype_of_out(dtype: torch.dtype, out_dtype: Dtype | None) -> torch.dtype:
    if out_dtype is not None and out_dtype != dtype:
        raise TypeError(f"out is {dtype} but out_dtype is {out_dtype}; leave out_dtype out")
    return dtype


def result_dtype(
    operands: Dtype, has_floats: bool, out: TensorInfo | None, out_dtype: Dtype | None
) -> Dtype:
    allowed: tuple[torch.dtype, ...] = FLOAT_RESULTS
    default = operands
    if operands in COMPLEX_DTYPES:
        allowed = COMPLEX_DTYPES
    elif not operands.is_floating_point:
        allowed, default = INTEGER_RESULTS + allowed, torch.float32 if has_floats else torch.int32
    chosen = dtype_of_out(out.dtype, out_dtype) if out else out_dtype or default
    packable = torch.int32 in allowed
    if chosen not in allowed and not (packable and isinstance(chosen, PackedDtype)):
        name, others = "out" if out else "out_dtype", ", or a packed type" * packable
        raise TypeError(
            f"{name} is {chosen}; {operands} operands can give {_names(allowed)}{others}"
        )
    return chosen


def check_precision(operands: Dtype, precision: str | None) -> str:
    """That of the native kernel."""
    known = _PRECISIONS.get(operands, ())
    if precision is not None and precision not in known:
        raise ValueError(f"precision is {precision!r}; for {operands} it can be {(None, *known)}")
    return (precision or torch_precision()) if operands == torch.float32 else "ieee"


def torch_precision() -> str:
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"
