"""Symmetric quantization: of weights once, and of activations at every call."""

import functools
from typing import Any

import torch
import torch.nn.functional as F

from tritongemm.core.hardware import gpu_of
from tritongemm.core.layout import Layout
from tritongemm.core.packing import PackedDtype
from tritongemm.formats.tensor import data_and_sums, from_content, pack
from tritongemm.kernels.convert import quantize
from tritongemm.ops.common import tensor_info, unfused
from tritongemm.ops.common.staging import Staging
from tritongemm.ops.common.tensor_info import Dtype, Operand
from tritongemm.ops.dense.api import gemm
from tritongemm.runtime.launch import Launch, run_on
from tritongemm.runtime.operators import traceable
from tritongemm.runtime.torch_internals import carries_tangents

Tensor = torch.Tensor

_INT8 = PackedDtype(8, signed=True)


def integer_type(dtype: Dtype) -> PackedDtype:
    return dtype if isinstance(dtype, PackedDtype) else _INT8


def stored_as(values: Tensor, dtype: Dtype) -> Operand:
    if isinstance(dtype, PackedDtype):
        return pack(values, dtype, check_range=False)
    return values.contiguous()


def _stored_scale(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Subnormals are coarse, so those round up: a smaller scale would clip weights, or be 0."""
    stored = scale.to(dtype)
    too_small = (stored < scale) & (scale < torch.finfo(dtype).smallest_normal)
    return torch.where(too_small, stored.nextafter(stored.new_ones(())), stored)


def quantize_weights(weight: Tensor, bits: int, group_size: int | None) -> tuple[Tensor, Tensor]:
    """Signed int8 values `[N, K]`, and scales `[groups, N]` in the weight's dtype."""
    k = weight.shape[1]
    size = group_size or k
    groups = F.pad(weight.to(unfused.widened(weight.dtype)), (0, -k % size))
    groups = groups.unflatten(1, (-1, size))
    if bits == 1:
        counts = (k - torch.arange(0, k, size, device=weight.device)).clamp(max=size)
        values, scale = torch.where(groups < 0, -1, 1), groups.abs().sum(2) / counts
    else:
        most = 2 ** (bits - 1) - 1
        # The values must suit the scale as it is stored.
        scale = _stored_scale(groups.abs().amax(2) / most, weight.dtype)
        values = (groups / scale[..., None]).nan_to_num_(0).round_().clamp_(-most, most)
    return values.flatten(1)[:, :k].to(torch.int8), scale.T.to(weight.dtype).contiguous()


@functools.lru_cache(maxsize=1024)
def _quantizer(x: tensor_info.TensorInfo, bits: int) -> Launch | None:
    """None where kernels cannot load x as it lies."""
    device = tensor_info.common_device({"input": x})
    if Staging.on(None).needed_by({"input": x}):
        return None
    (m, n), (row_stride, column_stride) = x.shape, x.strides
    layout = Layout(x.dtype, m, n, (), row_stride, column_stride, x.aligned)
    return quantize.prepare(gpu_of(device), layout, bits)


def _quantize_rows(x: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    values, scales = quantize.allocate(x, bits)
    if x.is_meta or not x.numel():
        return values, scales.zero_()
    if launch := _quantizer(tensor_info.describe("input", x), bits):
        run_on(x.device, launch, (x, values, scales))
        return values, scales
    return _quantize_rows(Staging.on(None).readable(x), bits)


quantize_rows = traceable("quantize_rows", _quantize_rows, quantize.allocate)


class _StraightThrough(torch.autograd.Function):
    """Zeros to add to a product. Rounding has no slope, so they carry the gradient around it."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, data: Tensor, sums: Tensor | None, scale: Tensor, dtype: Dtype
    ) -> Tensor:
        ctx.save_for_backward(data, sums, scale)
        ctx.dtype, ctx.k = dtype, x.shape[1]
        return x.new_zeros(()).expand(x.shape[0], data.shape[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        data, sums, scale = ctx.saved_tensors
        values = data if sums is None else from_content(data, sums, ctx.dtype, ctx.k).unpack()
        dequantized = unfused.dequantized(values, unfused.widened(grad.dtype), scale.T)
        weights, factor = unfused.narrowed(dequantized, grad.dtype, scale)
        return gemm(grad, weights, b_scale=factor), None, None, None, None


def multiply_quantized(
    x: Tensor, bias: Tensor | None, weights: Operand, scale: Tensor, dtype: Dtype
) -> Tensor:
    """`x @ (weights.T * scale) + bias`, with each row of the matrix `x` quantized to `dtype`."""
    zeros = None
    if carries_tangents() or (x.requires_grad and torch.is_grad_enabled()):
        zeros = _StraightThrough.apply(x, *data_and_sums(weights), scale.detach(), weights.dtype)
        x = x.detach()
    values, row_scale = quantize_rows(x, integer_type(dtype).bits)
    terms: dict[str, Any] = {"a_scale": row_scale, "b_scale": scale, "bias": bias}
    return gemm(stored_as(values, dtype), weights.T, zeros, **terms, out_dtype=x.dtype)
