"""The dtypes that operands may have, as one table.

The type rules, the cost model, the kernel arguments and the commands all read it. Packed
types are in `packing.py`.
"""

from typing import NamedTuple

import torch

from tritongemm.core.packing import PackedDtype


class OperandType(NamedTuple):
    name: str  # on the command line
    accumulator: torch.dtype
    result: torch.dtype  # the default `out_dtype`
    rate: str  # the field of `hardware.Rates` that gives its speed
    precisions: tuple[str, ...] = ()  # the values that `precision=` may take


_FP32, _FP64, _INT32 = torch.float32, torch.float64, torch.int32
OPERAND_TYPES = {
    torch.float16: OperandType("fp16", _FP32, torch.float16, "half"),
    torch.bfloat16: OperandType("bf16", _FP32, torch.bfloat16, "half"),
    _FP32: OperandType("fp32", _FP32, _FP32, "float32", ("ieee", "tf32", "tf32x3", "emulated")),
    _FP64: OperandType("fp64", _FP64, _FP64, "float64", ("ieee", "emulated")),
    torch.float8_e4m3fn: OperandType("e4m3", _FP32, torch.bfloat16, "float8", ("fast",)),
    torch.float8_e5m2: OperandType("e5m2", _FP32, torch.bfloat16, "float8", ("fast",)),
    torch.int8: OperandType("int8", _INT32, _INT32, "int8"),
    torch.uint8: OperandType("uint8", _INT32, _INT32, "int8"),
}
FLOAT8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
FLOAT_DTYPES = tuple(x for x in OPERAND_TYPES if x.is_floating_point and x not in FLOAT8_DTYPES)
BYTE_DTYPES = tuple(dtype for dtype in OPERAND_TYPES if not dtype.is_floating_point)
HALF_DTYPES = (torch.float16, torch.bfloat16)
COMPLEX_DTYPES = (torch.complex64, torch.complex128)  # these run as real GEMMs


def accumulator_of(dtype: torch.dtype) -> torch.dtype:
    """The words of a packed operand are not in the table. They accumulate in int32."""
    return OPERAND_TYPES[dtype].accumulator if dtype in OPERAND_TYPES else torch.int32


def type_name(dtype: torch.dtype | PackedDtype) -> str:
    return str(dtype).rpartition(".")[2]
