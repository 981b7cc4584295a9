"""Symmetric quantization: of weights once, and of activations at every call."""

from typing import Any

import torch
import torch.nn.functional as F

from tritongemm.core.dtypes import FLOAT8_DTYPES, accumulator_of
from tritongemm.core.packing import PackedDtype
from tritongemm.formats import float4
from tritongemm.formats.tensor import data_and_sums, from_content, pack
from tritongemm.ops.common import unfused
from tritongemm.ops.common.tensor_info import Dtype, Operand
from tritongemm.ops.dense.api import gemm
from tritongemm.ops.quantize.api import quantize_with
from tritongemm.ops.quantize.plan import Options
from tritongemm.runtime.torch_internals import carries_tangents

Tensor = torch.Tensor

_BYTE = PackedDtype(8, signed=True)
_LEAST_POWER = 2.0**-127  # that float8_e8m0fnu holds


def packed_type(dtype: Dtype) -> PackedDtype:
    """For int8 and float8, it is a signed byte."""
    return dtype if isinstance(dtype, PackedDtype) else _BYTE


def stored_as(values: Tensor, dtype: Dtype) -> Operand:
    """Float8 is stored as bytes, since loaders would cast a float buffer to the model's dtype."""
    if isinstance(dtype, PackedDtype):
        return pack(values, dtype, check_range=False)
    stored = values.to(dtype).contiguous()
    return stored.view(torch.uint8) if dtype in FLOAT8_DTYPES else stored


def _stored_scale(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Coarse ones round up, since a smaller scale would clip weights, or be 0."""
    if dtype == torch.float8_e8m0fnu:
        return scale.clamp(min=_LEAST_POWER).double().log2().ceil().exp2().float().to(dtype)
    stored = scale.to(dtype)
    too_small = (stored < scale) & (scale < torch.finfo(dtype).smallest_normal)
    return torch.where(too_small, stored.nextafter(stored.new_ones(())), stored)


def quantize_weights(
    weight: Tensor, dtype: Dtype, group_size: int | None, block_rows: int, scale_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Signed values `[N, K]` for `stored_as`, and scales `[groups, N / block_rows]`.

    It is plain torch, since weights are often converted on a CPU.
    """
    (n, k), size = weight.shape, group_size or weight.shape[1]
    padded = F.pad(weight.to(unfused.widened(weight.dtype)), (0, -k % size, 0, -n % block_rows))
    blocks = padded.unflatten(1, (-1, size)).unflatten(0, (-1, block_rows))
    bits = packed_type(dtype).bits
    if bits == 1:
        counts = (k - torch.arange(0, k, size, device=weight.device)).clamp(max=size)
        values = torch.where(blocks < 0, -1, 1)
        scale = (blocks.abs().sum((1, 3)) / counts).to(scale_dtype)
    else:
        most: float = 2 ** (bits - 1) - 1
        if dtype.is_floating_point:
            most = dtype.max if isinstance(dtype, PackedDtype) else torch.finfo(dtype).max
        # The values must suit the scale as it is stored.
        scale = _stored_scale(blocks.abs().amax((1, 3)) / most, scale_dtype)
        values = (
            (blocks / scale.to(blocks.dtype)[:, None, :, None]).nan_to_num_(0).clamp_(-most, most)
        )
    if dtype.is_floating_point:  # in one byte each, which holds float4 exactly
        narrow = float4.values_of(float4.codes_of(values, False)) if bits == 4 else values
        values = narrow.to(dtype if isinstance(dtype, torch.dtype) else torch.float8_e4m3fn)
    else:
        values = values.round().to(torch.int8)
    return values.reshape(padded.shape)[:n, :k], scale.T.contiguous()


def for_activations(x: torch.dtype, dtype: Dtype, group_size: int | None) -> Options:
    """How a layer quantizes an input of the type `x`."""
    return Options(dtype, group_size, 1, torch.float32 if group_size else accumulator_of(x))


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
        values = data if sums is None else from_content(data, sums, ctx.dtype, ctx.k).unpack()
        wide = unfused.widened(grad.dtype)
        dequantized = unfused.dequantized(values, wide, scale.T, None, ctx.group_size)
        weights, factor = unfused.narrowed(dequantized, grad.dtype, scale)
        return gemm(grad, weights, b_scale=factor), None, None, None, None, None


def multiply_quantized(
    x: Tensor, bias: Tensor | None, weights: Operand, scale: Tensor, dtype: Dtype,
    group_size: int | None,
) -> Tensor:  # fmt: skip
    """`x @ (weights.T * scale) + bias`, with the matrix `x` quantized to `dtype`."""
    zeros = None
    if carries_tangents() or (x.requires_grad and torch.is_grad_enabled()):
        frozen = *data_and_sums(weights), scale.detach(), weights.dtype, group_size
        zeros = _StraightThrough.apply(x, *frozen)
    values, row_scale = quantize_with(x, for_activations(x.dtype, dtype, group_size))
    terms: dict[str, Any] = {"a_scale": row_scale, "b_scale": scale, "bias": bias}
    return gemm(values, weights.T, zeros, **terms, group_size=group_size, out_dtype=x.dtype)
