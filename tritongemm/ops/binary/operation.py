"""`binary_scores` and `binary_topk` as one operator, and `binary_range` as another."""

import math
from typing import Any

import torch

from tritongemm.formats.conversions import is_capturing
from tritongemm.ops.binary import range_plan
from tritongemm.ops.binary.plan import (
    SCORE_TYPES,
    BinaryPlan,
    Options,
    Tensors,
    describe,
    result_type,
)
from tritongemm.ops.common import schema, tensor_info
from tritongemm.ops.common.operation import Operation, Result


class BinarySearch(Operation):
    name = "binary_search"
    arguments = f"""
        {schema.packed_arguments("a")}, {schema.packed_arguments("b")},
        str metric, ScalarType? out_dtype, int[]? tile, SymInt? k
    """
    returns = "Tensor[]"
    tensors_type, options_type, plan_type = Tensors, Options, BinaryPlan

    def results(self, tensors: Tensors, options: Options) -> list[Result]:
        tensor_info.one_device(describe(tensors, options))
        m, n, dtype = tensors.a.shape[0], tensors.b.shape[0], result_type(options)
        if options.k is None:
            return [Result((m, n), dtype)]
        shape = (m, torch.sym_min(options.k, n))
        return [Result(shape, dtype), Result(shape, torch.int64)]

    def multiply_adds(self, tensors: Tensors, options: Options) -> int:
        return tensors.a.shape[0] * math.prod(tensors.b.shape)


class BinaryRange(Operation):
    name = "binary_range"
    arguments = f"""
        {schema.packed_arguments("a")}, {schema.packed_arguments("b")},
        {schema.packed_arguments("mask")}, str metric, int[]? tile, float threshold
    """
    returns = "Tensor[]"
    tensors_type, options_type = range_plan.Tensors, range_plan.Options
    plan_type = range_plan.RangePlan

    def results(self, tensors: Any, options: Any) -> list[Result]:
        tensor_info.one_device(range_plan.describe(tensors))
        hits: Any = (torch.library.get_ctx().new_dynamic_size(),)
        offsets = Result((tensors.a.shape[0] + 1,), torch.int64)
        return [offsets, Result(hits, SCORE_TYPES[options.metric]), Result(hits, torch.int64)]

    def multiply_adds(self, tensors: Any, options: Any) -> int:
        return BINARY_SEARCH.multiply_adds(tensors, options)

    def run(self, tensors: Any, options: Any) -> Any:
        if tensors.a.device.type == "meta" or is_capturing(tensors.a.qdata):
            raise ValueError(
                "binary_range waits for the GPU to count its hits, so it cannot run in a CUDA "
                "graph or on meta tensors; binary_topk can"
            )
        alpha, beta = range_plan.as_integers(options.metric, options.threshold, tensors.a.shape[1])
        return super().run(tensors, options._replace(alpha=alpha, beta=beta))


BINARY_SEARCH, BINARY_RANGE = BinarySearch(), BinaryRange()
