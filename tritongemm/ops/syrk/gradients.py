"""The derivatives of `syrk`. They call `gemm`, so they can be differentiated in turn."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from tritongemm.ops.common import dequantization, unfused
from tritongemm.ops.common.autograd import Gradients, Recorded
from tritongemm.ops.common.type_rules import is_complex_scalar
from tritongemm.ops.dense.operation import GEMM
from tritongemm.ops.dense.plan import Options, Tensors
from tritongemm.ops.syrk.plan import in_triangle
from tritongemm.runtime.torch_internals import is_legacy_batched

Tensor = torch.Tensor


def needed(options: Options, wanted: Collection[str]) -> Collection[str]:
    return {"a"}.intersection(wanted)


def _matmul(call: Recorded, a: Tensor, b: Tensor, **options: Any) -> Tensor:
    # Under `is_grads_batched`, no transform is active that a plain call could detect.
    multiply = GEMM.call_operator if is_legacy_batched(a) else GEMM.call
    return multiply(Tensors(a, b), Options(precision=call.options.precision, **options))


def _conjugate(scalar: Any) -> Any:
    return complex(scalar).conjugate() if is_complex_scalar(scalar) else scalar


def _a_gradient(call: Recorded, grad: Tensor) -> Tensor:
    """a is both factors, and one product serves for the two."""
    a, alpha = call.values["a"], call.options.alpha
    if a.itemsize == 1:
        a = a.to(dequantization.float_type(grad.dtype))
    if is_complex_scalar(alpha):
        grad, alpha = grad * _conjugate(alpha), 1
    # Halved first, so that the sum cannot overflow float16.
    return _matmul(call, (grad / 2 + grad.mH / 2).to(a.dtype), a, alpha=2 * alpha)


def gradients(call: Recorded, grad: Tensor, wanted: Collection[str]) -> Gradients:
    grads, fill = {}, call.options.fill
    grad = grad.float() if grad.itemsize == 1 else grad
    if "a" in wanted:
        grads["a"] = _a_gradient(call, in_triangle(grad, fill))
    if "c" in wanted:
        shape, dtype, _ = call.described["c"]
        grad = grad.to(unfused.widened(grad.dtype, dtype))
        summed = in_triangle(grad * _conjugate(call.options.beta), fill, grad).sum_to_size(shape)
        grads["c"] = summed if dtype.is_complex else summed.real
    return grads


def tangent(call: Recorded, tangents: Mapping[str, Tensor]) -> Tensor:
    shape, dtype, _ = call.described["out"]
    wide = unfused.widened(*[form.dtype for form in call.described.values()])
    parts, of_c = [], tangents["c"].to(wide).expand(shape) if "c" in tangents else None
    if "a" in tangents:
        half = _matmul(call, tangents["a"], call.values["a"].mH, out_dtype=wide)
        parts.append(call.options.alpha * (half + half.mH))
    if of_c is not None:
        parts.append(call.options.beta * of_c)
    return in_triangle(sum(parts[1:], parts[0]), call.options.fill, of_c).to(dtype)
