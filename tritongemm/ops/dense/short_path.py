"""Dense calls on the short path: a product with any scales, bias and activation."""

from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from tritongemm.core.dtypes import FLOAT_DTYPES
from tritongemm.core.packing import PACKED_BY_NAME
from tritongemm.formats.quantized import from_stored
from tritongemm.ops.common.plan_cache import cached_plan
from tritongemm.ops.common.short_path import Shortcut, short_call
from tritongemm.ops.dense.operation import GEMM
from tritongemm.ops.dense.plan import DensePlan, Options, Tensors
from tritongemm.runtime.recording import Replay
from tritongemm.runtime.torch_internals import (
    carries_tangents,
    functorch_is_active,
    is_legacy_batched,
)

Tensor = torch.Tensor


class Form(NamedTuple):
    """What a short call's tensors leave unsaid."""

    has_bias: bool = False
    is_weight: bool = False  # b is `[N, K]`, as a layer has it
    activation: str | None = None
    out_dtype: Any = None
    gated: str | None = None


PLAIN = Form()


def shortcut(tensors: Tensors, options: Options, kind: type[DensePlan] = DensePlan) -> Shortcut:
    """For a call with no `out`, `c`, alpha or beta. It records no gradients."""
    a, b, bias, rows = tensors.a, tensors.b, tensors.bias, None
    by_column = tensors.a_scale is None and all(
        x is None or x.ndim < 2 + (x is not bias) for x in (bias, tensors.b_scale)
    )
    if a.ndim > 2 and len(b.shape) == 2 and a.is_contiguous() and by_column:
        # As one matrix, all batches with this many rows share a plan.
        rows, tensors = a.shape[:-1], tensors._replace(a=a.flatten(0, -2))
    sized = cached_plan(kind, tensors, options)
    if (program := sized.program) is None or not isinstance(sized.plan.dtype, torch.dtype):
        return Shortcut(None, sized.is_provisional)
    if rows is None:
        return Shortcut(sized.run, sized.is_provisional)
    entries = program.reshaped(sized.entries, (*rows, b.shape[1] // (2 if options.gated else 1)))
    return Shortcut(program.replay(entries), sized.is_provisional)


def needs_gradients(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any([x is not None and x.requires_grad for x in tensors])


def prepare_product(form: Form, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Shortcut:
    _, is_weight, activation, out_dtype, gated = form
    if records := needs_gradients(a, b, bias):
        is_linear = activation is out_dtype is gated is None and a.dtype == b.dtype in FLOAT_DTYPES
        if not (is_linear and a.ndim > 1 and b.ndim == 2):
            return Shortcut(None)
        if bias is not None and bias.shape != (b.shape[0 if is_weight else 1],):
            return Shortcut(None)
    tensors = Tensors(a, b.T if is_weight else b, bias=bias)
    run, is_provisional = shortcut(
        tensors, Options(out_dtype=out_dtype, activation=activation, gated=gated)
    )
    if not (run and records):
        return Shortcut(run, is_provisional)
    return Shortcut(
        lambda given, addresses, *_: _Product.apply((run, addresses, is_weight), *given),
        is_provisional,
    )


def _prepare_scaled(key: tuple[Any, ...], a: Tensor, b: Tensor, *present: Tensor) -> Shortcut:
    if needs_gradients(a, b, *present):
        return Shortcut(None)
    (precision, out_dtype, activation, group_size, gated), *are_absent = key
    take = iter(present).__next__
    tensors = Tensors(a, b, *[None if is_absent else take() for is_absent in are_absent])
    options = Options(1, 1, precision, out_dtype, None, activation, group_size, gated=gated)
    return shortcut(tensors, options)


def scaled_product(
    form: tuple[Any, ...], a: Any, b: Any, a_scale: Any, b_scale: Any, bias: Any
) -> Tensor | None:
    """`form` has the options that `_prepare_scaled` names. None if it takes the general path."""
    if is_dynamo_compiling():
        return None
    key = form, a_scale is None, b_scale is None, bias is None
    terms = [x for x in (a_scale, b_scale, bias) if x is not None]
    return short_call(_prepare_scaled, key, a, b, *terms)


def _prepare_weight_only(key: tuple[Any, ...], x: Tensor, qdata: Tensor, *rest: Tensor) -> Shortcut:
    if x.dtype not in FLOAT_DTYPES or x.is_neg() or needs_gradients(x, *rest):
        return Shortcut(None)
    (dtype, length, group_size, *are_absent), take = key, iter(rest).__next__
    sums, a_scale, b_scale, bias, zero = (None if absent else take() for absent in are_absent)
    b = from_stored(qdata, sums, dtype, length).T
    tensors = Tensors(x, b, a_scale, b_scale, bias, None, zero)
    return shortcut(tensors, Options(group_size=group_size, wide_a=True))


def weight_only_product(
    x: Any, qdata: Tensor, sums: Tensor | None, dtype: Any, length: int, group_size: int | None,
    a_scale: Any, b_scale: Any, bias: Any, zero: Any,
) -> Tensor | None:  # fmt: skip
    """`x` by a layer's stored weights. None if it must take the general path."""
    if is_dynamo_compiling():  # as short as `_traced`, and for the same reason
        if not (isinstance(x, Tensor) and x.dtype in FLOAT_DTYPES and x.shape[-1:] == (length,)):
            return None
        if sums is None or carries_tangents() or functorch_is_active():
            return None
        return _OPERATOR(
            x, qdata, group_size, a_scale, b_scale, bias, None, zero, 1, 1, None, None, None, None,
            None, sums, None, dtype.name, None, length,
        )  # fmt: skip
    key = (
        dtype, length, group_size, sums is None, a_scale is None, b_scale is None, bias is None,
        zero is None,
    )  # fmt: skip
    rest = [each for each in (sums, a_scale, b_scale, bias, zero) if each is not None]
    return short_call(_prepare_weight_only, key, x, qdata, *rest)


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    """Unlike the public function it ignores autocast, which the forward pass has applied."""
    # Under `is_grads_batched`, no transform is active that a plain call could detect.
    if is_legacy_batched(a) or is_legacy_batched(b):
        return GEMM.call_operator(Tensors(a, b), Options())
    if (result := short_call(prepare_product, PLAIN, a, b)) is not None:
        return result
    return GEMM.call(Tensors(a, b), Options())


class _Product(torch.autograd.Function):
    """`a @ b + bias`, for a matrix b. The general derivatives would take longer than its GEMMs."""

    @staticmethod
    def forward(
        ctx: Any, call: tuple[Replay, list[int], bool], a: Tensor, b: Tensor, *bias: Tensor
    ) -> Tensor:
        run, addresses, is_weight = call
        needs = ctx.needs_input_grad
        ctx.save_for_backward(a if needs[2] else None, b if needs[1] else None)
        ctx.form = is_weight, b.stride(0) == 1, bias and bias[0].dtype
        return run((a, b, *bias), addresses, 1.0, 0.0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (a, b), (is_weight, is_column_major, bias_dtype) = ctx.saved_tensors, ctx.form
        a_grad = b_grad = None
        if 0 in grad.stride():  # as a sum's is. Only the slowest kernel reads such an operand
            grad = grad.contiguous()
        if b is not None:
            a_grad = _matmul(grad, b if is_weight else b.t())
        rows = _as_rows(grad)
        if a is not None:
            # In b's own layout, or autograd would copy it.
            left, right = (_as_rows(a), rows)[:: 1 if is_weight == is_column_major else -1]
            b_grad = _matmul(left.t(), right)
            b_grad = b_grad.t() if is_column_major else b_grad
        if not bias_dtype:
            return None, a_grad, b_grad
        wider = bias_dtype if bias_dtype.itemsize > grad.itemsize else None
        return None, a_grad, b_grad, rows.sum(0, dtype=wider) if ctx.needs_input_grad[3] else None


def _as_rows(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.reshape(x.shape[:-1].numel(), x.shape[-1])


def product(form: Any, a: Any, b: Any, bias: Any) -> Tensor | None:
    """The result of a call of this `Form`, or None if it must take the general path."""
    if is_dynamo_compiling():
        return _traced(form, a, b, bias)
    if bias is None:
        return short_call(prepare_product, form, a, b)
    return short_call(prepare_product, form, a, b, bias)


def _traced(form: Any, a: Any, b: Any, bias: Any) -> Tensor | None:
    """Each call of compiled code checks all the Python that Dynamo traced, so this is short."""
    _, is_weight, activation, out_dtype, gated = form
    if not all(isinstance(x, torch.Tensor) for x in (a, b, a if bias is None else bias)):
        return None
    is_usual = a.dtype == b.dtype and a.is_floating_point() and a.element_size() > 1
    if not (is_usual and out_dtype is None and gated is None):
        return None
    if carries_tangents() or functorch_is_active():
        return None
    b = b.T if is_weight else b
    return _OPERATOR(a, b, None, None, None, bias, None, None, 1, 1, activation, *[None] * 8, 0)


def _for_operator(
    a: Tensor, b: Tensor, group_size: Any, a_scale: Any, b_scale: Any, bias: Any, c: Any,
    b_zero: Any, alpha: Any, beta: Any, activation: Any, out_dtype: Any, precision: Any, tile: Any,
    a_sums: Any, b_sums: Any, a_type: Any, b_type: Any, out_type: Any, k: Any,
) -> Tensor | None:  # fmt: skip
    """The short path for the operator's arguments, which is how compiled code calls it."""
    if not (c is tile is a_sums is out_type is None and type(alpha) is int and alpha == 1):
        return None
    if b_sums is not None and activation is out_dtype is precision is None:
        terms = a_scale, b_scale, bias, b_zero
        return weight_only_product(a, b, b_sums, PACKED_BY_NAME[b_type], k, group_size, *terms)
    if not (b_zero is b_sums is None):
        return None
    if not (group_size is a_scale is b_scale is precision is None):
        form = precision, out_dtype, activation, group_size, None
        return scaled_product(form, a, b, a_scale, b_scale, bias)
    if bias is None:
        return short_call(prepare_product, (False, False, activation, out_dtype, None), a, b)
    return short_call(prepare_product, (True, False, activation, out_dtype, None), a, b, bias)


GEMM.bypass_dispatcher(_for_operator)
_OPERATOR = GEMM.operator
