"""Quantizes weights, with no calibration data. It is plain torch, so that a CPU can do it."""

from typing import Any

import torch
import torch.nn.functional as F

from tritongemm.core.packing import FLOAT4, PackedDtype
from tritongemm.formats import float4
from tritongemm.formats.quantized import Dtype, QuantizedMatrix, as_values, join_rows, packed_type
from tritongemm.nn.conversion import check_weight
from tritongemm.ops.common import unfused

Tensor = torch.Tensor

_LEAST_POWER = 2.0**-127  # that float8_e8m0fnu holds
_E4M3 = torch.float8_e4m3fn
# Weights in one pass. They fit a CPU's cache, and keep a GPU busy while the host launches.
_AT_ONCE = {"cpu": 2**19, "cuda": 2**23, "meta": 2**40}
# How far each trial grid reaches past the group's range, in steps. Those below zero clip it.
_MARGINS = [1.6 - i / 3 for i in range(12)]


def _largest(dtype: Dtype) -> float:
    if isinstance(dtype, PackedDtype):
        return dtype.max
    return torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(dtype).max


def _stored_scale(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Coarse ones round away from zero, since a smaller scale would clip weights, or be 0."""
    if dtype == torch.float8_e8m0fnu:
        return scale.clamp(min=_LEAST_POWER).double().log2().ceil().exp2().float().to(dtype)
    limits = torch.finfo(dtype)
    normal = limits.smallest_normal
    # A GPU would divide by a subnormal step through its reciprocal, which overflows.
    coarse = (scale.abs() / normal / limits.eps).ceil().copysign(scale) * limits.eps * normal
    return torch.where(scale.abs() < normal, coarse, scale).to(dtype)


def _importance(pieces: tuple[Tensor, ...], largest: Tensor) -> Tensor:
    """How much an error in each column counts.

    A trained model has a few inputs that are far larger than the rest. Their columns of weights
    stand out too, by being unusually small or large.
    """
    rows = (F.normalize((piece / largest).float(), dim=1) for piece in pieces)
    energy = torch.stack([x.square().sum(0) for x in rows]).sum(0).clamp(min=1e-30).log()
    distance = (energy - energy.median()).abs()
    score = distance / (1.48 * distance.median()).clamp(min=0.01)  # in standard deviations
    return 1 + 4 * (score.clamp(2, 10).square() - 4)  # 1 up to two of those


def _search(groups: Tensor, importance: Tensor, dtype: PackedDtype) -> tuple[Tensor, Tensor]:
    """Each group's scale, and the code that stands for 0, from among some grids around its range.

    Errors in large weights count more. The plain squared error would clip those, and its optimum
    is no better for a language model than no search at all.
    """
    largest = groups.abs().amax(-1, keepdim=True).clamp(min=torch.finfo(groups.dtype).tiny)
    unit = largest / (2 * largest.frexp().mantissa)  # a power of two, to keep the squares in range
    x, top = (groups / unit).float(), 2**dtype.bits - 1
    low, high = x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)
    energy = x.square().sum(-1, keepdim=True)
    weight = (x.square() + energy / x.shape[-1]).sqrt_().mul_(importance)
    weighted = weight * x
    below = (top * low / (low - high)).nan_to_num_(0).floor().clamp(max=top - 1)
    if dtype.signed:
        below = torch.full_like(low, top // 2)
    errors, scales, zeros = [], [], []
    for zero in (below + 1, below):
        spanning = torch.maximum(-low / (zero + 0.5), high / (top - zero + 0.5))
        for margin in _MARGINS:
            values = (x / (spanning * (1 + margin / (top + 1)))).round_().clamp_(-zero, top - zero)
            # This scale leaves an error at right angles to the weights. Least squares would shrink
            # them, and that adds up over a model's layers.
            scale = energy / (values * x).sum(-1, keepdim=True)
            cross = (values * weighted).sum(-1, keepdim=True)
            square = values.square_().mul_(weight).sum(-1, keepdim=True)
            errors.append(scale * (scale * square - 2 * cross))
            scales.append(scale)
            zeros.append(zero)
    best = torch.cat(errors, -1).nan_to_num_(torch.inf).argmin(-1, keepdim=True)
    scale, zero = (torch.cat(each, -1).gather(-1, best) for each in (scales, zeros))
    return scale.nan_to_num_(0) * unit, zero


def _round_rows(
    layer: Any, rows: Tensor, importance: Tensor | None, global_scale: Tensor | None
) -> QuantizedMatrix:
    dtype, scale_dtype, height = layer.weight_dtype, layer.scale.dtype, layer.block_rows
    (n, k), size, kind = rows.shape, layer.group_size or rows.shape[1], packed_type(dtype)
    padded = F.pad(rows.to(unfused.widened(rows.dtype)), (0, -k % size, 0, -n % height))
    padded = padded if global_scale is None else padded / global_scale
    blocks = padded.unflatten(1, (-1, size)).unflatten(0, (-1, height))
    least, most, zero = -_largest(dtype), _largest(dtype), None
    if importance is not None:
        by_group = F.pad(importance, (0, -k % size)).view(-1, size)
        scale, zero = _search(blocks, by_group, kind)
        if kind.signed:  # its spare level is at -8, or by a negative scale at +8
            scale, zero = torch.where(zero > kind.max, scale, -scale), None
        least = kind.min
    elif kind.bits == 1:
        counts = (k - torch.arange(0, k, size, device=rows.device)).clamp(max=size)
        scale = blocks.abs().sum(3, keepdim=True) / counts[:, None]
    else:
        zero = None if kind.signed else blocks.new_full((), 2 ** (kind.bits - 1))
        scale = blocks.abs().amax((1, 3), keepdim=True) / (most if zero is None else most - zero)
    # No value may stand for more than the weights' type holds, even once its scale is rounded.
    limits = torch.finfo(rows.dtype)
    reach = -least if zero is None else torch.maximum(zero, most - zero)
    bound: Any = limits.max * (1 - 2 * limits.eps) / reach
    # The values must suit the scale as it is stored.
    scale = _stored_scale(scale.clamp(-bound, bound), scale_dtype)
    values = (blocks / scale.to(blocks.dtype)).nan_to_num_(0)
    if kind.bits == 1:
        values = torch.where(blocks < 0, -1, 1)
    elif dtype == FLOAT4:
        values = float4.values_of(float4.codes_of(values, False))
    elif dtype.is_floating_point:
        values = values.clamp_(least, most)
    else:
        values = values.round_().add_(0 if zero is None else zero).clamp_(least, most).char()
    return QuantizedMatrix(
        as_values(values.reshape(padded.shape)[:n, :k], dtype),
        scale[:, 0, :, 0].T,
        None if zero is None else zero.expand(scale.shape)[:, 0, :, 0].T.byte(),
    )


def round_for(layer: Any, weight: Tensor) -> QuantizedMatrix:
    """A matrix `[N, K]` in the types and groups of this `QuantWeights`, on its own device."""
    check_weight(weight)
    dtype, scale_dtype, height = layer.weight_dtype, layer.scale.dtype, layer.block_rows
    rows = _AT_ONCE.get(weight.device.type, _AT_ONCE["cpu"]) // weight.shape[1]
    pieces = weight.split(max(1, rows // height) * height)
    importance = global_scale = None
    largest = torch.stack([F.pad(x.abs().flatten(), (0, 1)).amax() for x in pieces]).amax()
    largest = largest.to(unfused.widened(weight.dtype)).clamp(min=2.0**-100).view(1)
    is_integer = isinstance(dtype, PackedDtype) and not dtype.is_floating_point and dtype.bits > 1
    if is_integer and scale_dtype != torch.float8_e8m0fnu:
        importance = _importance(pieces, largest)
    if scale_dtype == _E4M3:
        global_scale = (largest / (FLOAT4.max * _largest(_E4M3))).float()
    rounded = join_rows([_round_rows(layer, x, importance, global_scale) for x in pieces])
    return rounded._replace(global_scale=global_scale)
