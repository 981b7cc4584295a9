"""Everything about an indexed call that follows from its tensors' descriptions, worked out once."""

from typing import Any, NamedTuple, Self, cast

import torch

from tritongemm.core.hardware import Gpu
from tritongemm.core.layout import Layout
from tritongemm.core.problem import Arguments, Problem, Runner, max_split_length
from tritongemm.core.tile_config import TileConfig
from tritongemm.kernels.dispatch.tuned import TunedGemm
from tritongemm.kernels.gather_scatter import scatter
from tritongemm.kernels.gather_scatter.finalize import Destinations
from tritongemm.ops.common import aliasing, checks, shapes, tensor_info, type_rules
from tritongemm.ops.common.plan import Call
from tritongemm.ops.common.plan_cache import known_call
from tritongemm.ops.common.tensor_info import TensorInfo
from tritongemm.ops.gather_scatter import index_checks, layouts

INDICES = ("a_rows", "b_cols", "a_cols", "b_rows", "offsets", "out_rows", "out_cols")


class Given(NamedTuple):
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
    check_indices: bool = False  # last, since no preparation depends on it


def check_plain_types(a: tensor_info.Dtype, b: tensor_info.Dtype, out_dtype: Any) -> None:
    if a != b or a not in (*type_rules.FLOAT_DTYPES, torch.int8):
        raise TypeError(
            f"a is {a} and b is {b}; both must be the same one of float16, bfloat16, float32, "
            "float64, int8"
        )
    if out_dtype is not None and not isinstance(out_dtype, torch.dtype):
        raise TypeError(f"out_dtype is {out_dtype}; an indexed product needs a torch.dtype")


def result_type(infos: dict[str, TensorInfo], options: Options) -> tuple[torch.dtype, bool]:
    """Checks every type. Gives the result's, and whether any float takes part."""
    inputs = {name: info for name, info in infos.items() if name != "out"}
    has_floats = type_rules.has_floats(inputs, options.alpha, options.beta)
    check_plain_types(infos["a"].value_type, infos["b"].value_type, options.out_dtype)
    for name in infos.keys() & INDICES:
        index_checks.check_dtype(name, infos[name])
    type_rules.check_dtypes(infos)
    dtype = type_rules.result_dtype(
        infos["a"].dtype, has_floats, infos.get("out"), options.out_dtype
    )
    return cast(torch.dtype, dtype), has_floats


