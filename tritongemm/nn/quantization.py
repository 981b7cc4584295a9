"""Symmetric quantization: of weights once, and of activations at every call."""

from typing import Any

import torch
import torch.nn.functional as F

from tritongemm.core.packing import PackedDtype
from tritongemm.formats.tensor import data_and_sums, from_content, pack
from tritongemm.nn.quantize_rows import quantize_rows
from tritongemm.ops.common import unfused
from tritongemm.ops.common.tensor_info import Dtype, Operand
from tritongemm.ops.dense.api import gemm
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
