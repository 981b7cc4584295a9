"""`conv2d`, and its operator."""

from typing import Any

import torch

from tritongemm.core.argument_checks import as_int, dense_tensor, is_size
from tritongemm.core.conv_geometry import Pair
from tritongemm.core.packing import PACKED_DTYPES, PackedDtype
from tritongemm.core.problem import Arguments
from tritongemm.core.tile_config import TileConfig
from tritongemm.formats.conversions import Content
from tritongemm.formats.tensor import (
    PackedTensor,
    content_of,
    data_and_sums,
    from_content,
    from_words,
    plain,
)
from tritongemm.kernels.dispatch.tuned import run_on
from tritongemm.ops.common import checks, schema, tensor_info, unfused
from tritongemm.ops.common import operation as flops
from tritongemm.ops.common.tensor_info import Dtype, Operand
from tritongemm.ops.conv import plan as conv_call
from tritongemm.ops.conv.plan import IMAGES, ConvCall, Given, Options
from tritongemm.runtime.operators import carries_tangents, define, is_plain

POOLS = (None, "max", "avg")

_SCHEMA = f"""(
    {", ".join(schema.operand_arguments(name) for name in IMAGES)}, Tensor? scale, Tensor? bias,
    Scalar alpha, Scalar beta, ScalarType? out_dtype, str? out_type, int[]? tile, str? activation,
    str? pool, int[] stride, int[] padding, int[] pool_size, int[] pool_stride, int[] pool_padding
) -> Tensor[]"""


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
    activation: str | None = None,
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
    given, options = call_of(
        x, w, stride, padding, scale, bias, residual, residual_scale, activation,
        pool, pool_size, pool_stride, pool_padding, out_dtype, config,
    )  # fmt: skip
    if _needs_derivatives(given) and conv_call.result_type(given, options).is_floating_point:
        return _with_torch_epilogue(given, options)
    return _convolve(given, options)


def _pair(name: str, value: Any, least: int) -> Pair:
    sizes = value if isinstance(value, (tuple, list)) else (value, value)
    if len(sizes) != 2 or not (is_size(sizes[0]) and is_size(sizes[1])):
        raise TypeError(f"{name} must be an int or a pair of ints, got {value!r}")
    if not (least <= sizes[0] < 2**15 and least <= sizes[1] < 2**15):
        raise ValueError(f"{name} is {value}; it must be from {least} to {2**15 - 1}")
    return as_int(sizes[0]), as_int(sizes[1])


def call_of(
    x: Any, w: Any, stride: Any, padding: Any, scale: Any, bias: Any, residual: Any,
    residual_scale: Any, activation: Any, pool: Any, pool_size: Any, pool_stride: Any,
    pool_padding: Any, out_dtype: Any, config: Any,
) -> tuple[Given, Options]:  # fmt: skip
    """Checks all of `conv2d`'s arguments that a traced call can check."""
    alpha = 1
    if checks.is_number(scale):
        alpha, scale = scale, None
    given = Given(x, w, scale, bias, residual)
    for name, tensor in zip(Given._fields, given, strict=True):
        if name in IMAGES and isinstance(tensor, PackedTensor):
            tensor_info.check_packed_rows(name, tensor)
        elif tensor is not None or name in ("x", "w"):
            dense_tensor(name, tensor)
    checks.check_options(activation, out_dtype, None, config)
    if pool not in POOLS:
        raise ValueError(f"pool must be one of {POOLS}, got {pool!r}")
    size, border = _pair("pool_size", pool_size, 1), _pair("pool_padding", pool_padding, 0)
    if 2 * border[0] > size[0] or 2 * border[1] > size[1]:
        raise ValueError(
            f"pool_padding is {pool_padding}; it may be half of pool_size, {pool_size}"
        )
    return given, Options(
        schema.scalar("scale", alpha), schema.scalar("residual_scale", residual_scale), None,
        out_dtype, config, activation, pool, _pair("stride", stride, 1),
        _pair("padding", padding, 0), size, _pair("pool_stride", pool_stride, 1), border,
    )  # fmt: skip


def _needs_derivatives(given: Given) -> bool:
    floats = [x for x in given[2:] if isinstance(x, torch.Tensor) and x.is_floating_point()]
    if torch.is_grad_enabled() and any(x.requires_grad for x in floats):
        return True
    return len(floats) > 0 and carries_tangents()


