"""`binary_scores` and `binary_topk` as one operator."""

import math

import torch

from tritongemm.ops.binary.plan import BinaryPlan, Options, Tensors, describe, result_type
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


BINARY_SEARCH = BinarySearch()
