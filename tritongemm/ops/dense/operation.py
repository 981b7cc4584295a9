"""`gemm` as an operator, with its rules for autograd, `vmap` and DTensor."""

import math
from typing import Any

import torch

from tritongemm.core.packing import PackedDtype
from tritongemm.formats.tensor import PackedTensor
from tritongemm.ops.common import checks, schema, shapes, tensor_info, type_rules
from tritongemm.ops.common.autograd import Derivatives
from tritongemm.ops.common.operation import Operation, Result
from tritongemm.ops.dense import gradients, sharding, vmap
from tritongemm.ops.dense.plan import (
    DensePlan,
    Options,
    Tensors,
    check_options,
    result_shape,
    result_type,
)


class Gemm(Operation):
    name = "gemm"
    # DTensor's cache overlooks a None ahead of the first int, so the optional tensors follow one.
    arguments = """
        Tensor a, Tensor b, int? group_size,
        Tensor? a_scale, Tensor? b_scale, Tensor? bias, Tensor? c, Tensor? b_zero,
        Scalar alpha, Scalar beta, str? activation, ScalarType? out_dtype, str? precision,
        int[]? tile, Tensor? a_sums, Tensor? b_sums, str? a_type, str? b_type, str? out_type,
        SymInt k
    """
    tensors_type, options_type, plan_type = Tensors, Options, DensePlan
    derivatives = Derivatives(gradients.needed, gradients.gradients, gradients.tangent)

    def __init__(self) -> None:
        super().__init__()
        self._to_packed = self.define(f"{self.name}_to_packed", "(Tensor, Tensor)")
        torch.library.register_vmap(self.operator, self._batched)
        sharding.register(self)

    def check(self, tensors: Tensors, options: Options) -> Options:
        tensor_info.check_tensors(schema.by_name(tensors))
        check_options(options)
        type_rules.check_operands(tensors.a.dtype, tensors.b.dtype, options.wide_a)
        checks.check_beta(options.beta, tensors.c, tensors.out)
        if tensors.out is None:
            return options
        out_dtype = type_rules.dtype_of_out(tensors.out.dtype, options.out_dtype)
        return options._replace(out_dtype=out_dtype)

    def results(self, tensors: Tensors, options: Options) -> list[Result]:
        """The epilogue's shapes are left to the real kernel, since checking specialises sizes."""
        infos = tensor_info.describe_all(tensors._asdict(), fake=True)
        tensor_info.one_device(infos)
        dtype, _ = result_type(infos, options)
        a, b = infos["a"], infos["b"]
        shape = result_shape(a, b, options)
        if isinstance(dtype, PackedDtype):
            shapes.check_packable(shape, dtype)
        kept = Result(shapes.result_shape(a, b), type_rules.kept_dtype(a.value_type, dtype))
        return [Result(shape, dtype), kept][: 1 + options.keeps]

    def multiply_adds(self, tensors: Tensors, options: Options) -> int:
        batch, m, n, k = shapes.product_sizes(tensors.a, tensors.b)
        return math.prod(batch) * m * n * k

    def packed_length(self, tensors: Tensors) -> int:
        return tensors.b.shape[-1] if len(tensors.b.shape) > 1 else tensors.a.shape[-2]

    def packing_operator(self, *arguments: Any) -> Any:
        return self._to_packed(*arguments)

    def to_named(self, tensors: Tensors, options: Options) -> dict[str, Any]:
        """Packed operands share one length, `k`."""
        named, a, b = schema.to_named(tensors, options), tensors.a, tensors.b
        is_packed = isinstance(a, PackedTensor) or isinstance(b, PackedTensor)
        named["k"] = shapes.inner_size(a.shape, b.shape) if is_packed else 0
        return named

    def from_named(self, named: dict[str, Any]) -> tuple[Tensors, Options]:
        lengths = {"a_length": named["k"], "b_length": named["k"], "b_transposed": True}
        return super().from_named(named | lengths | {"wide_a": True})

    def _batched(self, _: Any, axes: Any, *arguments: Any) -> tuple[torch.Tensor, int]:
        def multiply(tensors: Tensors, options: Options) -> torch.Tensor:
            return self.operator(*self.flatten(tensors, options))

        mapped = dict(zip(self.argument_names, axes, strict=True))
        return vmap.over_axis(multiply, *self.parse(*arguments), mapped), 0


class GatedGemm(Gemm):
    """An operator of its own, since exported programs hold the schema of `gemm`."""

    name = "gated_gemm"
    arguments = f"{Gemm.arguments}, str? gated"
    can_keep = True

    def packed_length(self, tensors: Tensors) -> int:
        return tensors.b.shape[-1] // 2


GEMM, GATED_GEMM = Gemm(), GatedGemm()
GATED_GEMM.bypass_dispatcher()
