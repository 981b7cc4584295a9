"""Quantizes each row of a layer's input, as an operator and as a plan."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tritongemm.core.dtypes import accumulator_of
from tritongemm.core.hardware import Gpu
from tritongemm.core.layout import Layout
from tritongemm.kernels.convert import quantize
from tritongemm.ops.common import tensor_info
from tritongemm.ops.common.plan import CallPlan
from tritongemm.ops.common.plan_cache import SizedPlan, cached_plan
from tritongemm.runtime.operators import traceable
from tritongemm.runtime.recording import allocate

Tensor = torch.Tensor


class _Input(NamedTuple):
    x: Any


class _Plan(CallPlan):
    """Its options are the count of bits."""

    def __init__(self, tensors: _Input, options: int, gpu: Gpu | None = None) -> None:
        infos = {"input": (x := tensor_info.describe("input", tensors.x))}
        self._place(infos, gpu)
        self.staged, self._shape = self._staging.needed_by(infos), x.shape
        (m, n), (row_stride, column_stride) = x.shape, x.strides
        layout = Layout(x.dtype, m, n, (), row_stride, column_stride, x.aligned)
        self._launch = quantize.prepare(self._gpu, layout, options)

    def launch(self, tensors: _Input, alpha: Any, beta: Any) -> Any:
        x, (rows, _) = tensors.x, self._shape
        results = (
            allocate(x, self._shape, torch.int8),
            allocate(x, (rows, 1), accumulator_of(x.dtype)),
        )
        self._launch((x, *results))
        return results

    def stage(self, tensors: _Input, options: int) -> tuple[_Input, int]:
        return _Input(self._staging.readable(tensors.x)), options

    def run_staged(self, run: Callable[[Any, Any], Any], tensors: _Input, options: int) -> Any:
        (x,), bits = self.stage(tensors, options)
        return run(x, bits)


def plan_for(x: Tensor, bits: int) -> SizedPlan:
    return cached_plan(_Plan, _Input(x), bits)


def blank_results(x: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    scales = x.new_empty((x.shape[0], 1), dtype=accumulator_of(x.dtype))
    return x.new_empty(x.shape, dtype=torch.int8), scales


def _quantize_rows(x: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    if x.is_meta or not x.numel():
        values, scales = blank_results(x, bits)
        return values, scales.zero_()
    sized = plan_for(x, bits)
    if sized.plan.staged:
        return sized.plan.run_staged(_quantize_rows, _Input(x), bits)
    return sized.run([x], [x.data_ptr()], 1.0, 0.0)


quantize_rows = traceable("quantize_rows", _quantize_rows, blank_results)
