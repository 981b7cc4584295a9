"""Which dtypes may meet in a GEMM, and those of its epilogue and its result."""

import functools
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from tritongemm.core.dtypes import (
    BYTE_DTYPES,
    COMPLEX_DTYPES,
    FLOAT8_DTYPES,
    FLOAT_DTYPES,
    HALF_DTYPES,
    OPERAND_TYPES,
    type_name,
)
from tritongemm.core.packing import PackedDtype
from tritongemm.ops.common.tensor_info import Dtype, TensorInfo
from tritongemm.ops.common.unfused import widened

INTEGER_RESULTS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
FLOAT_RESULTS = (
    *FLOAT_DTYPES,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.float8_e4m3fnuz,
    torch.float8_e5m2fnuz,
)
_PRECISIONS: dict[object, tuple[str, ...]] = {
    dtype: operand.precisions for dtype, operand in OPERAND_TYPES.items()
}
_PRECISIONS |= {dtype: _PRECISIONS[dtype.to_real()] for dtype in COMPLEX_DTYPES}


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
    tensors = any(info.value_type.is_floating_point for info in inputs.values())
    return float_alpha or (float_beta and "c" in inputs) or tensors or is_complex


def _names(dtypes: Iterable[torch.dtype]) -> str:
    return ", ".join(map(type_name, dtypes))


def is_quantized_weight(dtype: Dtype) -> bool:
    return isinstance(dtype, PackedDtype) or dtype in (torch.int8, *FLOAT8_DTYPES)


def is_weight_only(tensors: Mapping[str, TensorInfo]) -> bool:
    return tensors["a"].dtype in FLOAT_DTYPES and is_quantized_weight(tensors["b"].value_type)


def is_integer_operand(dtype: Dtype) -> bool:
    return not dtype.is_floating_point if isinstance(dtype, PackedDtype) else dtype in BYTE_DTYPES


def check_operands(a: Dtype, b: Dtype, wide_a: bool, is_real: bool = False) -> None:
    weights_only = is_quantized_weight(b) and a in (FLOAT_DTYPES if wide_a else HALF_DTYPES)
    integers = is_integer_operand(a) and is_integer_operand(b)
    float8 = a in FLOAT8_DTYPES and b in FLOAT8_DTYPES
    floats = FLOAT_DTYPES if is_real else (*FLOAT_DTYPES, *COMPLEX_DTYPES)
    if not (integers or weights_only or float8) and (a != b or a not in floats):
        raise TypeError(
            f"a is {a} and b is {b}; both must be the same one of {_names(floats)}, or each "
            "must be int8, uint8 or packed integers, or each float8_e4m3fn or float8_e5m2, or a "
            "must be float16 or bfloat16 and b int8, float8 or packed"
        )


def check_dtypes(tensors: Mapping[str, TensorInfo], wide_a: bool = False) -> None:
    a = tensors["a"].value_type
    check_operands(a, tensors["b"].value_type, wide_a)
    for name, tensor in tensors.items():
        if tensor.dtype.is_complex and a not in COMPLEX_DTYPES:
            raise TypeError(f"{name} is {tensor.dtype}; real operands need a real dtype there")


def epilogue_dtype(
    tensors: Mapping[str, TensorInfo], result: Dtype, has_floats: bool, may_overflow: bool
) -> torch.dtype:
    """Wide enough for every operand and term, and for the result."""
    if not has_floats:
        return torch.int64 if may_overflow else torch.int32  # wide, so that the cast can saturate
    return widened(result, *(tensor.dtype for tensor in tensors.values()))


def kept_dtype(operands: Dtype, result: Dtype) -> torch.dtype:
    """That of a pre-activation which is kept for backward: the operands' or the result's."""
    floats = [x for x in (operands, result) if x in FLOAT_DTYPES]
    return functools.reduce(torch.promote_types, floats) if floats else torch.float32


def dtype_of_out(dtype: torch.dtype, out_dtype: Dtype | None) -> torch.dtype:
    if out_dtype is not None and out_dtype != dtype:
        raise TypeError(f"out is {dtype} but out_dtype is {out_dtype}; leave out_dtype out")
    return dtype


def result_dtype(
    operands: Dtype, has_floats: bool, out: TensorInfo | None, out_dtype: Dtype | None
) -> Dtype:
    allowed: tuple[torch.dtype, ...] = FLOAT_RESULTS
    default: Dtype = operands
    if operands in OPERAND_TYPES:
        default = OPERAND_TYPES[operands].result
    if operands in COMPLEX_DTYPES:
        allowed = COMPLEX_DTYPES
    elif not operands.is_floating_point:
        allowed, default = INTEGER_RESULTS + allowed, torch.float32 if has_floats else torch.int32
    chosen = dtype_of_out(out.dtype, out_dtype) if out else out_dtype or default
    packable = torch.int32 in allowed
    is_packed = isinstance(chosen, PackedDtype) and not chosen.is_floating_point
    if chosen not in allowed and not (packable and is_packed):
        name, others = "out" if out else "out_dtype", ", or a packed integer type" * packable
        raise TypeError(
            f"{name} is {chosen}; {operands} operands can give {_names(allowed)}{others}"
        )
    return chosen


def check_precision(operands: Dtype, precision: str | None) -> str:
    """Gives the precision of the native kernel."""
    known = _PRECISIONS.get(operands, ())
    if precision is not None and precision not in known:
        raise ValueError(f"precision is {precision!r}; for {operands} it can be {(None, *known)}")
    if operands == torch.float32 and precision != "emulated":
        return precision or torch_precision()
    return "fast" if precision == "fast" else "ieee"


def torch_precision() -> str:
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"
