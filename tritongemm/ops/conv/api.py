"""The public function `conv2d`."""

from typing import Any

import torch

from tritongemm.core.argument_checks import as_int, dense_tensor, is_size
from tritongemm.core.conv_geometry import Pair
from tritongemm.core.tile_config import TileConfig
from tritongemm.device.epilogue.activation import Activation
from tritongemm.device.epilogue.activations import is_users
from tritongemm.formats.tensor import (
    PackedTensor,
    plain,
)
from tritongemm.ops.common import checks, schema, tensor_info, unfused
from tritongemm.ops.common.tensor_info import Dtype, Operand
from tritongemm.ops.conv.operation import CONV2D
from tritongemm.ops.conv.plan import (
    IMAGES,
    Options,
    Tensors,
    check_shapes,
    epilogue_inputs,
    result_type,
)
from tritongemm.ops.dense import plan as dense
from tritongemm.ops.dense.operation import GEMM
from tritongemm.runtime.torch_internals import carries_tangents

POOLS = (None, "max", "avg")


def conv2d(
    x: Operand,
    w: Operand,
    *,
    stride: int | Pair = 1,
    padding: int | Pair = 0,
    scale: torch.Tensor | float | None = None,
    bias: torch.Tensor | None = None,
    residual: Operand | None = None,
    residual_scale: float = 1,
    activation: str | Activation | None = None,
    pool: str | None = None,
    pool_size: int | Pair = 2,
    pool_stride: int | Pair = 2,
    pool_padding: int | Pair = 0,
    out_dtype: Dtype | None = None,
    config: TileConfig | None = None,
) -> Any:
    """`cast(pool(activation(scale * conv(x, w) + bias + residual_scale * residual)))`.

    The result is `[N, H', W', O]`. Types, `activation`, `out_dtype` and `config` are as for `gemm`.
    A size is one int, or a pair for height and width.

    Args:
        x, w: `[N, H, W, C]` and `[O, R, S, C]`, each int8, uint8 or packed.
        padding: counts as the value 0, also for `int1`.
        scale, bias: one value for each of O, or one for all.
        residual: has the result's shape before any pool, and may be packed.
        pool: None, `"max"` or `"avg"`, as torch's `max_pool2d` and `avg_pool2d`. An average is a
            float. Any pool but the default 2x2 one takes a second kernel.

    Example:
        >>> x = tg.pack(torch.full((1, 2, 3, 32), 3, device="cuda"), tg.uint2)
        >>> w = tg.pack(torch.full((1, 3, 3, 32), -1, device="cuda"), tg.int1)
        >>> tg.conv2d(x, w, padding=1).squeeze().tolist()
        [[-384, -576, -384], [-384, -576, -384]]
    """
    tensors, options = call_of(
        x, w, stride, padding, scale, bias, residual, residual_scale, activation,
        pool, pool_size, pool_stride, pool_padding, out_dtype, config,
    )  # fmt: skip
    if _needs_derivatives(tensors) and result_type(tensors, options).is_floating_point:
        return _with_torch_epilogue(tensors, options)
    return CONV2D.call(tensors, options)


def _pair(name: str, value: Any, least: int) -> Pair:
    sizes = value if isinstance(value, (tuple, list)) else (value, value)
    if len(sizes) != 2 or not all(map(is_size, sizes)):
        raise TypeError(f"{name} must be an int or a pair of ints, got {value!r}")
    height, width = sizes
    if not (least <= height < 2**15 and least <= width < 2**15):
        raise ValueError(f"{name} is {value}; it must be from {least} to {2**15 - 1}")
    return as_int(height), as_int(width)


def call_of(
    x: Any, w: Any, stride: Any, padding: Any, scale: Any, bias: Any, residual: Any,
    residual_scale: Any, activation: Any, pool: Any, pool_size: Any, pool_stride: Any,
    pool_padding: Any, out_dtype: Any, config: Any,
) -> tuple[Tensors, Options]:  # fmt: skip
    """Checks all of `conv2d`'s arguments that a traced call can check."""
    alpha = 1
    if checks.is_number(scale):
        alpha, scale = scale, None
    tensors = Tensors(x, w, scale, bias, residual)
    for name, tensor in zip(Tensors._fields, tensors, strict=True):
        if name in IMAGES and isinstance(tensor, PackedTensor):
            tensor_info.check_packed_rows(name, tensor)
        elif tensor is not None or name in ("x", "w"):
            dense_tensor(name, tensor)
    checks.check_options(out_dtype, None, config)
    if pool not in POOLS:
        raise ValueError(f"pool must be one of {POOLS}, got {pool!r}")
    size, border = _pair("pool_size", pool_size, 1), _pair("pool_padding", pool_padding, 0)
    if any(2 * pad > side for pad, side in zip(border, size, strict=True)):
        raise ValueError(
            f"pool_padding is {pool_padding}; it may be half of pool_size, {pool_size}"
        )
    return tensors, Options(
        alpha=schema.scalar("scale", alpha),
        beta=schema.scalar("residual_scale", residual_scale),
        out_dtype=out_dtype,
        config=config,
        activation=checks.activation_name(activation),
        pool=pool,
        stride=_pair("stride", stride, 1),
        padding=_pair("padding", padding, 0),
        pool_size=size,
        pool_stride=_pair("pool_stride", pool_stride, 1),
        pool_padding=border,
    )


def _needs_derivatives(tensors: Tensors) -> bool:
    floats = [
        x for x in epilogue_inputs(tensors) if isinstance(x, torch.Tensor) and x.is_floating_point()
    ]
    if torch.is_grad_enabled() and any(x.requires_grad for x in floats):
        return True
    return len(floats) > 0 and carries_tangents()


def _activated(values: torch.Tensor, activation: str | None) -> torch.Tensor:
    """Torch has no form of a user's activation, so for that `values` is the c of an empty GEMM."""
    if not is_users(activation):
        return unfused.activate(values, activation)
    a, b = values.new_empty(*values.shape[:-1], 0), values.new_empty(0, values.shape[-1])
    options = dense.Options(precision="ieee", activation=activation)
    return GEMM.call(dense.Tensors(a, b, c=values), options)


def _with_torch_epilogue(tensors: Tensors, options: Options) -> torch.Tensor:
    """For gradients. Integers have none, and those of the epilogue's inputs need the bare sums."""
    x, w, scale, bias, residual = tensors
    check_shapes(tensors, options)
    dtype: Any = result_type(tensors, options)
    wide = unfused.widened(
        dtype, *(term.dtype for term in epilogue_inputs(tensors) if term is not None)
    )
    bare = options._replace(alpha=1, beta=1, out_dtype=wide, activation=None, pool=None)
    product = CONV2D.call(Tensors(x, w), bare)
    values = unfused.epilogue(
        product, (False, False), None if residual is None else plain(residual),
        alpha=options.alpha, beta=options.beta, b_scale=scale, bias=bias,
    )  # fmt: skip
    values = _activated(values, options.activation)
    pooled = unfused.pool2d(
        values, options.pool, options.pool_size, options.pool_stride, options.pool_padding
    )
    return pooled.to(dtype).contiguous()
