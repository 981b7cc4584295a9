"""Everything about a call that follows from its tensors' descriptions, worked out once."""

from typing import Any, NamedTuple

import torch
import triton

from tritongemm.formats.tensor import PackedTensor, content_of, data_and_sums, is_transposed
from tritongemm.hardware import INTERPRETED, INTERPRETER, Gpu, gpu_of
from tritongemm.kernels import product
from tritongemm.ops import checks, overlap, shapes
from tritongemm.ops.checks import Dtype, TensorInfo
from tritongemm.ops.dispatch import tuner, with_route
from tritongemm.packing import PackedDtype, Packing
from tritongemm.problem import VECTOR_BYTES, Arguments, Problem, Runner, Terms
from tritongemm.tuning.tile import TileConfig
from tritongemm.tuning.tuner import Choice, tune_mode

INPUTS = ("a", "b", *Terms._fields)
_MAX_CALLS = 4096

Tensors = tuple[Any, ...]  # the inputs, then out: tensors, None, and for a and b PackedTensors


class Options(NamedTuple):
    alpha: float = 1
    beta: float = 1
    activation: str | None = None
    out_dtype: Dtype | None = None
    precision: str | None = None
    config: TileConfig | None = None


def _stored(shape: shapes.Shape, dtype: Dtype) -> tuple[shapes.Shape, torch.dtype]:
    if isinstance(dtype, torch.dtype):
        return shape, dtype
    if not shape:
        raise ValueError(
            f"out_dtype is {dtype}, but the product of two vectors has no axis to pack"
        )
    return (*shape[:-1], Packing.of(dtype).row_size(shape[-1])), torch.int32


