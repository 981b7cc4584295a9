"""`gather_scatter_gemm` and `gather_k_gemm` as one operator."""

from typing import Any

import torch

from tritongemm.ops.common import checks, schema, tensor_info, type_rules
from tritongemm.ops.common.autograd import Derivatives
from tritongemm.ops.common.operation import Operation, Result
from tritongemm.ops.gather_scatter import gradients, layouts
from tritongemm.ops.gather_scatter.plan import (
    GatherScatterPlan,
    Options,
    Tensors,
    check_operand_types,
    result_type,
)


class GatherScatter(Operation):
    name = "indexed_gemm"
    # The operator only reads `out`, for the destinations that nothing hits.
    arguments = """
        Tensor a, Tensor b, Tensor? c, Tensor? bias, Tensor? row_weights, Tensor? k_weights,
        Tensor? a_rows, Tensor? b_cols, Tensor? a_cols, Tensor? b_rows, Tensor? offsets,
        Tensor? out_rows, Tensor? out_cols, Tensor? out,
        Scalar alpha, Scalar beta, str? precision, ScalarType? out_dtype, int[]? tile,
        SymInt[]? out_shape, bool unique, bool along_k, bool is_gradient, bool check_indices
    """
    tensors_type, options_type, plan_type = Tensors, Options, GatherScatterPlan
    derivatives = Derivatives(gradients.needed, gradients.gradients)

    def check(self, tensors: Tensors, options: Options) -> Options:
        tensor_info.check_tensors(schema.by_name(tensors))
        checks.check_options(options.out_dtype, options.precision, options.config)
        check_operand_types(tensors.a.dtype, tensors.b.dtype, options)
        checks.check_beta(options.beta, tensors.c, tensors.out)
        return options._replace(check_indices=False) if torch.compiler.is_compiling() else options

    def results(self, tensors: Tensors, options: Options) -> list[Result]:
        infos = tensor_info.describe_all(tensors._asdict(), fake=True)
        tensor_info.one_device(infos)
        shape = layouts.result_shape(infos, options.out_shape, options.along_k, options.gated)
        dtype, _ = result_type(infos, options)
        kept = Result(layouts.product_shape(infos), type_rules.kept_dtype(tensors.a.dtype, dtype))
        return [Result(shape, dtype), kept][: 1 + options.keeps]

    def multiply_adds(self, tensors: Tensors, options: Options) -> int:
        """Rows past the last offset count too, since only the GPU knows where that is."""
        m = (tensors.a if tensors.a_rows is None else tensors.a_rows).shape[0]
        n = tensors.b.shape[-1] if tensors.b_cols is None else tensors.b_cols.shape[0]
        return m * n * (tensors.b.shape[-2] if tensors.b_rows is None else tensors.b_rows.shape[0])

    def run_as_operator(self, tensors: Tensors, options: Options) -> Any:
        if tensors.out is not None:
            tensors = tensors._replace(out=tensors.out.clone(memory_format=torch.contiguous_format))
        return self.run(tensors, options)


class ActivatedGatherScatter(GatherScatter):
    """An operator of its own, since exported programs hold the schema of the other."""

    name = "activated_indexed_gemm"
    arguments = f"{GatherScatter.arguments}, str? activation, str? gated"
    can_keep = True


class QuantizedGatherScatter(ActivatedGatherScatter):
    """And another, for scales and packed operands."""

    name = "quantized_indexed_gemm"
    arguments = f"""{ActivatedGatherScatter.arguments},
        Tensor? a_scale, Tensor? b_scale, Tensor? b_zero, int? group_size, bool wide_a,
        Tensor? a_sums, Tensor? b_sums, str? a_type, str? b_type, SymInt a_length, SymInt b_length
    """

    def to_named(self, tensors: Tensors, options: Options) -> dict[str, Any]:
        named = schema.to_named(tensors, options)
        return named | {"b_length": tensors.b.shape[-2:][0] if named["b_type"] else 0}

    def from_named(self, named: dict[str, Any]) -> tuple[Tensors, Options]:
        return super().from_named(named | {"b_transposed": True})


GATHER_SCATTER, ACTIVATED = GatherScatter(), ActivatedGatherScatter()
QUANTIZED = QuantizedGatherScatter()
GATHER_SCATTER.bypass_dispatcher()
ACTIVATED.bypass_dispatcher()
QUANTIZED.bypass_dispatcher()
