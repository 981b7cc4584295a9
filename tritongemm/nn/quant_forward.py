"""A `QuantLinear`'s product, as a function of its tensors."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from tritongemm.core.argument_checks import dense_tensor
from tritongemm.core.dtypes import FLOAT_DTYPES, accumulator_of
from tritongemm.core.hardware import gpu_of
from tritongemm.core.packing import PackedDtype
from tritongemm.formats.quantized import from_stored
from tritongemm.formats.tensor import data_and_sums, from_content
from tritongemm.ops.common import float_weights
from tritongemm.ops.common.short_path import Shortcut, short_call
from tritongemm.ops.common.tensor_info import Dtype, Operand, TensorInfo
from tritongemm.ops.dense.api import gemm
from tritongemm.ops.dense.operation import GEMM
from tritongemm.ops.dense.plan import DensePlan, Options, Tensors
from tritongemm.ops.dense.short_path import needs_gradients, shortcut, weight_only_product
from tritongemm.ops.quantize import plan as quantize
from tritongemm.ops.quantize.api import quantize_with
from tritongemm.runtime.torch_internals import carries_tangents

Tensor = torch.Tensor
Buffers = Mapping[str, Any]


def multiply(form: tuple[Any, ...], x: Tensor, buffers: Buffers, bias: Tensor | None) -> Tensor:
    """`form` has the layer's `weight_dtype`, `in_features`, `group_size` and `activation_dtype`."""
    perm = buffers["perm"]
    if perm is None and (y := _short_call(form, x, buffers, bias)) is not None:
        return y
    weight_dtype, in_features, group_size, activation_dtype = form
    dense_tensor("input", x)
    if x.dtype not in FLOAT_DTYPES:
        raise TypeError(f"input is {x.dtype}; it must be a float type")
    if x.ndim == 0 or x.shape[-1] != in_features:
        raise ValueError(f"input has shape {list(x.shape)}; it must end in {in_features}")
    if perm is not None:
        x = x.index_select(-1, perm)
        if (y := _short_call(form, x, buffers, bias)) is not None:
            return y
    qdata, sums, scale = buffers["qdata"], buffers["sums"], buffers["scale"]
    weights = from_stored(qdata, sums, weight_dtype, in_features, buffers["format"])
    if activation_dtype is None:
        tensors = Tensors(x, weights.T, buffers["global_scale"], scale, bias, None, buffers["zero"])
        return GEMM.call(tensors, Options(group_size=group_size, wide_a=True))
    rows = x.reshape(-1, in_features)
    y = _with_quantized_rows(rows, bias, weights, scale, activation_dtype, group_size)
    return y.view(*x.shape[:-1], qdata.shape[0])


def _short_call(
    form: tuple[Any, ...], x: Tensor, buffers: Buffers, bias: Tensor | None
) -> Tensor | None:
    weight_dtype, in_features, group_size, activation_dtype = form
    qdata, sums, scale = buffers["qdata"], buffers["sums"], buffers["scale"]
    if activation_dtype is None:
        terms = buffers["global_scale"], scale, bias, buffers["zero"]
        return weight_only_product(x, qdata, sums, weight_dtype, in_features, group_size, *terms)
    if is_dynamo_compiling():
        return None
    tensors = [each for each in (x, qdata, sums, scale, bias) if each is not None]
    return short_call(_prepare_quantizing, form, *tensors)


def _for_activations(x: torch.dtype, dtype: Dtype, group_size: int | None) -> quantize.Options:
    """How a layer quantizes an input of the type `x`."""
    return quantize.Options(
        dtype, group_size, 1, torch.float32 if group_size else accumulator_of(x)
    )


def _prepare_quantizing(form: tuple[Any, ...], x: Tensor, qdata: Tensor, *rest: Tensor) -> Shortcut:
    """`rest` has those of the layer's sums, scale and bias that exist."""
    weight_dtype, in_features, group_size, activation_dtype = form
    if x.dtype not in FLOAT_DTYPES or x.is_neg() or needs_gradients(x, *rest):
        return Shortcut(None)
    is_matrix = x.ndim > 1 and x.is_contiguous() and x.numel() and not x.is_meta
    if isinstance(activation_dtype, PackedDtype) or not is_matrix:
        return Shortcut(None)
    left = iter(rest)
    sums = next(left) if isinstance(weight_dtype, PackedDtype) else None
    b = from_stored(qdata, sums, weight_dtype, in_features).T
    tensors = Tensors(x, b, b_scale=next(left), bias=next(left, None))
    options = Options(out_dtype=x.dtype, group_size=group_size, quantizes_to=activation_dtype)
    return shortcut(tensors, options, _QuantizingPlan)


class _QuantizingPlan(DensePlan):
    """Quantizes the matrix a, and then multiplies."""

    def _describe(self, tensors: Tensors, options: Options) -> dict[str, TensorInfo]:
        infos = super()._describe(tensors, options)
        x, dtype = infos["a"], options.quantizes_to
        assert dtype
        how = _for_activations(x.dtype, dtype, options.group_size)
        self._quantizer = quantize.Quantizer(gpu_of(x.device), x, how, along_m=True)
        return infos | {"a": self._quantizer.values, "a_scale": self._quantizer.scale}

    def launch(self, tensors: Tensors, alpha: Any, beta: Any) -> Any:
        values, scales = self._quantizer(tensors.a)
        return super().launch(tensors._replace(a=values, a_scale=scales), alpha, beta)


class _StraightThrough(torch.autograd.Function):
    """Zeros to add to a product. Rounding has no slope, so they carry the gradient around it."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, data: Tensor, sums: Tensor | None, scale: Tensor, dtype: Dtype,
        group_size: int | None,
    ) -> Tensor:  # fmt: skip
        ctx.save_for_backward(data, sums, scale)
        ctx.dtype, ctx.k, ctx.group_size = dtype, x.shape[1], group_size
        return x.new_zeros(()).expand(x.shape[0], data.shape[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        data, sums, scale = ctx.saved_tensors
        b = data.T if sums is None else from_content(data, sums, ctx.dtype, ctx.k, True)
        weights, factor = float_weights.for_backward(b, grad.dtype, scale, None, ctx.group_size)
        return gemm(grad, weights, b_scale=factor), None, None, None, None, None


def _with_quantized_rows(
    x: Tensor, bias: Tensor | None, weights: Operand, scale: Tensor, dtype: Dtype,
    group_size: int | None,
) -> Tensor:  # fmt: skip
    """`x @ (weights.T * scale) + bias`, with the matrix `x` quantized to `dtype`."""
    zeros = None
    if carries_tangents() or (x.requires_grad and torch.is_grad_enabled()):
        frozen = *data_and_sums(weights), scale.detach(), weights.dtype, group_size
        zeros = _StraightThrough.apply(x, *frozen)
    values, row_scale = quantize_with(x, _for_activations(x.dtype, dtype, group_size))
    terms: dict[str, Any] = {"a_scale": row_scale, "b_scale": scale, "bias": bias}
    return gemm(values, weights.T, zeros, **terms, group_size=group_size, out_dtype=x.dtype)
