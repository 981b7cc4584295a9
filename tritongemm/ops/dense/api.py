"""The public functions `matmul` and `gemm`."""

from typing import Any

import torch

from tritongemm.core.bundles import maker
from tritongemm.core.tile_config import TileConfig
from tritongemm.device.epilogue.activation import Activation
from tritongemm.ops.common.autocast import operands
from tritongemm.ops.common.checks import activation_name, check_group_size
from tritongemm.ops.common.tensor_info import Dtype, Operand
from tritongemm.ops.dense.operation import GATED_GEMM, GEMM
from tritongemm.ops.dense.plan import Options, Tensors
from tritongemm.ops.dense.short_path import PLAIN, product, scaled_product

_tensors, _options = maker(Tensors), maker(Options)
_NO_MORE = Options()[Options._fields.index("activation") :]


def matmul(
    a: Operand,
    b: Operand,
    *,
    out: torch.Tensor | None = None,
    out_dtype: Dtype | None = None,
    precision: str | None = None,
    config: TileConfig | None = None,
) -> Any:
    """`a @ b`, with `torch.matmul`'s rules for vectors and batches.

    Args:
        a, b: both float16, bfloat16, float32, float64, complex64 or complex128, with any strides;
            or each int8, uint8 or a `PackedTensor` that is packed along K. Or each float8, as
            e4m3fn or e5m2. Or weights only: `a` is float16 or bfloat16, and `b` is int8, float8 or
            packed.
        out: where to write; it must have the result's shape and overlap no input.
        out_dtype: by default the operands' type, int32 for integers and bfloat16 for float8. A
            packed type gives a `PackedTensor`, ready to be the next `a`.
        precision: for float32, `"ieee"`, `"tf32"`, `"tf32x3"` or `"emulated"`. None follows
            `torch.backends.cuda.matmul.fp32_precision`. For float64, `"ieee"` or `"emulated"`:
            int8 products wherever they are faster and keep the type's error bound. A complex
            type takes those of its parts. Float8 sums reach float32 every 128 of K, unless this is
            `"fast"`.
        config: a tile to use instead of the tuned one.

    Example:
        >>> a = torch.tensor([[1.0, 2.0], [3.0, 4.0]], device="cuda")
        >>> tg.matmul(a, a.T).tolist()
        [[5.0, 11.0], [11.0, 25.0]]
    """
    a, b = operands(a, b, out, precision)
    is_common = out is out_dtype is precision is config is None
    if is_common and (result := product(PLAIN, a, b, None)) is not None:
        return result
    tensors = _tensors((a, b, None, None, None, None, None, out))
    return GEMM.call(tensors, _options((1, 1, precision, out_dtype, config, *_NO_MORE)))


def gemm(
    a: Operand,
    b: Operand,
    c: torch.Tensor | None = None,
    *,
    alpha: complex = 1,
    beta: complex = 1,
    a_scale: torch.Tensor | None = None,
    b_scale: torch.Tensor | None = None,
    b_zero: torch.Tensor | None = None,
    group_size: int | None = None,
    bias: torch.Tensor | None = None,
    activation: str | Activation | None = None,
    gated: str | None = None,
    out: torch.Tensor | None = None,
    out_dtype: Dtype | None = None,
    precision: str | None = None,
    config: TileConfig | None = None,
) -> Any:
    """`cast(activation(alpha * a_scale * (a @ b) * b_scale + bias + beta * c))`, fused.

    The epilogue runs in float32; in float64 if an operand, a term or the result is; and in
    integers when every term is an integer. A cast to an integer type rounds half to even,
    saturates, and turns NaN into 0. Complex operands take complex terms too, and no activation.
    The arguments that `matmul` has mean the same here.

    Args:
        c: broadcasts to the result, and may be `out`. With `beta=0` it is never read.
        a_scale: broadcasts to `[..., M, 1]`; a 1-D one is per row.
        b_scale, bias: broadcast to `[..., 1, N]`.
        b_zero: for weight-only GEMMs, where `b` stands for `(b - b_zero) * b_scale`.
        group_size: the length g of K that shares a scale: a multiple of 16 for weights only, and of
            32 for float8. `b_scale` and `b_zero` are then `[ceil(K / g), N]`, or `b_scale` alone is
            `[ceil(K / g), ceil(N / g)]` for square blocks. A float8 `a` has an `a_scale` of
            `[..., M, ceil(K / g)]`.
        activation: None, `"relu"`, `"gelu"`, `"gelu_tanh"`, `"silu"` or an `Activation`.
        gated: the result is `activation(gate) * up`, with N/2 columns. With `"halves"` the gates
            are the first N/2 columns, and with `"interleaved"` the even ones. The scales, `bias`
            and `c` come before that, and have all N.

    Example:
        >>> a = torch.tensor([[1.0, 2.0], [3.0, 4.0]], device="cuda")
        >>> bias = torch.tensor([-6.0, 1.0], device="cuda")
        >>> tg.gemm(a, a.T, bias=bias, activation="relu").tolist()
        [[0.0, 12.0], [5.0, 26.0]]
    """
    a, b = operands(a, b, out, precision)
    if activation is not None:
        activation = activation_name(activation)
    if group_size is not None:  # the caches would take 128.0 for 128
        check_group_size(group_size)
    if c is b_zero is config is out is None and type(alpha) is type(beta) is int and alpha == 1:
        if a_scale is b_scale is group_size is precision is None:
            result = product((bias is not None, False, activation, out_dtype, gated), a, b, bias)
        else:
            form = precision, out_dtype, activation, group_size, gated
            result = scaled_product(form, a, b, a_scale, b_scale, bias)
        if result is not None:
            return result
    return (GEMM if gated is None else GATED_GEMM).call(
        _tensors((a, b, a_scale, b_scale, bias, c, b_zero, out)),
        _options(
            (
                alpha,
                beta,
                precision,
                out_dtype,
                config,
                activation,
                group_size,
                False,
                gated,
                False,
                None,
                None,
            )
        ),
    )