def _with_torch_epilogue(given: Given, options: Options) -> torch.Tensor:
    """Integers have no derivatives, and those of the terms need the bare product."""
    x, w, scale, bias, residual = given
    conv_call.check_shapes(given, options)
    dtype: Any = conv_call.result_type(given, options)
    wide = unfused.widened(dtype, *(term.dtype for term in given[2:] if term is not None))
    bare = options._replace(alpha=1, beta=1, out_dtype=wide, activation=None, pool=None)
    product = _convolve(Given(x, w, None, None, None), bare)
    values = unfused.epilogue(
        product, (False, False), None if residual is None else plain(residual),
        alpha=options.alpha, beta=options.beta, b_scale=scale, bias=bias,
        activation=options.activation,
    )  # fmt: skip
    pooled = unfused.pool2d(values, options.pool, *options[-3:])
    return pooled.to(dtype).contiguous()


def _convolve(given: Given, options: Options) -> Any:
    return _run(given, options) if is_plain(given) else _dispatch(given, options)


def _run(given: Given, options: Options) -> Any:
    call = ConvCall.known(given, options)
    if call.is_meta:
        return _dispatch(given, options)
    if call.staged:
        result = _run(*call.stage(given, options))
        return result.to(call.dtype) if "out" in call.staged else result
    beta = 0 if given.residual is None else options.beta
    if not call.has_floats:
        checks.check_integer_scalars(options.alpha, beta, ("scale", "residual_scale"))

    (x, x_sums), (w, w_sums) = data_and_sums(given.x), data_and_sums(given.w)
    terms = (None, given.scale, given.bias, data_and_sums(given.residual)[0])
    out = torch.empty(call.stored_shape, dtype=call.stored_dtype, device=call.device)
    arguments = Arguments(x, w, out, terms, float(options.alpha), float(beta), (x_sums, w_sums))
    run_on(call.device, call.run, arguments)
    return (
        from_words(out, call.dtype, call.shape[3]) if isinstance(call.dtype, PackedDtype) else out
    )


def _dispatch(given: Given, options: Options) -> Any:
    dtype, out_type = options.out_dtype, schema.packed_name(options.out_dtype)
    parts = _operator(
        *schema.operand_fields(given.x), *schema.operand_fields(given.w),
        *schema.operand_fields(given.residual), given.scale, given.bias,
        options.alpha, options.beta, None if out_type else dtype, out_type,
        schema.tile_as_ints(options.config), *options[5:],
    )  # fmt: skip
    if isinstance(dtype, PackedDtype):
        return from_content(parts[0], parts[1], dtype, given.w.shape[0])
    return parts[0]


def _parse(*arguments: Any) -> tuple[Given, Options]:
    x, w, residual = (schema.operand_from(*arguments[i : i + 4]) for i in (0, 4, 8))
    scale, bias, alpha, beta, out_dtype, out_type, tile, activation, pool, *pairs = arguments[12:]
    dtype, config = PACKED_DTYPES.get(out_type, out_dtype), schema.tile_from_ints(tile)
    sizes = [(down, across) for down, across in pairs]
    options = Options(alpha, beta, None, dtype, config, activation, pool, *sizes)
    return Given(x, w, scale, bias, residual), options


def _real(*arguments: Any) -> list[torch.Tensor]:
    result = _run(*_parse(*arguments))
    return list(content_of(result)) if isinstance(result, PackedTensor) else [result]


def _fake(*arguments: Any) -> list[torch.Tensor]:
    given, options = _parse(*arguments)
    tensor_info.one_device(conv_call.describe(given, fake=True))
    dtype, (*_, shape) = (
        conv_call.result_type(given, options),
        conv_call.check_shapes(given, options),
    )
    if isinstance(dtype, PackedDtype):
        return list(Content.empty(arguments[0], shape, dtype))
    return [arguments[0].new_empty(shape, dtype=dtype)]


def _multiply_adds(given: Given, options: Options) -> int:
    filters, *_ = conv_call.check_shapes(given, options)
    return filters.result_pixels * given.w.shape.numel()


_operator = define("conv2d", _real, _fake, schema=_SCHEMA)
flops.register(_operator, _parse, _multiply_adds)
