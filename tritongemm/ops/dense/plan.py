"""Everything about a dense call that follows from its tensors' descriptions, worked out once."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tritongemm.core.hardware import Gpu
from tritongemm.core.packing import PackedDtype, Packing
from tritongemm.core.problem import Decoding, Problem, EpilogueInputs, max_split_length
from tritongemm.core.tile_config import TileConfig
from tritongemm.formats.tensor import data_and_sums
from tritongemm.kernels.dispatch.tuned import TunedGemm
from tritongemm.ops.common import aliasing, checks, shapes, tensor_info, type_rules
from tritongemm.ops.common.plan import Call
from tritongemm.ops.common.tensor_info import Dtype, TensorInfo
from tritongemm.ops.dense import complex_gemm
from tritongemm.ops.dense.emulation import emulating

INPUTS = ("a", "b", *EpilogueInputs._fields, "b_zero")

Tensors = tuple[Any, ...]  # the inputs, then out: tensors, None, and for a and b PackedTensors


class Options(NamedTuple):
    alpha: float = 1
    beta: float = 1
    precision: str | None = None
    out_dtype: Dtype | None = None
    config: TileConfig | None = None
    activation: str | None = None
    group_size: int | None = None
    wide_a: bool = False  # in a weights-only product, a may be float32 or float64


def result_type(infos: Mapping[str, TensorInfo], options: Options) -> tuple[Dtype, bool]:
    """Checks every type. Gives the result's, and whether any float takes part."""
    inputs = {name: info for name, info in infos.items() if name != "out"}
    has_floats = type_rules.has_floats(inputs, options.alpha, options.beta)
    has_floats |= options.activation not in (None, "relu")
    type_rules.check_dtypes(infos, options.wide_a)
    if ("b_zero" in infos or options.group_size) and not type_rules.is_weight_only(infos):
        name = "b_zero" if "b_zero" in infos else "group_size"
        raise ValueError(f"{name} is for weights-only products; with these operands leave it out")
    if infos["a"].dtype.is_complex and options.activation:
        raise ValueError(f"activation is {options.activation!r}; complex operands take none")
    dtype = type_rules.result_dtype(
        infos["a"].value_type, has_floats, infos.get("out"), options.out_dtype
    )
    return dtype, has_floats


class DenseCall(Call):
    def __init__(self, given: Tensors, fields: tuple[Any, ...], gpu: Gpu | None = None) -> None:
        options = Options(*fields)
        checks.check_options(
            options.activation, options.out_dtype, options.precision, options.config
        )
        checks.check_group_size(options.group_size)
        infos = tensor_info.describe_all(dict(zip((*INPUTS, "out"), given, strict=True)))
        inputs = {name: info for name, info in infos.items() if name != "out"}
        out, operands = infos.get("out"), inputs["a"].value_type
        self.dtype, has_floats = result_type(infos, options)
        checks.check_beta(options.beta, infos.get("c"), out)
        self._place(infos, gpu)
        precision = type_rules.check_precision(operands, options.precision)
        self.shape = shapes.result_shape(inputs["a"], inputs["b"])
        self.in_integers, self.is_complex = not has_floats, inputs["a"].dtype.is_complex
        self.has_packed_operand = bool(inputs["a"].packing or inputs["b"].packing)
        self.packing = Packing.of(self.dtype) if isinstance(self.dtype, PackedDtype) else None
        needs_grad = any(getattr(tensor, "requires_grad", False) for tensor in given)
        self.requires_grad = needs_grad and (self.dtype.is_floating_point or self.is_complex)

        # What a new result allocates.
        self.stored_shape, self.stored_dtype = shapes.stored(self.shape, self.dtype)
        self._uncast = type_rules.epilogue_dtype(inputs, self.dtype, has_floats, False)
        self.strides = shapes.contiguous_strides(self.stored_shape)
        result = out or TensorInfo(
            self.shape, self.strides, self.stored_dtype, self.device, True, False, self.packing
        )
        self.staged = self._staging.needed_by({**inputs, "out": result})
        if self.packing and len(inputs["b"].shape) == 1:  # no loop packs along M
            self.staged.append("out")
        groups = shapes.lay_out_groups(inputs, options.group_size)
        whole = {name: info for name, info in inputs.items() if name not in groups}
        batch, layouts = shapes.lay_out({**whole, "out": result})
        if out:
            aliasing.check_distinct_elements(out)
        stored = {
            name: tensor_info.describe(name, data_and_sums(given[INPUTS.index(name)])[0])
            for name in inputs
        }
        self.guard = aliasing.Guard(result, stored, INPUTS, layouts.get("c") == layouts["out"])

        if self.is_complex:
            self.staged, self.staged_form = ["one operand"], "a real matrix of twice its bytes"
        if 0 in self.shape or self.is_meta or self.is_complex:
            return
        if options.beta == 0:
            layouts.pop("c", None)
        batch, layouts = shapes.simplify(batch, layouts)
        terms, scaled = EpilogueInputs(*map(layouts.get, EpilogueInputs._fields)), bool(options.alpha != 1)
        decoding = None
        if type_rules.is_weight_only(inputs):
            zero = layouts["b_zero"].transposed._replace(columns=1) if "b_zero" in layouts else None
            groups = {key: x._replace(batch_strides=(0,) * len(batch)) for key, x in groups.items()}
            scale, zero = groups.get("b_scale"), groups.get("b_zero", zero)
            decoding = Decoding(scale, zero, options.group_size or 0)
        span = max_split_length(layouts["a"], layouts["b"], layouts["a"].columns)
        may_overflow = scaled or any(terms) or span > 0
        problem = Problem(
            gpu=self._gpu,
            batch=batch,
            a=layouts["a"],
            b=layouts["b"],
            out=layouts["out"],
            precision=precision,
            epilogue_dtype=type_rules.epilogue_dtype(inputs, self.dtype, has_floats, may_overflow),
            terms=terms,
            has_alpha=scaled,
            activation=options.activation,
            decoding=decoding,
            max_split_length=span,
        )
        native = TunedGemm(problem, options.config)
        self.product = emulating(native) if options.precision == "emulated" else native

    def stage(self, given: Tensors, options: Options) -> tuple[Tensors, Options]:
        """The same product, on copies that kernels can load and into a new result."""
        if self.is_complex:  # only its product
            operands = complex_gemm.real_operands(*given[:2])
            real = Options(precision=options.precision, config=options.config)
            return (*operands, *[None] * (len(given) - 2)), real
        out_dtype = self._uncast if self.packing else self._staging.dtype(self.stored_dtype)
        precision = self._staging.precision(given[0].dtype, options.precision)
        inputs = map(self._staging.readable, given[:-1])
        options = options._replace(out_dtype=out_dtype, precision=precision, wide_a=True)
        return (*inputs, None), options
