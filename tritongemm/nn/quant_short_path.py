"""A `QuantLinear` on the short path, which serves the calls that need no gradients."""

from typing import Any

import torch

from tritongemm.core.dtypes import FLOAT_DTYPES, accumulator_of
from tritongemm.core.packing import PackedDtype
from tritongemm.formats.tensor import from_content
from tritongemm.nn import quantize_rows
from tritongemm.ops.common.short_path import Shortcut
from tritongemm.ops.common.tensor_info import TensorInfo
from tritongemm.ops.dense.plan import DensePlan, Options, Tensors
from tritongemm.ops.dense.short_path import needs_gradients, shortcut

Tensor = torch.Tensor


def prepare_layer(form: tuple[Any, ...], x: Tensor, qdata: Tensor, *rest: Tensor) -> Shortcut:
    """`rest` has those of the layer's sums, scale, bias and zero that exist."""
    weight_dtype, in_features, group_size, activation_dtype, lacks_bias, lacks_zero = form
    if x.dtype not in FLOAT_DTYPES or x.is_neg() or needs_gradients(x, *rest):
        return Shortcut(None)
    take = iter(rest).__next__
    b: Any = qdata.T
    if isinstance(weight_dtype, PackedDtype):
        b = from_content(qdata, take(), weight_dtype, in_features, transposed=True)
    scale, bias, zero = take(), None if lacks_bias else take(), None if lacks_zero else take()
    tensors = Tensors(x, b, b_scale=scale, bias=bias, b_zero=zero)
    if activation_dtype is None:
        return shortcut(tensors, Options(group_size=group_size, wide_a=True))
    if activation_dtype is not torch.int8 or x.ndim < 2 or not x.is_contiguous():
        return Shortcut(None)
    return shortcut(tensors, Options(out_dtype=x.dtype), _Int8ActivationsPlan)


class _Int8ActivationsPlan(DensePlan):
    """Quantizes each row of the matrix a, and then multiplies."""

    def _describe(self, tensors: Tensors) -> dict[str, TensorInfo]:
        infos = super()._describe(tensors)
        self._input = x = infos["a"]
        m, k = x.shape
        values = TensorInfo((m, k), (k, 1), torch.int8, x.device, True, False)
        scales = values._replace(shape=(m, 1), strides=(1, 1), dtype=accumulator_of(x.dtype))
        return infos | {"a": values, "a_scale": scales}

    def launch(self, tensors: Tensors, alpha: Any, beta: Any) -> Any:
        values, scales = quantize_rows.launch(self._gpu, self._input, tensors.a, bits=8)
        return super().launch(tensors._replace(a=values, a_scale=scales), alpha, beta)