class IndexedCall(Call):
    """It checks all but the indices' values."""

    def __init__(self, given: Given, fields: tuple[Any, ...], gpu: Gpu | None = None) -> None:
        options = Options(*fields)
        checks.check_options(None, options.out_dtype, options.precision, options.config)
        infos = tensor_info.describe_all(given._asdict())
        out = infos.get("out")
        inputs = {name: info for name, info in infos.items() if name != "out"}
        self.dtype, has_floats = result_type(infos, options)
        checks.check_beta(options.beta, infos.get("c"), out)
        self._place(infos, gpu)
        dtype = infos["a"].dtype
        precision = type_rules.check_precision(dtype, options.precision)
        self.in_integers = not has_floats
        needs_grad = any(getattr(tensor, "requires_grad", False) for tensor in given)
        self.requires_grad = needs_grad and self.dtype.is_floating_point
        if options.along_k:
            operands = layouts.gather_k(infos)
        else:
            operands = layouts.gather_scatter(infos, options.out_shape)
        batch, a, b, terms, indices, self.shape = operands
        self.limits = _limits(infos, operands, options.along_k)

        strides = shapes.contiguous_strides(self.shape)
        result = out or TensorInfo(self.shape, strides, self.dtype, self.device, True, False)
        self.staged = self._staging.needed_by({**inputs, "out": result})
        whole = shapes.spread(result, (*batch, *self.shape[-2:]))
        if out:
            aliasing.check_distinct_elements(out)
        self.guard = aliasing.Guard(result, inputs, Given._fields, terms.c == whole)

        self.run: Runner = self.product.run
        if 0 in self.shape or self.is_meta:
            return
        scatters = bool(indices.out_rows or indices.out_columns)
        target = Destinations(
            out=_alone(whole),
            c=terms.c and _alone(terms.c),
            keeps=bool(out) and (not terms.c or given.in_place),
            unit_beta=options.beta == 1,
            repeats=scatters and not options.unique,
            in_order=torch.are_deterministic_algorithms_enabled(),
            is_gradient=options.is_gradient,
        )
        grouped = bool(indices.offsets) and not options.along_k
        picked: dict[str, Any] = {
            "picked_rows": grouped or bool(indices.out_rows),
            "picked_columns": bool(indices.out_columns),
        }
        terms = terms._replace(
            a_scale=terms.a_scale and terms.a_scale._replace(indexed_rows=grouped),
            c=terms.c._replace(**picked) if terms.c and options.beta != 0 else None,
        )
        scaled = bool(options.alpha != 1)
        if indices.k_weights and has_floats and dtype == torch.int8:
            precision = "tf32x3"  # the weighted values are float32
        # The indices may send every element of the product to one destination.
        hits = (a.rows if indices.out_rows else 1) * (b.rows if indices.out_columns else 1)
        summed = a.columns * (hits if target.repeats else 1)
        may_overflow = scaled or any(operands.epilogue)
        may_overflow |= max_split_length(a, b, summed, indices.k_weights) > 0
        problem = Problem(
            gpu=self._gpu,
            batch=batch,
            a=a,
            b=b,
            out=whole._replace(rows=a.rows, columns=b.rows, **picked),
            precision=precision,
            epilogue_dtype=type_rules.epilogue_dtype(inputs, self.dtype, has_floats, may_overflow),
            terms=terms,
            has_alpha=scaled,
            indices=indices,
            scales_bias=bool(terms.a_scale),
            max_split_length=max_split_length(a, b, a.columns, indices.k_weights),
        )
        self.product = product = TunedGemm(scatter.gemm_problem(problem, target), options.config)
        self.run = scatter.prepare(problem, target, lambda arguments: product.run(arguments))

    @classmethod
    def known(cls, given: Given, options: Options) -> Self:
        return known_call(cls, given, options[:-1], given.in_place)

    def stage(self, given: Given, options: Options) -> tuple[Given, Options]:
        """The same product on copies that kernels can take."""
        precision = self._staging.precision(given.a.dtype, options.precision)
        dtype = self._staging.dtype(self.dtype)
        options = options._replace(precision=precision, out_dtype=dtype, check_indices=False)
        return Given._make(map(self._staging.readable, given)), options


def _alone(layout: Layout) -> Layout:
    """Without the batch axis, unless the matrices differ along it."""
    return layout if any(layout.batch_strides) else layout._replace(batch_strides=())


def _limits(
    infos: dict[str, TensorInfo], operands: layouts.Operands, along_k: bool
) -> dict[str, int]:
    """How many lines each index that is given picks from."""
    (a_rows, a_cols), (b_rows, b_cols) = infos["a"].shape, infos["b"].shape[-2:]
    cut = operands.a.columns if along_k else operands.a.rows
    limits = (a_rows, b_cols, a_cols, b_rows, cut, *operands.shape[-2:])
    return {name: limit for name, limit in zip(INDICES, limits, strict=True) if name in infos}


def arguments_of(given: Given, options: Options, out: torch.Tensor) -> Arguments:
    gathers = (given.a_cols, given.b_rows) if options.along_k else (given.a_rows, given.b_cols)
    return Arguments(
        given.a,
        given.b,
        out,
        (given.row_weights, None, given.bias, given.c),
        float(options.alpha),
        float(options.beta),
        indices=(*gathers, given.offsets, given.k_weights, given.out_rows, given.out_cols),
    )