class Call:
    """Making one checks the call. `problem` is None where the result is empty.

    With a `gpu`, the tensors may be anywhere, and the call is only for looking at.
    """

    def __init__(self, given: Tensors, options: Options, gpu: Gpu | None = None) -> None:
        checks.check_options(*options[2:])
        tune_mode()
        infos = {
            name: checks.describe(name, tensor)
            for name, tensor in zip((*INPUTS, "out"), given, strict=True)
            if tensor is not None or name in ("a", "b")
        }
        inputs = {name: info for name, info in infos.items() if name != "out"}
        out, operands = infos.get("out"), inputs["a"].value_type
        float_alpha = checks.is_float_scalar("alpha", options.alpha)
        float_beta = checks.is_float_scalar("beta", options.beta)
        checks.check_dtypes(infos)
        self.device = inputs["a"].device if gpu else checks.common_device(infos)
        self.device_index = self.device.index
        precision = checks.check_precision(operands, options.precision)
        has_floats = (
            float_alpha
            or (float_beta and "c" in inputs)
            or options.activation not in (None, "relu")
            or any(info.dtype.is_floating_point for info in inputs.values())
        )
        self.dtype = checks.result_dtype(operands, has_floats, out, options.out_dtype)
        self.shape = shapes.result_shape(inputs["a"], inputs["b"])
        self.in_integers = not has_floats
        self.has_packed_operand = bool(inputs["a"].packing or inputs["b"].packing)
        self.packing = Packing.of(self.dtype) if isinstance(self.dtype, PackedDtype) else None
        needs_grad = any(getattr(tensor, "requires_grad", False) for tensor in given)
        self.requires_grad = needs_grad and not self.packing
        self._interpreted = gpu == INTERPRETER if gpu else INTERPRETED

        # What a new result allocates.
        self.stored_shape, self.stored_dtype = _stored(self.shape, self.dtype)
        self.strides = shapes.contiguous_strides(self.stored_shape)
        self._out = out or TensorInfo(
            self.shape, self.strides, self.stored_dtype, self.device, True, False, self.packing
        )
        # The tensors that kernels cannot read or write as they are.
        self.staged = [
            name
            for name, info in {**inputs, "out": self._out}.items()
            if info.negated or info.dtype != self.kernel_dtype(info.dtype)
        ]
        if self.packing and len(inputs["b"].shape) == 1:  # no loop packs along M
            self.staged.append("out")
        batch, layouts = shapes.lay_out({**inputs, "out": self._out})
        if out:
            overlap.check_distinct_elements(out)
        self._out_span = overlap.span_bytes(self._out)
        stored = {
            name: checks.describe(name, data_and_sums(given[INPUTS.index(name)])[0])
            for name in inputs
        }
        self._inputs = [
            (INPUTS.index(name), info, overlap.span_bytes(info)) for name, info in stored.items()
        ]
        self._c_is_laid_as_out = "c" in layouts and layouts["c"] == layouts["out"]

        self.problem: Problem | None = None
        self.run: Runner = self._run_first
        self._deterministic = torch.are_deterministic_algorithms_enabled()
        self._settled: Choice | None = None
        if not self._out_span:
            return
        if options.beta == 0:
            layouts.pop("c", None)
        batch, layouts = shapes.simplify(batch, layouts)
        terms, scaled = Terms(*map(layouts.get, Terms._fields)), bool(options.alpha != 1)
        self.problem = Problem(
            gpu=gpu or gpu_of(self.device),
            batch=batch,
            a=layouts["a"],
            b=layouts["b"],
            out=layouts["out"],
            precision=precision,
            epilogue_dtype=checks.epilogue_dtype(
                inputs["a"].dtype, has_floats, scaled or any(terms)
            ),
            terms=terms,
            scaled=scaled,
            activation=options.activation,
        )
        if options.config:
            self._settled = Choice(with_route(self.problem, options.config), "user")

    def kernel_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Kernels see float8 as float32. So does the interpreter bfloat16, which it miscomputes."""
        float8 = dtype.is_floating_point and dtype.itemsize == 1
        return torch.float32 if float8 or (self._interpreted and dtype == torch.bfloat16) else dtype

    def stage(self, given: Tensors, options: Options) -> tuple[Tensors, Options]:
        """The same product, on copies that kernels can load and into a new result."""

        def readable(tensor: torch.Tensor) -> torch.Tensor:
            distinct = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
            return distinct.resolve_neg().to(self.kernel_dtype(tensor.dtype)).expand(tensor.shape)

        inputs = [readable(x) if isinstance(x, torch.Tensor) else x for x in given[:-1]]
        uncast = torch.int32 if self.in_integers else torch.float32
        out_dtype = uncast if self.packing else self.kernel_dtype(self.stored_dtype)
        options = options._replace(out_dtype=out_dtype)
        if self._interpreted and self._inputs[0][1].dtype == torch.bfloat16:
            options = options._replace(precision="tf32")  # holds every bfloat16 exactly
        return (*inputs, None), options

    def check_overlap(self, given: Tensors, out: torch.Tensor) -> None:
        start = out.data_ptr()
        for index, info, span in self._inputs:
            tensor = data_and_sums(given[index])[0] if self.has_packed_operand else given[index]
            gap = tensor.data_ptr() - start
            in_place = gap == 0 and INPUTS[index] == "c" and self._c_is_laid_as_out
            if -span < gap < self._out_span and not in_place:
                overlap.check_disjoint(INPUTS[index], info, tensor, self._out, out)

    def choice(self) -> Choice:
        """What the next run would do."""
        return self._settled or tuner.choose(self.problem, self._deterministic)

    def _run_first(self, arguments: Arguments) -> None:
        if self.problem is None:
            return
        choice = self._settled or tuner.tune(self.problem, arguments, self._deterministic)
        runner = product.prepare(self.problem, choice.tile)
        try:
            runner(arguments)
        except triton.OutOfResources as error:  # the rules can only estimate what Triton allocates
            raise ValueError(
                f"config {choice.tile} cannot run: compiled, it needs {error.required:,} of "
                f"{error.name} and the GPU has {error.limit:,}. tile_configs lists tiles that fit"
            ) from None
        if not choice.to_time:
            self._settled, self.run = choice, runner


known_calls: dict[tuple[Any, ...], Call] = {}


def _packed_key(packed: PackedTensor) -> tuple[Any, ...]:
    words = content_of(packed).words
    return packed.shape, words.stride(), packed.dtype, words.device, is_transposed(packed)


def call_for(given: Tensors, options: tuple[Any, ...]) -> Call:
    """One lookup for a repeated call. `options` holds the fields of `Options`."""
    alpha, beta, activation, out_dtype, precision, config = options
    try:
        described = [
            None if t is None else _packed_key(t) if type(t) is PackedTensor else (
                t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % VECTOR_BYTES == 0,
                t.is_neg(), t.requires_grad,
            )
            for t in given
        ]  # fmt: skip
        if precision is None and given[0].dtype is torch.float32:
            precision = checks.torch_precision()
        key = (
            *described, type(alpha), alpha == 1, type(beta), beta == 0, activation, out_dtype,
            precision, config, torch.are_deterministic_algorithms_enabled(),
        )  # fmt: skip
        return known_calls[key]
    except KeyError:
        pass
    except (AttributeError, RuntimeError, TypeError):  # a bad argument, which the checks will name
        key = ()
    call = Call(given, Options(*options))
    if len(known_calls) >= _MAX_CALLS:
        known_calls.clear()
    if key:
        known_calls[key] = call
    return call
