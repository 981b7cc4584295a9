"""The derivatives of `gemm`. They call `gemm` again, so they can be differentiated in turn."""

import functools
import math
from collections.abc import Collection, Mapping
from typing import Any

import torch

from tritongemm.core.dtypes import FLOAT8_DTYPES
from tritongemm.core.problem import Derivative
from tritongemm.device.epilogue.activations import ACTIVATIONS, is_users
from tritongemm.formats.tensor import plain
from tritongemm.ops.common import (
    activation_backward,
    dequantization,
    float_weights,
    scales,
    unfused,
)
from tritongemm.ops.common.autograd import Gradients, Recorded
from tritongemm.ops.common.type_rules import is_quantized_weight
from tritongemm.ops.dense.plan import INPUTS, Options, Tensors
from tritongemm.ops.dense.sharding import can_merge_rows

Tensor = torch.Tensor

_LINEAR = ("a", "b", "a_scale", "b_scale")  # up to the activation, the result is linear in each
_FACTORS = {*_LINEAR, "b_zero"}


def _torch_lacks_backward(options: Options) -> bool:
    return bool(options.gated) or is_users(options.activation)


def _needs_pre_activation(options: Options) -> bool:
    if _torch_lacks_backward(options):
        return True
    return bool(options.activation and not ACTIVATIONS[options.activation].backward_takes_output)


def needed(options: Options, wanted: Collection[str]) -> Collection[str]:
    """The tensors that these gradients need, by name."""
    if _needs_pre_activation(options):
        return INPUTS
    others = {other for name in _FACTORS.intersection(wanted) for other in _FACTORS - {name}}
    return others | {"out"} if options.activation else others


def _wide(call: Recorded) -> torch.dtype:
    return unfused.widened(*[form.dtype for form in call.described.values()])


def _matmul(call: Recorded, a: Tensor, b: Tensor, *terms: Tensor | None, **options: Any) -> Tensor:
    chosen = Options(alpha=call.options.alpha, precision=call.options.precision, **options)
    return call.multiply(Tensors(a, b, *terms), chosen)


def _before_activation(call: Recorded, values: Mapping[str, Any]) -> Tensor:
    options = call.options._replace(activation=None, gated=None, out_dtype=_wide(call), config=None)
    return call.multiply(Tensors(**{name: values.get(name) for name in INPUTS}), options)


def _product_with(call: Recorded, **changes: Tensor | None) -> Tensor:
    """The scaled product, without the bias or c, and with some factors replaced."""
    return _before_activation(call, {name: call.values[name] for name in _FACTORS} | changes)


def _derivative(call: Recorded) -> Derivative:
    return Derivative(call.options.activation, call.options.gated)


def _through_activation(call: Recorded, change: Tensor) -> Tensor:
    """Multiplies by the activation's slope. Unless a gate kept it, its input is computed again."""
    if _torch_lacks_backward(call.options):
        is_kept = call.kept is not None and not activation_backward.needs_recomputing()
        pre: Any = call.kept if is_kept else _before_activation(call, call.values)
        return activation_backward.gradient(change, pre, _derivative(call))
    if (name := call.options.activation) is None:
        return change
    activation = ACTIVATIONS[name]
    if activation.backward_takes_output:
        return activation.backward(change, call.values["out"].to(change.dtype))
    return activation.backward(change.to(_wide(call)), _before_activation(call, call.values))


def _matrix_shapes(call: Recorded) -> tuple[tuple[int, ...], ...]:
    """The shapes of a, b and the result, with the axes that a vector lacks."""
    a, b = call.described["a"].shape, call.described["b"].shape
    left, right = (1, *a) if len(a) == 1 else a, (*b, 1) if len(b) == 1 else b
    return left, right, (*torch.broadcast_shapes(left[:-2], right[:-2]), left[-2], right[-1])


def _result_matrices(call: Recorded) -> tuple[int, ...]:
    *_, result = _matrix_shapes(call)
    return result


def _summed_for(call: Recorded, name: str, grad: Tensor) -> Tensor:
    """Sums over the axes that this input is broadcast along, in the wider of the two types."""
    shape, dtype, _ = call.described[name]
    laid: tuple[int, ...] = (*shape, 1) if name == "a_scale" and len(shape) == 1 else shape
    laid = (1,) * (grad.ndim - len(laid)) + tuple(laid)
    if axes := [axis for axis, size in enumerate(laid) if size == 1]:
        grad = grad.sum(axes, dtype=max(grad.dtype, dtype, key=lambda each: each.itemsize))
    return grad.reshape(shape)


def _b_gradient(call: Recorded, grad: Tensor, **options: Any) -> Tensor:
    left_shape, right_shape, _ = _matrix_shapes(call)
    a = call.values["a"].reshape(left_shape)
    if len(right_shape) == 2 and can_merge_rows(a) and can_merge_rows(grad):
        rows = math.prod(left_shape[:-1])  # one long K, rather than a gradient for each matrix
        a, grad = a.reshape(rows, a.shape[-1]), grad.reshape(rows, grad.shape[-1])
    if call.described["b"].is_column_major:  # in b's own layout, or autograd would copy it
        transposed = _matmul(call, grad.transpose(-1, -2), a, **options)
        return transposed.transpose(-1, -2).sum_to_size(right_shape)
    return _matmul(call, a.mT, grad, **options).sum_to_size(right_shape)


