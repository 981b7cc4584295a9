"""Plans a call of `quantize`, alone or ahead of a GEMM."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tritongemm.core.hardware import Gpu
from tritongemm.core.rounding import ceil_div, round_up
from tritongemm.kernels.convert import quantize
from tritongemm.ops.common import shapes
from tritongemm.ops.common.plan import CallPlan
from tritongemm.ops.common.tensor_info import Dtype, TensorInfo, describe
from tritongemm.runtime.recording import allocate


class Tensors(NamedTuple):
    x: Any


class Options(NamedTuple):
    dtype: Dtype
    group_size: int | None = None
    group_rows: int = 1
    scale_dtype: torch.dtype = torch.float32


def scale_shape(shape: tuple[int, ...], options: Options) -> tuple[int, ...]:
    *lines, k = shape
    down = [ceil_div(rows, options.group_rows) for rows in lines[-1:]]
    return *lines[:-1], *down, ceil_div(k, options.group_size) if options.group_size else 1


class Quantizer:
    """The launch for one tensor. `values` and `scale` describe its results.

    With `along_m` a matrix's scales lie that way, which suits a GEMM that does not gather them.
    """

    def __init__(self, gpu: Gpu, x: TensorInfo, options: Options, along_m: bool = False) -> None:
        self.values = TensorInfo.allocated(x.shape, quantize.stored_dtype(options.dtype), x.device)
        shape = self._stored_shape = scale_shape(x.shape, options)
        self.scale = TensorInfo.allocated(shape, options.scale_dtype, x.device)
        if along_m and options.group_size:
            self._stored_shape = shape[1], round_up(shape[0], 16)
            self.scale = self.scale._replace(strides=(1, self._stored_shape[1]))
        batch = x.shape[:-2] or (1,)
        layouts = [shapes.spread(y, (*batch, *(1, *y.shape)[-2:])) for y in (x, self.scale)]
        if options.group_rows == 1:
            batch, merged = shapes.simplify(batch, dict(zip(("a", "scale"), layouts, strict=True)))
            layouts = [*merged.values()]
        matrices, scales = layouts
        self._launch = quantize.prepare(
            gpu, batch, matrices, scales, options.dtype, options.group_size, options.group_rows
        )

    def __call__(self, x: Any) -> tuple[Any, Any]:
        values = allocate(x, self.values.shape, self.values.dtype)
        self._launch((x, values, scale := allocate(x, self._stored_shape, self.scale.dtype)))
        return values, scale


class QuantizePlan(CallPlan):
    def __init__(self, tensors: Tensors, options: Options, gpu: Gpu | None = None) -> None:
        infos = {"x": describe("x", tensors.x)}
        self._place(infos, gpu)
        self.staged = self._staging.needed_by(infos)
        self._quantizer = Quantizer(self._gpu, infos["x"], options)

    def launch(self, tensors: Tensors, alpha: Any, beta: Any) -> Any:
        return self._quantizer(tensors.x)

    def stage(self, tensors: Tensors, options: Options) -> tuple[Tensors, Options]:
        return self._staging.all_readable(tensors), options

    def run_staged(self, run: Callable[[Any, Any], Any], tensors: Tensors, options: Options) -> Any:
        (x,), options = self.stage(tensors, options)
        return run(x, options)
