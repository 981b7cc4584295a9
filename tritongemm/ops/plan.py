"""Everything about a call that follows from its tensors' descriptions, worked out once."""

import functools
from typing import NamedTuple

import torch

from tritongemm.hardware import INTERPRETED, gpu_of
from tritongemm.ops import checks, overlap, shapes
from tritongemm.ops.checks import TensorInfo
from tritongemm.ops.dispatch import tuned_product, with_loop
from tritongemm.problem import Arguments, Problem, Runner, Terms
from tritongemm.tuning.tile import TileConfig

INPUTS = ("a", "b", *Terms._fields)


class Options(NamedTuple):
    alpha_is_float: bool
    beta_is_float: bool
    scaled: bool  # alpha is not 1
    reads_c: bool  # beta is not 0
    activation: str | None
    out_dtype: torch.dtype | None
    precision: str | None
    config: TileConfig | None
    deterministic: bool


def kernel_dtype(dtype: torch.dtype) -> torch.dtype:
    """Kernels see float8 as float32, and the interpreter, which miscomputes it, bfloat16 too."""
    float8 = dtype.is_floating_point and dtype.itemsize == 1
    return torch.float32 if float8 or (INTERPRETED and dtype == torch.bfloat16) else dtype


class Plan:
    """Making one checks the call. `problem` is None where the result is empty."""

    def __init__(
        self, inputs: tuple[TensorInfo | None, ...], out: TensorInfo | None, options: Options
    ) -> None:
        tensors = {name: info for name, info in zip(INPUTS, inputs, strict=True) if info}
        given = {**tensors, "out": out} if out else tensors
        checks.check_dtypes(given)
        self.device = checks.common_device(given)
        operands = tensors["a"].dtype
        precision = checks.check_precision(operands, options.precision)
        has_floats = (
            options.alpha_is_float
            or (options.beta_is_float and "c" in tensors)
            or options.activation not in (None, "relu")
            or any(info.dtype.is_floating_point for info in tensors.values())
        )
        self.dtype = checks.result_dtype(operands, has_floats, out, options.out_dtype)
        self.shape = shapes.result_shape(tensors["a"], tensors["b"])
        self.in_integers = not has_floats
        self.staged = self.dtype != kernel_dtype(self.dtype) or any(
            info.negated or info.dtype != kernel_dtype(info.dtype) for info in given.values()
        )

        self.strides = shapes.contiguous_strides(self.shape)
        self._out = out or TensorInfo(
            self.shape, self.strides, self.dtype, self.device, True, False
        )
        batch, layouts = shapes.lay_out({**tensors, "out": self._out})
        if out:
            overlap.check_distinct_elements(out)
        self._out_span = overlap.span_bytes(self._out)
        self._inputs = [
            (INPUTS.index(name), info, overlap.span_bytes(info)) for name, info in tensors.items()
        ]
        self._c_is_laid_as_out = "c" in layouts and layouts["c"] == layouts["out"]

        self.problem: Problem | None = None
        self._runner: Runner | None = None
        self._deterministic = options.deterministic
        self.tile: TileConfig | None = None  # the one that last ran
        if not self._out_span:
            return
        if not options.reads_c:
            layouts.pop("c", None)
        batch, layouts = shapes.simplify(batch, layouts)
        terms = Terms(*map(layouts.get, Terms._fields))
        self.problem = Problem(
            gpu=gpu_of(self.device),
            batch=batch,
            a=layouts["a"],
            b=layouts["b"],
            out=layouts["out"],
            precision=precision,
            epilogue_dtype=checks.epilogue_dtype(
                operands, has_floats, options.scaled or any(terms)
            ),
            terms=terms,
            scaled=options.scaled,
            activation=options.activation,
        )
        self._forced = options.config and with_loop(self.problem, options.config)

    def check_overlap(self, inputs: tuple[torch.Tensor | None, ...], out: torch.Tensor) -> None:
        start = out.data_ptr()
        for index, info, span in self._inputs:
            tensor = inputs[index]
            assert tensor is not None
            gap = tensor.data_ptr() - start
            in_place = gap == 0 and INPUTS[index] == "c" and self._c_is_laid_as_out
            if -span < gap < self._out_span and not in_place:
                overlap.check_disjoint(INPUTS[index], info, tensor, self._out, out)

    def run(self, arguments: Arguments) -> None:
        if self._runner:
            self._runner(arguments)
        elif self.problem:
            choice = tuned_product(self.problem, arguments, self._forced, self._deterministic)
            self.tile = choice.tile
            if choice.final:
                self._runner = choice.runner


plan_for = functools.lru_cache(maxsize=4096)(Plan)
