"""`conv2d` as an operator."""

from tritongemm.ops.common import schema, tensor_info
from tritongemm.ops.common.operation import Operation, Result
from tritongemm.ops.conv.plan import (
    IMAGES,
    ConvPlan,
    Options,
    Tensors,
    check_shapes,
    describe,
    result_type,
)


class Conv2d(Operation):
    name = "conv2d"
    arguments = f"""
        {", ".join(map(schema.packed_arguments, IMAGES))}, Tensor? scale, Tensor? bias,
        Scalar alpha, Scalar beta, ScalarType? out_dtype, str? out_type, int[]? tile,
        str? activation, str? pool, int[] stride, int[] padding, int[] pool_size,
        int[] pool_stride, int[] pool_padding
    """
    returns = "Tensor[]"
    tensors_type, options_type, plan_type = Tensors, Options, ConvPlan

    def results(self, tensors: Tensors, options: Options) -> list[Result]:
        tensor_info.one_device(describe(tensors, fake=True))
        dtype = result_type(tensors, options)
        *_, shape = check_shapes(tensors, options)
        return [Result(shape, dtype)]

    def multiply_adds(self, tensors: Tensors, options: Options) -> int:
        filters, *_ = check_shapes(tensors, options)
        return filters.result_pixels * tensors.w.shape.numel()

    def packed_length(self, tensors: Tensors) -> int:
        return tensors.w.shape[0]


CONV2D = Conv2d()
