"""A `QuantLinear` on the short path, which serves the calls that need no gradients."""

from collections.abc import Sequence
from typing import Any

import torch

from tritongemm.core.dtypes import FLOAT_DTYPES
from tritongemm.core.packing import PackedDtype
from tritongemm.formats.tensor import from_content
from tritongemm.nn import quantize_rows
from tritongemm.ops.common.short_path import Shortcut
from tritongemm.ops.dense.plan import Options, Tensors
from tritongemm.ops.dense.short_path import needs_gradients, shortcut

Tensor = torch.Tensor


def prepare_layer(form: tuple[Any, ...], x: Tensor, qdata: Tensor, *rest: Tensor) -> Shortcut:
    """`rest` has those of the layer's sums, scale, bias and zero that exist."""
    weight_dtype, in_features, group_size, activation_dtype, lacks_bias, lacks_zero = form
    if x.dtype not in FLOAT_DTYPES or not x.numel() or needs_gradients(x, *rest):
        return Shortcut(None)
    take = iter(rest).__next__
    b: Any = qdata.T
    if isinstance(weight_dtype, PackedDtype):
        b = from_content(qdata, take(), weight_dtype, in_features, transposed=True)
    scale, bias, zero = take(), None if lacks_bias else take(), None if lacks_zero else take()
    tensors = Tensors(x, b, b_scale=scale, bias=bias, b_zero=zero)
    if activation_dtype is None:
        return shortcut(tensors, Options(group_size=group_size, wide_a=True))
    if activation_dtype is not torch.int8 or not x.is_contiguous():
        return Shortcut(None)
    return _with_int8_activations(tensors, scale_at=1 + isinstance(weight_dtype, PackedDtype))


def _with_int8_activations(tensors: Tensors, scale_at: int) -> Shortcut:
    """`scale_at` counts the layer's tensors that come before the rows' scales in the GEMM's."""
    x = tensors.a
    rows = x.view(-1, x.shape[-1])
    quantizing, (values, scales) = (
        quantize_rows.plan_for(rows, 8),
        quantize_rows.blank_results(rows, 8),
    )
    multiply, plans = shortcut(
        tensors._replace(a=values, a_scale=scales), Options(out_dtype=x.dtype), x.shape[:-1]
    )
    if not (multiply and quantizing.program):
        return Shortcut(None, plans)
    quantize, cut = quantizing.run, 1 + scale_at

    def run(given: Sequence[Tensor], addresses: Sequence[int], alpha: float, beta: float) -> Any:
        values, scales = quantize(given[:1], addresses[:1], alpha, beta)
        return multiply(
            (values, *given[1:cut], scales, *given[cut:]),
            (values.data_ptr(), *addresses[1:cut], scales.data_ptr(), *addresses[cut:]),
            alpha,
            beta,
        )

    return Shortcut(run, plans)
