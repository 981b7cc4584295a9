"""The public function `quantize`."""

from typing import Any

import torch

from tritongemm.core.argument_checks import count, dense_tensor
from tritongemm.core.dtypes import FLOAT8_DTYPES, FLOAT_DTYPES, accumulator_of, type_name
from tritongemm.core.packing import PACKED_BY_NAME, PackedDtype
from tritongemm.formats.tensor import cast_and_pack
from tritongemm.kernels.convert.quantize import stored_dtype
from tritongemm.ops.common.plan_cache import cached_plan
from tritongemm.ops.common.tensor_info import Dtype, Operand
from tritongemm.ops.quantize.plan import Options, QuantizePlan, Tensors, scale_shape
from tritongemm.runtime.operators import define, traceable

Tensor = torch.Tensor

TARGETS: dict[str, Dtype] = {
    **{type_name(dtype): dtype for dtype in (*FLOAT8_DTYPES, torch.int8)},
    **{name: dtype for name, dtype in PACKED_BY_NAME.items() if dtype.signed},
}
_TORCH_NAMES = {dtype: name for name, dtype in TARGETS.items() if isinstance(dtype, torch.dtype)}


def _blank(x: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    values = x.new_empty(x.shape, dtype=stored_dtype(options.dtype))
    return values, x.new_empty(scale_shape(x.shape, options), dtype=options.scale_dtype)


def _run(x: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    if x.is_meta or not x.numel():
        values, scale = _blank(x, options)
        return values, scale.zero_()
    sized = cached_plan(QuantizePlan, Tensors(x), options)
    if sized.plan.staged:
        return sized.plan.run_staged(_run, Tensors(x), options)
    return sized.run([x], [x.data_ptr()], 1.0, 0.0)


def _real(
    x: Tensor, name: str, group_size: int | None, group_rows: int, scale_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    return _run(x, Options(TARGETS[name], group_size, group_rows, scale_dtype))


_quantize = traceable(
    "quantize", _real, lambda x, name, *rest: _blank(x, Options(TARGETS[name], *rest))
)


def _in_rows(x: Tensor, bits: int) -> Options:
    return Options(TARGETS[f"int{bits}"], scale_dtype=accumulator_of(x.dtype))


# Stored programs that were exported with a `QuantLinear` call this operator.
define(
    "quantize_rows",
    lambda x, bits: _run(x, _in_rows(x, bits)),
    lambda x, bits: _blank(x, _in_rows(x, bits)),
    schema="(Tensor x, SymInt bits) -> (Tensor, Tensor)",
)


def quantize_with(x: Tensor, options: Options) -> tuple[Operand, Tensor]:
    """`quantize` without its checks, and with any type of scale."""
    dtype, group_size, group_rows, scale_dtype = options
    name = dtype.name if isinstance(dtype, PackedDtype) else _TORCH_NAMES[dtype]
    values, scale = _quantize(x.detach(), name, group_size, group_rows, scale_dtype)
    return cast_and_pack(values, dtype) if isinstance(dtype, PackedDtype) else values, scale


def quantize(
    x: Tensor, dtype: Dtype, *, group_size: int | None = None, group_rows: int = 1
) -> tuple[Any, Tensor]:
    """Gives `values` and `scale`, such that `x` is about `values * scale`. Neither has a gradient.

    Each block's largest magnitude becomes the type's largest value, and the rest round to nearest.
    For `int1` the scale is the mean magnitude. A block of zeros has the scale 0. One with Inf or
    NaN has the scale Inf and values of zero, so that it multiplies to NaN.

    Args:
        x: `[..., rows, K]` or `[K]`, of any float type.
        dtype: `torch.float8_e4m3fn`, `torch.float8_e5m2`, `torch.int8`, or a signed packed type,
            `float4` too. That gives a `PackedTensor`.
        group_size, group_rows: a block's length along K, by default all of it, and its rows.
            `scale` is float32 `[..., ceil(rows / group_rows), ceil(K / group_size)]`.

    Example:
        >>> x = torch.tensor([[896.0, -2.0, 7.0, 0.25]], device="cuda")
        >>> values, scale = tg.quantize(x, torch.float8_e4m3fn, group_size=2)
        >>> values.float().tolist(), scale.tolist()
        ([[448.0, -1.0, 448.0, 16.0]], [[2.0, 0.015625]])
    """
    dense_tensor("x", x)
    if x.dtype not in (*FLOAT_DTYPES, *FLOAT8_DTYPES):
        raise TypeError(f"x is {x.dtype}; it must be a float type")
    if dtype not in TARGETS.values():
        raise TypeError(
            f"dtype is {dtype!r}; it must be torch.float8_e4m3fn, torch.float8_e5m2, torch.int8 or "
            "a signed packed type"
        )
    if x.ndim == 0:
        raise ValueError("x has shape []; it needs an axis for its groups to lie along")
    size = None if group_size is None else count("group_size", group_size)
    return quantize_with(x, Options(dtype, size, count("group_rows", group_rows)))
