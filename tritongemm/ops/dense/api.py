"""`matmul` and `gemm`."""

import functools
from typing import Any

import torch

from tritongemm.core.problem import Arguments, IndexLayouts
from tritongemm.core.tile_config import TileConfig
from tritongemm.formats.tensor import cast_and_pack, data_and_sums, from_words
from tritongemm.kernels.dispatch.tuned import run_on
from tritongemm.ops.common import autocast, checks, graph_capture
from tritongemm.ops.common.plan_cache import known_call, known_pair
from tritongemm.ops.common.tensor_info import Dtype, Operand
from tritongemm.ops.dense import complex_gemm
from tritongemm.ops.dense import operation as dense_operator
from tritongemm.ops.dense.plan import DenseCall, Options
from tritongemm.runtime.launch import allocate
from tritongemm.runtime.operators import is_plain

_NO_LOOKUPS = IndexLayouts()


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
            or each int8, uint8 or a `PackedTensor` that is packed along K. Or weights only: `a`
            is float16 or bfloat16, and `b` is int8 or packed.
        out: where to write; it must have the result's shape and overlap no input.
        out_dtype: by default the operands' type, and int32 for integers. A packed type gives a
            `PackedTensor`, ready to be the next `a`.
        precision: for float32, `"ieee"`, `"tf32"` or `"tf32x3"`. None follows
            `torch.backends.cuda.matmul.fp32_precision`. For float64, `"ieee"` or `"emulated"`:
            int8 products wherever they are faster and keep float64's error bound. A complex
            type takes those of its parts.
        config: a tile to use instead of the tuned one.

    Example:
        >>> a = torch.tensor([[1.0, 2.0], [3.0, 4.0]], device="cuda")
        >>> tg.matmul(a, a.T).tolist()
        [[5.0, 11.0], [11.0, 25.0]]
    """
    a, b = autocast.operands(a, b, out, precision)
    options = (1, 1, precision, out_dtype, config, None, None, False)
    look_up = known_pair if out is out_dtype is precision is config is None else known_call
    return _multiply((a, b, None, None, None, None, None, out), options, look_up)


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
    activation: str | None = None,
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
        b_zero, group_size: for weights-only products. With `group_size`, a multiple of 32,
            `b_scale` and `b_zero` are `[ceil(K / group_size), N]`, and `b` stands for
            `(b - b_zero) * b_scale`, each by its group's row.
        activation: None, `"relu"`, `"gelu"`, `"gelu_tanh"` or `"silu"`.

    Example:
        >>> a = torch.tensor([[1.0, 2.0], [3.0, 4.0]], device="cuda")
        >>> bias = torch.tensor([-6.0, 1.0], device="cuda")
        >>> tg.gemm(a, a.T, bias=bias, activation="relu").tolist()
        [[0.0, 12.0], [5.0, 26.0]]
    """
    a, b = autocast.operands(a, b, out, precision)
    options = (alpha, beta, precision, out_dtype, config, activation, group_size, False)
    return _multiply((a, b, a_scale, b_scale, bias, c, b_zero, out), options)


def weights_only_linear(
    x: torch.Tensor, weights: Operand, scale: torch.Tensor, zero: torch.Tensor | None,
    group_size: int | None, bias: torch.Tensor | None,
) -> torch.Tensor:  # fmt: skip
    """`gemm` for a layer, whose input may also be float32 or float64, and keeps its precision."""
    options = (1, 1, None, None, None, None, group_size, True)
    return _multiply((x, weights, None, scale, bias, None, zero, None), options)


def _multiply(given: Any, options: tuple[Any, ...], look_up: Any = known_call) -> Any:
    if is_plain(given):
        return _run(given, options, look_up)
    return dense_operator.dispatch(_OPERATION, given, Options(*options))


def _run(given: Any, options: tuple[Any, ...], look_up: Any = known_call) -> Any:
    """Every call takes this path, and small products are bound by it: keep it short."""
    call: DenseCall = look_up(DenseCall, given, options)
    if call.is_meta:
        return dense_operator.dispatch(_OPERATION, given, Options(*options))
    a, b, _, b_scale, _, c, b_zero, out = given
    alpha, beta = options[0], options[1] if c is not None else 0
    if call.in_integers:
        checks.check_integer_scalars(alpha, beta)
    if call.requires_grad and torch.is_grad_enabled():
        checks.refuse_out_with_gradients(out)
        return _OPERATION.record(given, Options(*options))

    if b_scale is not None:
        graph_capture.note(b_scale)
    sums: tuple[torch.Tensor | None, ...] = (None, None)
    if call.has_packed_operand:
        (a, b), sums = zip(data_and_sums(a), data_and_sums(b), strict=True)
    if out is None:
        out = allocate(call.stored_shape, call.strides, call.stored_dtype, call.device)
    else:
        call.guard.check((a, b, *given[2:]), out)
        torch.autograd.graph.increment_version(out)
    if call.staged:
        staged = call.stage(given, Options(*options))
        if call.is_complex:
            multiply_into = functools.partial(_run_into, *staged)
            return complex_gemm.finish(multiply_into, given, alpha, beta, out)
        result = _run(*staged)
        return cast_and_pack(result, call.packing.dtype) if call.packing else out.copy_(result)

    decoding = b_scale, b_zero
    fields = (a, b, out, given[2:6], float(alpha), float(beta), sums, _NO_LOOKUPS, decoding)
    run_on(call.device, call.product.run, tuple.__new__(Arguments, fields))
    return from_words(out, call.packing.dtype, call.shape[-1]) if call.packing else out


def _run_into(given: Any, options: tuple[Any, ...], out: torch.Tensor) -> None:
    """A closure in `_run` would cost every call its cells."""
    _run((*given[:-1], out), options)


_OPERATION = dense_operator.register(_multiply, _run)
