"""Plans a dense call: checks it, simplifies its batch, and reduces it to a `Problem`."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch

from tritongemm.core.hardware import Gpu
from tritongemm.core.invariance import is_batch_invariant
from tritongemm.core.layout import contiguous_strides
from tritongemm.core.packing import PackedDtype, Packing
from tritongemm.core.problem import (
    Arguments,
    EpilogueInputs,
    Problem,
    max_split_length,
)
from tritongemm.core.tile_config import TileConfig
from tritongemm.device.epilogue.activations import needs_floats
from tritongemm.formats.tensor import cast_and_pack
from tritongemm.kernels.dispatch.tuned import TunedGemm
from tritongemm.ops.common import checks, graph_capture, scales, shapes, tensor_info, type_rules
from tritongemm.ops.common.plan import CallPlan, operand
from tritongemm.ops.common.plan_cache import fields_except, gemm_key
from tritongemm.ops.common.tensor_info import Dtype, TensorInfo
from tritongemm.ops.dense import complex_gemm
from tritongemm.ops.dense.emulation import emulating
from tritongemm.runtime.recording import allocate, in_torch


class Tensors(NamedTuple):
    a: Any  # a tensor or a `PackedTensor`, as is b
    b: Any
    a_scale: Any = None
    b_scale: Any = None
    bias: Any = None
    c: Any = None
    b_zero: Any = None
    out: Any = None


INPUTS = tuple(name for name in Tensors._fields if name != "out")


class Options(NamedTuple):
    alpha: Any = 1  # a real or complex number, as is beta
    beta: Any = 1
    precision: str | None = None
    out_dtype: Dtype | None = None
    config: TileConfig | None = None
    activation: str | None = None
    group_size: int | None = None
    wide_a: bool = False  # in a weight-only GEMM, a may be float32 or float64
    gated: str | None = None
    keeps: bool = False  # see `Operation.can_keep`
    quantizes_to: torch.dtype | None = None  # for a plan that first quantizes a
    fill: str | None = None  # for `syrk`


_fixed_options = fields_except(Options, "alpha", "beta")


def check_options(options: Options) -> None:
    checks.check_options(options.out_dtype, options.precision, options.config)
    checks.check_group_size(options.group_size)


def result_type(infos: Mapping[str, TensorInfo], options: Options) -> tuple[Dtype, bool]:
    """Checks every type. Gives the result's, and whether any float takes part."""
    inputs = {name: info for name, info in infos.items() if name != "out"}
    has_floats = type_rules.has_floats(inputs, options.alpha, options.beta)
    checks.check_gate(options.activation, options.gated)
    has_floats |= needs_floats(options.activation, options.gated)
    type_rules.check_dtypes(infos, options.wide_a)
    scales.check_types(infos, options.group_size)
    for name in ("activation", "gated") if infos["a"].dtype.is_complex else ():
        if given := getattr(options, name):
            raise ValueError(f"{name} is {given!r}; complex operands take none")
    dtype = type_rules.result_dtype(
        infos["a"].value_type, has_floats, infos.get("out"), options.out_dtype
    )
    return dtype, has_floats


def result_shape(a: Any, b: Any, options: Options) -> shapes.Shape:
    return shapes.gated_shape(shapes.result_shape(a, b), b.shape, options.gated)


