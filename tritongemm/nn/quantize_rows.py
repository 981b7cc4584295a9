"""Quantizes each row of a layer's input, as an operator and as a plan."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tritongemm.core.dtypes import accumulator_of
from tritongemm.core.hardware import Gpu
from tritongemm.core.layout import Layout
from tritongemm.kernels.convert import quantize
from tritongemm.ops.common.plan import CallPlan
from tritongemm.ops.common.plan_cache import cached_plan
from tritongemm.ops.common.tensor_info import TensorInfo, describe
from tritongemm.runtime.operators import traceable
from tritongemm.runtime.recording import allocate

Tensor = torch.Tensor


def launch(gpu: Gpu, described: TensorInfo, x: Any, bits: int) -> tuple[Any, Any]:
    """Allocates the values and their scales, and launches the kernel."""
    (m, n), (row_stride, column_stride) = described.shape, described.strides
    layout = Layout(x.dtype, m, n, (), row_stride, column_stride, described.aligned)
    results = allocate(x, (m, n), torch.int8), allocate(x, (m, 1), accumulator_of(x.dtype))
    quantize.prepare(gpu, layout, bits)((x, *results))
    return results


class _Input(NamedTuple):
    x: Any


class _Plan(CallPlan):
    """Its options are the count of bits."""

    def __init__(self, tensors: _Input, options: int, gpu: Gpu | None = None) -> None:
        self._input, self._bits = describe("input", tensors.x), options
        self._place({"input": self._input}, gpu)
        self.staged = self._staging.needed_by({"input": self._input})

    def launch(self, tensors: _Input, alpha: Any, beta: Any) -> Any:
        return launch(self._gpu, self._input, tensors.x, self._bits)

    def stage(self, tensors: _Input, options: int) -> tuple[_Input, int]:
        return _Input(self._staging.readable(tensors.x)), options

    def run_staged(self, run: Callable[[Any, Any], Any], tensors: _Input, options: int) -> Any:
        (x,), bits = self.stage(tensors, options)
        return run(x, bits)


def blank_results(x: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    scales = x.new_empty((x.shape[0], 1), dtype=accumulator_of(x.dtype))
    return x.new_empty(x.shape, dtype=torch.int8), scales


def _quantize_rows(x: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    if x.is_meta or not x.numel():
        values, scales = blank_results(x, bits)
        return values, scales.zero_()
    sized = cached_plan(_Plan, _Input(x), bits)
    if sized.plan.staged:
        return sized.plan.run_staged(_quantize_rows, _Input(x), bits)
    return sized.run([x], [x.data_ptr()], 1.0, 0.0)


quantize_rows = traceable("quantize_rows", _quantize_rows, blank_results)
