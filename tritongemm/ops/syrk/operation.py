"""`syrk` as an operator, with its rules for autograd and `vmap`."""

import math
from typing import Any

import torch

from tritongemm.ops.common import checks, schema, tensor_info, type_rules
from tritongemm.ops.common.autograd import Derivatives
from tritongemm.ops.common.operation import Operation, Result
from tritongemm.ops.dense.plan import Options, Tensors, check_options, result_type
from tritongemm.ops.syrk import gradients
from tritongemm.ops.syrk.plan import SyrkPlan, check_operand, describe


class Syrk(Operation):
    name = "syrk"
    arguments = f"""
        {schema.packed_arguments("a")}, Tensor? c, Scalar alpha, Scalar beta, str fill,
        ScalarType? out_dtype, str? out_type, str? precision, int[]? tile
    """
    tensors_type, options_type, plan_type = Tensors, Options, SyrkPlan
    derivatives = Derivatives(gradients.needed, gradients.gradients, gradients.tangent)
    operands = ("a",)

    def __init__(self) -> None:
        super().__init__()
        self._to_packed = self.define(f"{self.name}_to_packed", "(Tensor, Tensor)")
        torch.library.register_vmap(self.operator, self._batched)

    def check(self, tensors: Tensors, options: Options) -> Options:
        check_operand(tensors.a)
        tensor_info.check_tensors({"c": tensors.c, "out": tensors.out})
        check_options(options)
        checks.check_beta(options.beta, tensors.c, tensors.out)
        if tensors.out is None:
            return options
        out_dtype = type_rules.dtype_of_out(tensors.out.dtype, options.out_dtype)
        return options._replace(out_dtype=out_dtype)

    def results(self, tensors: Tensors, options: Options) -> list[Result]:
        tensor_info.one_device(infos := describe(tensors, fake=True))
        *batch, n, _ = tensors.a.shape
        return [Result((*batch, n, n), result_type(infos, options)[0])]

    def multiply_adds(self, tensors: Tensors, options: Options) -> int:
        *batch, n, k = tensors.a.shape
        return math.prod(batch) * (n * (n + 1) // 2) * k

    def packed_length(self, tensors: Tensors) -> int:
        return tensors.a.shape[-2]

    def packing_operator(self, *arguments: Any) -> Any:
        return self._to_packed(*arguments)

    def _batched(self, info: Any, axes: Any, *arguments: Any) -> tuple[torch.Tensor, int]:
        """The mapped axis becomes the first batch axis."""
        named = dict(zip(self.argument_names, arguments, strict=True))
        mapped = dict(zip(self.argument_names, axes, strict=True))
        if named["a_sums"] is not None:
            raise ValueError("a is packed, and so cannot take part in vmap; give it a batch axis")
        a, c = named["a"], named["c"]
        a = (
            a.expand(info.batch_size, *a.shape)
            if mapped["a"] is None
            else a.movedim(mapped["a"], 0)
        )
        if mapped["c"] is not None:
            c = c.movedim(mapped["c"], 0)[:, *[None] * (a.ndim - c.ndim)]
        return self.operator(*(named | {"a": a, "c": c}).values()), 0


SYRK = Syrk()
SYRK.bypass_dispatcher()