class DensePlan(CallPlan):
    def __init__(self, tensors: Tensors, options: Options, gpu: Gpu | None = None) -> None:
        check_options(options)
        infos = self._describe(tensors, options)
        inputs = {name: info for name, info in infos.items() if name != "out"}
        out, operands = infos.get("out"), inputs["a"].value_type
        self.dtype, has_floats = result_type(infos, options)
        checks.check_beta(options.beta, infos.get("c"), out)
        self._place(infos, gpu, scales.decoded(infos, options.group_size))
        precision = type_rules.check_precision(operands, options.precision)
        product = shapes.result_shape(inputs["a"], inputs["b"])
        self.shape = result_shape(inputs["a"], inputs["b"], options)
        self.in_integers, self.is_complex = not has_floats, inputs["a"].dtype.is_complex
        self.has_c = "c" in inputs
        self.packing = Packing.of(self.dtype) if isinstance(self.dtype, PackedDtype) else None
        self.is_differentiable = self.dtype.is_floating_point or self.is_complex

        # What a new result allocates.
        self.stored_shape, self.stored_dtype = shapes.stored(self.shape, self.dtype)
        self._uncast = type_rules.epilogue_dtype(inputs, self.dtype, has_floats, False)
        strides = contiguous_strides(self.stored_shape)
        result = out or TensorInfo(
            self.shape, strides, self.stored_dtype, self.device, True, False, self.packing
        )
        written, self._kept = {"out": result}, None
        if options.keeps:
            dtype = type_rules.kept_dtype(operands, self.dtype)
            written["pre_activation"] = self._kept = TensorInfo.allocated(
                product, dtype, self.device
            )
        self.staged = self._staging.needed_by(inputs | written)
        # No kernel packs along M, after a gate, or in a triangle.
        if self.packing and (len(inputs["b"].shape) == 1 or options.gated or options.fill):
            self.staged.append("out")
        by_group = scales.by_group(inputs, options.group_size)
        whole = {name: info for name, info in inputs.items() if name not in by_group}
        batch, layouts = shapes.lay_out(whole | written, options.gated)
        scales.check_shapes(inputs, options.group_size)
        if "a_scale" in by_group:  # its batch axes merge as a's do
            layouts["a_groups"] = scales.of_a(inputs, batch, options.group_size)
        self.c_may_be_out = layouts.get("c") == layouts["out"]
        if self.is_complex:
            self.staged, self.staged_form = ["one operand"], "a real matrix of twice its bytes"
        if 0 in self.shape or self.is_meta or self.is_complex:
            return
        if options.beta == 0:
            layouts.pop("c", None)
        batch, layouts = shapes.simplify(batch, layouts, keeps_m=options.fill is not None)
        epilogue = EpilogueInputs(**{name: layouts.get(name) for name in EpilogueInputs._fields})
        a = scales.with_scales_of_a(layouts["a"], layouts.get("a_groups"), options.group_size)
        b = scales.with_scales_of_b(layouts["b"], inputs, layouts.get("b_zero"), options.group_size)
        has_alpha = bool(options.alpha != 1)
        safe_length = max_split_length(layouts["a"], layouts["b"], layouts["a"].columns)
        may_overflow = has_alpha or any(epilogue) or safe_length > 0
        problem = Problem(
            gpu=self._gpu,
            batch=batch,
            a=a,
            b=b,
            out=layouts["out"],
            precision=precision,
            epilogue_dtype=type_rules.epilogue_dtype(inputs, self.dtype, has_floats, may_overflow),
            epilogue=epilogue,
            has_alpha=has_alpha,
            activation=options.activation,
            gated=options.gated,
            max_split_length=safe_length,
            invariant=is_batch_invariant(),
        )
        may_emulate = options.precision == "emulated" and not (options.gated or options.keeps)
        self.gemm = (emulating if may_emulate else TunedGemm)(
            self._adapted(problem), options.config
        )

    def _describe(self, tensors: Tensors, options: Options) -> dict[str, TensorInfo]:
        return tensor_info.describe_all(tensors._asdict())

    def _adapted(self, problem: Problem) -> Problem:
        return problem

    @staticmethod
    def options_key(tensors: Tensors, options: Options) -> Hashable:
        return _fixed_options(options), gemm_key(tensors.a, options)

    def launch(self, tensors: Tensors, alpha: Any, beta: Any) -> Any:
        a, b, a_scale, b_scale, bias, c, b_zero, out = tensors
        a, b = operand(a)._replace(scale=a_scale), operand(b)._replace(scale=b_scale, zero=b_zero)
        if b_scale is not None:
            in_torch(graph_capture.note, b_scale)
        if out is None:
            out = allocate(a.data, self.stored_shape, self.stored_dtype)
        kept = self._kept and allocate(a.data, self._kept.shape, self._kept.dtype)
        epilogue = EpilogueInputs(a_scale, b_scale, bias, c, pre_activation=kept)
        self.gemm.run(Arguments(a, b, out, epilogue, alpha, beta))
        return out if kept is None else (out, kept)

    def stage(self, tensors: Tensors, options: Options) -> tuple[Tensors, Options]:
        if self.is_complex:  # `complex_gemm.finish` adds the epilogue
            real = Options(precision=options.precision, config=options.config)
            return Tensors(*complex_gemm.real_operands(tensors.a, tensors.b)), real
        out_dtype = self._uncast if self.packing else self._staging.dtype(self.stored_dtype)
        precision = self._staging.precision(tensors.a.dtype, options.precision)
        readable = self._staging.all_readable(tensors._replace(out=None))
        return readable, options._replace(out_dtype=out_dtype, precision=precision, wide_a=True)

    def run_staged(self, run: Callable[[Any, Any], Any], tensors: Tensors, options: Options) -> Any:
        if tensors.b_scale is not None:
            graph_capture.note(tensors.b_scale)
        if (out := tensors.out) is None:
            shape, dtype = shapes.stored(result_shape(tensors.a, tensors.b, options), self.dtype)
            out = torch.empty(shape, dtype=dtype, device=self.device)
        staged, staged_options = self.stage(tensors, options)
        if self.is_complex:
            beta = options.beta if self.has_c else 0

            def multiply(
                out: torch.Tensor, c: Any = None, alpha: float = 1, beta: float = 1
            ) -> None:
                run(staged._replace(c=c, out=out), staged_options._replace(alpha=alpha, beta=beta))

            return complex_gemm.finish(multiply, tensors, options.alpha, beta, out)
        result = run(staged, staged_options)
        if self._kept:
            return out.copy_(result[0]), result[1].to(self._kept.dtype)
        return self._convert(result, out)

    def _convert(self, staged: torch.Tensor, out: torch.Tensor) -> Any:
        return cast_and_pack(staged, self.packing.dtype) if self.packing else out.copy_(staged)
