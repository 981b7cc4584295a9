"""A `QuantLinear` on the short path, which serves the calls that need no gradients."""

from typing import Any

import torch

from tritongemm.core.dtypes import FLOAT_DTYPES
from tritongemm.core.hardware import gpu_of
from tritongemm.core.packing import PackedDtype
from tritongemm.formats.tensor import from_content
from tritongemm.nn.quantization import for_activations
from tritongemm.ops.common.short_path import Shortcut
from tritongemm.ops.common.tensor_info import TensorInfo
from tritongemm.ops.dense.plan import DensePlan, Options, Tensors
from tritongemm.ops.dense.short_path import needs_gradients, shortcut
from tritongemm.ops.quantize.plan import Quantizer

Tensor = torch.Tensor


def prepare_layer(form: tuple[Any, ...], x: Tensor, qdata: Tensor, *rest: Tensor) -> Shortcut:
    """`rest` has those of the layer's sums, scale, bias and zero that exist."""
    weight_dtype, in_features, group_size, activation_dtype, lacks_bias, lacks_zero = form
    if x.dtype not in FLOAT_DTYPES or x.is_neg() or needs_gradients(x, *rest):
        return Shortcut(None)
    take = iter(rest).__next__
    b: Any
    if isinstance(weight_dtype, PackedDtype):
        b = from_content(qdata, take(), weight_dtype, in_features, transposed=True)
    else:
        b = qdata.view(weight_dtype).T
    scale, bias, zero = take(), None if lacks_bias else take(), None if lacks_zero else take()
    tensors = Tensors(x, b, b_scale=scale, bias=bias, b_zero=zero)
    if activation_dtype is None:
        return shortcut(tensors, Options(group_size=group_size, wide_a=True))
    is_matrix = x.ndim > 1 and x.is_contiguous() and x.numel() and not x.is_meta
    if isinstance(activation_dtype, PackedDtype) or not is_matrix:
        return Shortcut(None)
    options = Options(out_dtype=x.dtype, group_size=group_size, quantizes_to=activation_dtype)
    return shortcut(tensors, options, _QuantizingPlan)


class _QuantizingPlan(DensePlan):
    """Quantizes the matrix a, and then multiplies."""

    def _describe(self, tensors: Tensors, options: Options) -> dict[str, TensorInfo]:
        infos = super()._describe(tensors, options)
        x, dtype = infos["a"], options.quantizes_to
        assert dtype
        how = for_activations(x.dtype, dtype, options.group_size)
        self._quantizer = Quantizer(gpu_of(x.device), x, how, along_m=True)
        return infos | {"a": self._quantizer.values, "a_scale": self._quantizer.scale}

    def launch(self, tensors: Tensors, alpha: Any, beta: Any) -> Any:
        values, scales = self._quantizer(tensors.a)
        return super().launch(tensors._replace(a=values, a_scale=scales), alpha, beta)
