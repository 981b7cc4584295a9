"""Plans a gather-scatter call: checks it, and reduces it to a `Problem` with indices."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, cast

import torch

from tritongemm.autotune.selector import is_capturing
from tritongemm.core.dtypes import FLOAT_DTYPES
from tritongemm.core.hardware import Gpu
from tritongemm.core.invariance import is_batch_invariant
from tritongemm.core.layout import Layout
from tritongemm.core.problem import (
    Arguments,
    EpilogueInputs,
    IndexInputs,
    Problem,
    Runner,
    max_split_length,
)
from tritongemm.core.symbolic import as_inputs
from tritongemm.core.tile_config import TileConfig
from tritongemm.device.epilogue.activations import needs_floats
from tritongemm.kernels.dispatch.tuned import TunedGemm
from tritongemm.kernels.gather_scatter import scatter
from tritongemm.kernels.gather_scatter.finalize import Destinations
from tritongemm.ops.common import checks, scales, shapes, tensor_info, type_rules
from tritongemm.ops.common.plan import CallPlan, operand
from tritongemm.ops.common.plan_cache import fields_except, gemm_key
from tritongemm.ops.common.tensor_info import TensorInfo
from tritongemm.ops.gather_scatter import index_checks, layouts
from tritongemm.runtime.recording import allocate

INDICES = ("a_rows", "b_cols", "a_cols", "b_rows", "offsets", "out_rows", "out_cols")


class Tensors(NamedTuple):
    """The tensors of both operations."""

    a: Any
    b: Any
    c: Any = None
    bias: Any = None
    row_weights: Any = None
    k_weights: Any = None
    a_rows: Any = None
    b_cols: Any = None
    a_cols: Any = None
    b_rows: Any = None
    offsets: Any = None
    out_rows: Any = None
    out_cols: Any = None
    a_scale: Any = None
    b_scale: Any = None
    b_zero: Any = None
    out: Any = None

    @property
    def in_place(self) -> bool:
        c, out = self.c, self.out
        dense = all(isinstance(x, torch.Tensor) and x.layout is torch.strided for x in (c, out))
        return dense and c.data_ptr() == out.data_ptr()


class Options(NamedTuple):
    alpha: float = 1
    beta: float = 1
    precision: str | None = None
    out_dtype: torch.dtype | None = None
    config: TileConfig | None = None
    out_shape: tuple[int, ...] | None = None
    unique: bool = False
    along_k: bool = False  # the operation is `gather_k_gemm`
    is_gradient: bool = False
    check_indices: bool = False
    activation: str | None = None
    gated: str | None = None
    group_size: int | None = None
    wide_a: bool = False  # as for `gemm`
    keeps: bool = False  # see `Operation.can_keep`


_fixed_options = fields_except(Options, "alpha", "beta", "check_indices", "out_shape")


def check_operand_types(a: tensor_info.Dtype, b: tensor_info.Dtype, options: Options) -> None:
    if options.along_k and (a != b or a not in (*FLOAT_DTYPES, torch.int8)):
        raise TypeError(
            f"a is {a} and b is {b}; both must be the same one of float16, bfloat16, float32, "
            "float64, int8"
        )
    type_rules.check_operands(a, b, options.wide_a, is_real=True)
    if options.out_dtype is not None and not isinstance(options.out_dtype, torch.dtype):
        raise TypeError(
            f"out_dtype is {options.out_dtype}; a gather-scatter GEMM needs a torch.dtype"
        )


def result_type(infos: dict[str, TensorInfo], options: Options) -> tuple[torch.dtype, bool]:
    """Checks every type. Gives the result's, and whether any float takes part."""
    inputs = {name: info for name, info in infos.items() if name != "out"}
    has_floats = type_rules.has_floats(inputs, options.alpha, options.beta)
    checks.check_gate(options.activation, options.gated)
    has_floats |= needs_floats(options.activation, options.gated)
    check_operand_types(infos["a"].value_type, infos["b"].value_type, options)
    for name in infos.keys() & INDICES:
        index_checks.check_dtype(name, infos[name])
    type_rules.check_dtypes(infos, options.wide_a)
    scales.check_types(infos, options.group_size)
    dtype = type_rules.result_dtype(
        infos["a"].value_type, has_floats, infos.get("out"), options.out_dtype
    )
    return cast(torch.dtype, dtype), has_floats