def _constant_weights(call: Recorded, value: int) -> Tensor:
    return call.values["a"].new_full((), value, dtype=torch.int8).expand(call.described["b"].shape)


def _scale_gradients(call: Recorded, grad: Tensor, wanted: Collection[str]) -> Gradients:
    grads = {}
    for name in ("a_scale",) if call.options.group_size else ("a_scale", "b_scale", "b_zero"):
        if name in wanted:
            changes = {"b": _constant_weights(call, -1)} if name == "b_zero" else {}
            slope = _product_with(call, **changes, **{name: None}).reshape(grad.shape)
            grads[name] = _summed_for(call, name, grad * slope)
    return grads


def _through_quantized(call: Recorded, grad: Tensor) -> Tensor:
    """The gradient of a. Small scales would flush `grad`, so they come after its product."""
    (_, right_shape, _), dtype = _matrix_shapes(call), call.described["a"].dtype
    b, a_scale, b_scale, b_zero = (call.values[name] for name in ("b", *scales.NAMES))
    b = b if len(b.shape) > 1 else plain(b).reshape(right_shape)
    weights, factor = float_weights.for_backward(b, dtype, b_scale, b_zero, call.options.group_size)
    return _matmul(call, grad.to(dtype), weights, a_scale, factor)


def _operand_gradients(call: Recorded, grad: Tensor, wanted: Collection[str]) -> Gradients:
    """The gradients of a and b, and of grouped scales and zero points."""
    grads, wide, (shape, dtype, _) = {}, _wide(call), call.described["a"]
    left_shape, right_shape, _ = _matrix_shapes(call)
    a_scale, b_scale = call.values["a_scale"], call.values["b_scale"]
    quantized = is_quantized_weight(call.described["b"].dtype)
    if quantized and "a" in wanted:
        grads["a"] = _through_quantized(call, grad).sum_to_size(left_shape).reshape(shape)
    if not (wanted := set(wanted) - grads.keys()):
        return grads
    # The small scales of quantized weights would flush the gradient, so they stay with b.
    factors = {"a_scale": a_scale, "b_scale": None if quantized else b_scale}
    if any(factor is not None for factor in factors.values()):
        grad = unfused.epilogue(grad.to(wide), (False, False), **factors)
    grad = grad.to(dtype)
    if "a" in wanted:
        product = _matmul(call, grad, call.values["b"].reshape(right_shape).mT)
        grads["a"] = product.sum_to_size(left_shape).reshape(shape)
    if quantized and not call.options.group_size and "b" in wanted and b_scale is not None:
        grad, quantized = (grad * b_scale.to(wide)).to(dtype), False
    if quantized:
        of_floats = _b_gradient(call, grad, out_dtype=wide)
        grads |= dequantization.Operand(call, "b", scales.NAMES).chain(of_floats, wanted)
    elif "b" in wanted:
        grads["b"] = _b_gradient(call, grad).reshape(call.described["b"].shape)
    return grads


def _transposed(call: Recorded, grad: Tensor, wanted: Collection[str]) -> Gradients:
    """The Jacobian's transpose times `grad`."""
    grads = {}
    grad = _through_activation(call, grad.to(_wide(call)) if grad.itemsize == 1 else grad)
    if "c" in wanted:
        summed, beta = _summed_for(call, "c", grad), call.options.beta
        grads["c"] = summed if beta == 1 else summed * beta
    grad = grad.reshape(_result_matrices(call))
    if "bias" in wanted:
        grads["bias"] = _summed_for(call, "bias", grad)
    grads |= _scale_gradients(call, grad, wanted)
    if rest := set(wanted) - grads.keys():
        grads |= _operand_gradients(call, grad, rest)
    return grads


def gradients(call: Recorded, grad: Tensor, wanted: Collection[str]) -> Gradients:
    if call.described["a"].dtype in FLOAT8_DTYPES:
        by_group = scales.NAMES if call.options.group_size else ()
        dtype = dequantization.float_type(grad.dtype)
        return dequantization.through_floats(_transposed, call, grad, wanted, by_group, dtype)
    if not grad.is_complex():
        return _transposed(call, grad, wanted)
    return {  # the Jacobian's adjoint
        name: x.conj_physical() if call.described[name].dtype.is_complex else x.real
        for name, x in _transposed(call, grad.conj_physical(), wanted).items()
    }


def tangent(call: Recorded, tangents: Mapping[str, Tensor]) -> Tensor:
    (shape, dtype, _), gated = call.described["out"], call.options.gated
    shape = torch.Size([*shape[:-1], 2 * shape[-1]]) if gated else shape
    parts = [_product_with(call, **{name: tangents[name]}) for name in _LINEAR if name in tangents]
    if "b_zero" in tangents:
        parts.append(_product_with(call, b=_constant_weights(call, 0), b_zero=tangents["b_zero"]))
    if "bias" in tangents:
        parts.append(tangents["bias"].expand(_result_matrices(call)).reshape(shape))
    if "c" in tangents:
        parts.append(call.options.beta * tangents["c"].expand(shape))
    total = functools.reduce(torch.add, (part.to(_wide(call)) for part in parts))
    if _torch_lacks_backward(call.options):
        pre = _before_activation(call, call.values)
        return activation_backward.tangent(total, pre, _derivative(call)).to(dtype)
    return _through_activation(call, total).to(dtype)