class GatherScatterPlan(CallPlan):
    """Making one checks everything but the indices' values."""

    def __init__(self, tensors: Tensors, options: Options, gpu: Gpu | None = None) -> None:
        checks.check_options(options.out_dtype, options.precision, options.config)
        checks.check_group_size(options.group_size)
        infos = tensor_info.describe_all(tensors._asdict())
        out = infos.get("out")
        inputs = {name: info for name, info in infos.items() if name != "out"}
        self.dtype, has_floats = result_type(infos, options)
        checks.check_beta(options.beta, infos.get("c"), out)
        self._place(infos, gpu, scales.decoded(infos, options.group_size))
        dtype = infos["a"].value_type
        precision = type_rules.check_precision(dtype, options.precision)
        self.in_integers, self.has_c = not has_floats, "c" in inputs
        self.is_differentiable, self._along_k = self.dtype.is_floating_point, options.along_k
        if options.along_k:
            operands = layouts.gather_k(infos)
        else:
            out_shape = options.out_shape and as_inputs(options.out_shape)
            operands = layouts.gather_scatter(infos, out_shape, options.gated, options.group_size)
        batch, a, b, epilogue, indices, self.shape = operands
        self.limits = _limits(infos, operands, options.along_k)

        result = out or TensorInfo.allocated(self.shape, self.dtype, self.device)
        self.staged = self._staging.needed_by({**inputs, "out": result})
        self._kept = None
        if options.keeps:
            kept_dtype = type_rules.kept_dtype(dtype, self.dtype)
            self._kept = TensorInfo.allocated((a.rows, b.rows), kept_dtype, self.device)
            kept = shapes.spread(self._kept, (*batch, a.rows, b.rows))
            epilogue = epilogue._replace(pre_activation=kept._replace(indexed_rows=True))
        whole = shapes.spread(result, (*batch, *self.shape[-2:]))
        self.c_may_be_out = epilogue.c == whole
        self._launch: Runner = self.gemm.run
        if 0 in self.shape or self.is_meta:
            return
        scatters = bool(indices.out_rows or indices.out_columns)
        target = Destinations(
            out=_alone(whole),
            c=epilogue.c and _alone(epilogue.c),
            keeps=bool(out) and (not epilogue.c or tensors.in_place),
            unit_beta=options.beta == 1,
            repeats=scatters and not options.unique,
            in_order=torch.are_deterministic_algorithms_enabled() or is_batch_invariant(),
            is_gradient=options.is_gradient,
        )
        grouped = bool(indices.offsets) and not options.along_k
        picked: dict[str, Any] = {
            "indexed_rows": grouped or bool(indices.out_rows),
            "indexed_columns": bool(indices.out_columns),
        }
        epilogue = epilogue._replace(
            row_weights=epilogue.row_weights
            and epilogue.row_weights._replace(indexed_rows=grouped),
            c=epilogue.c._replace(**picked) if epilogue.c and options.beta != 0 else None,
        )
        has_alpha = bool(options.alpha != 1)
        if indices.k_weights and has_floats and dtype == torch.int8:
            precision = "tf32x3"  # the weighted values are float32
        # The indices may send every element of the product to one destination.
        hits = (a.rows if indices.out_rows else 1) * (b.rows if indices.out_columns else 1)
        summed = a.columns * (hits if target.repeats else 1)
        may_overflow = has_alpha or any(operands.epilogue)
        may_overflow |= max_split_length(a, b, summed, indices.k_weights) > 0
        problem = Problem(
            gpu=self._gpu,
            batch=batch,
            a=a,
            b=b,
            out=whole._replace(
                rows=a.rows, columns=b.rows // (2 if options.gated else 1), **picked
            ),
            precision=precision,
            epilogue_dtype=type_rules.epilogue_dtype(inputs, self.dtype, has_floats, may_overflow),
            epilogue=epilogue,
            has_alpha=has_alpha,
            activation=options.activation,
            gated=options.gated,
            adds_c_last=True,
            indices=indices,
            max_split_length=max_split_length(a, b, a.columns, indices.k_weights),
            invariant=is_batch_invariant(),
        )
        self.gemm = TunedGemm(scatter.gemm_problem(problem, target), options.config)
        self._launch = scatter.prepare(problem, target, self.gemm.run)

    @staticmethod
    def options_key(tensors: Tensors, options: Options) -> Hashable:
        return _fixed_options(options), gemm_key(tensors.a, options), tensors.in_place

    @staticmethod
    def option_sizes(options: Options) -> tuple[int, ...] | None:
        return options.out_shape

    def check_values(
        self, tensors: Tensors, options: Options, limits: Mapping[str, int]
    ) -> Options:
        if not options.check_indices:
            return options
        if not is_capturing():
            indices = {name: getattr(tensors, name) for name in limits}
            index_checks.check_values(indices, limits)
        return options._replace(check_indices=False)

    def launch(self, tensors: Tensors, alpha: Any, beta: Any) -> Any:
        a = operand(tensors.a)._replace(scale=tensors.a_scale)
        b = operand(tensors.b)._replace(scale=tensors.b_scale, zero=tensors.b_zero)
        kept = self._kept and allocate(a.data, self._kept.shape, self._kept.dtype)
        if (out := tensors.out) is None:
            out = allocate(a.data, self.shape, self.dtype)
        arguments = Arguments(
            a=a,
            b=b,
            out=out,
            epilogue=EpilogueInputs(
                a.scale, b.scale, tensors.bias, tensors.c, tensors.row_weights, kept
            ),
            alpha=alpha,
            beta=beta,
            indices=IndexInputs(
                a=tensors.a_cols if self._along_k else tensors.a_rows,
                b=tensors.b_rows if self._along_k else tensors.b_cols,
                offsets=tensors.offsets,
                k_weights=tensors.k_weights,
                out_rows=tensors.out_rows,
                out_columns=tensors.out_cols,
            ),
        )
        self._launch(arguments)
        return out if kept is None else (out, kept)

    def run_staged(self, run: Callable[[Any, Any], Any], tensors: Tensors, options: Options) -> Any:
        result = run(*self.stage(tensors, options))
        if self._kept:
            return result[0].to(self.dtype), result[1].to(self._kept.dtype)
        if tensors.out is None:
            return result.to(self.dtype)
        return tensors.out.copy_(result) if "out" in self.staged else tensors.out

    def stage(self, tensors: Tensors, options: Options) -> tuple[Tensors, Options]:
        precision = self._staging.precision(tensors.a.dtype, options.precision)
        dtype = self._staging.dtype(self.dtype)
        options = options._replace(precision=precision, out_dtype=dtype, check_indices=False)
        return self._staging.all_readable(tensors), options._replace(wide_a=True)


def _alone(layout: Layout) -> Layout:
    """The layout without its batch axis, unless the matrices differ along that."""
    return layout if any(layout.batch_strides) else layout._replace(batch_strides=())


def _limits(
    infos: dict[str, TensorInfo], operands: layouts.Inputs, along_k: bool
) -> dict[str, int]:
    """How many rows or columns each index picks from."""
    (a_rows, a_cols), (b_rows, b_cols) = infos["a"].shape, infos["b"].shape[-2:]
    cut = operands.a.columns if along_k else operands.a.rows
    limits = (a_rows, b_cols, a_cols, b_rows, cut, *operands.shape[-2:])
    return {name: limit for name, limit in zip(INDICES, limits, strict=True) if name in infos}
