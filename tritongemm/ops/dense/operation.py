"""`gemm` as an operator: its schema, its fake kernel, and the way from a call to it and back."""

from typing import Any

import torch

from tritongemm.core.packing import PACKED_DTYPES, PackedDtype
from tritongemm.formats.conversions import Content
from tritongemm.formats.tensor import PackedTensor, content_of, data_and_sums, from_content
from tritongemm.ops.common import autocast, checks, schema, shapes, tensor_info, type_rules
from tritongemm.ops.common import operation as flops
from tritongemm.ops.common.autograd import Multiply, Operation, dispatch_into
from tritongemm.ops.dense import gradients, sharding, vmap
from tritongemm.ops.dense.plan import INPUTS, Options, Tensors, result_type
from tritongemm.runtime.operators import define

# A packed operand is its words, its row sums and its type's name; k is then its length.
# Ahead of the first int, DTensor's cache overlooks a None, so the optional tensors follow one.
_ARGUMENTS = """(
    Tensor a, Tensor b, int? group_size,
    Tensor? a_scale, Tensor? b_scale, Tensor? bias, Tensor? c, Tensor? b_zero,
    Scalar alpha, Scalar beta, str? activation, ScalarType? out_dtype, str? precision, int[]? tile,
    Tensor? a_sums, Tensor? b_sums, str? a_type, str? b_type, str? out_type, SymInt k
)"""


def _flatten(given: Tensors, options: Options) -> tuple[Any, ...]:
    a, b = given[:2]
    (a_data, a_sums), (b_data, b_sums) = data_and_sums(a), data_and_sums(b)
    out_type, k = schema.packed_name(options.out_dtype), 0
    if a_sums is not None or b_sums is not None:
        k = shapes.inner_size(a.shape, b.shape)
    return (
        a_data, b_data, options.group_size, *given[2:-1],
        schema.scalar("alpha", options.alpha), schema.scalar("beta", options.beta),
        options.activation, None if out_type else options.out_dtype, options.precision,
        schema.tile_as_ints(options.config),
        a_sums, b_sums, schema.packed_name(a.dtype), schema.packed_name(b.dtype), out_type, k,
    )  # fmt: skip


def _parse(a: Any, b: Any, group_size: int | None, *rest: Any) -> tuple[Tensors, Options]:
    *terms, alpha, beta, activation, out_dtype, precision, tile = rest[:-6]
    a_sums, b_sums, a_type, b_type, out_type, k = rest[-6:]
    if a_type:
        a = from_content(a, a_sums, PACKED_DTYPES[a_type], k)
    if b_type:
        b = from_content(b, b_sums, PACKED_DTYPES[b_type], k, transposed=True)
    dtype, config = PACKED_DTYPES.get(out_type, out_dtype), schema.tile_from_ints(tile)
    options = Options(alpha, beta, precision, dtype, config, activation, group_size, wide_a=True)
    return (a, b, *terms, None), options


def _call_packing(given: Tensors, options: Options, dtype: PackedDtype) -> PackedTensor:
    words, sums = torch.ops.tritongemm.gemm_to_packed.default(*_flatten(given, options))
    a, b = given[:2]
    return from_content(words, sums, dtype, b.shape[-1] if len(b.shape) > 1 else a.shape[-2])


def dispatch(operation: Operation, given: Tensors, options: Options) -> Any:
    tensor_info.check_tensors(dict(zip(operation.names, given, strict=True)))
    checks.check_options(options.activation, options.out_dtype, options.precision, options.config)
    checks.check_group_size(options.group_size)
    type_rules.check_operands(given[0].dtype, given[1].dtype, options.wide_a)
    inputs, out = given[:-1], given[-1]
    checks.check_beta(options.beta, given[INPUTS.index("c")], out)
    if out is not None:
        options = options._replace(out_dtype=type_rules.dtype_of_out(out.dtype, options.out_dtype))
    if isinstance(options.out_dtype, PackedDtype):
        return _call_packing(given, options, options.out_dtype)
    return dispatch_into(out, operation, (*inputs, None), options)


def _fake(*arguments: Any) -> Any:
    """The terms' shapes are left to the real kernel: checking them would specialise sizes."""
    given, options = _parse(*arguments)
    infos = tensor_info.describe_all(dict(zip(INPUTS, given[:-1], strict=True)), fake=True)
    tensor_info.one_device(infos)
    dtype, _ = result_type(infos, options)
    shape = shapes.result_shape(infos["a"], infos["b"])
    if isinstance(dtype, PackedDtype):
        shapes.check_packable(shape, dtype)
        return Content.empty(arguments[0], shape, dtype)[:]
    return arguments[0].new_empty(shape, dtype=dtype)


def register(multiply: Multiply, run: Multiply) -> Operation:
    """`multiply` takes any call, and `run` a plain one."""

    def real(*arguments: Any) -> Any:
        result = run(*_parse(*arguments))
        return content_of(result)[:] if isinstance(result, PackedTensor) else result

    def call(given: Tensors, options: Options) -> torch.Tensor:
        return operator(*_flatten(given, options))

    def batched(_: Any, axes: Any, *arguments: Any) -> tuple[torch.Tensor, int]:
        return vmap.over_axis(call, *_parse(*arguments), (*axes[:2], *axes[3:8])), 0

    packing = define("gemm_to_packed", real, _fake, schema=f"{_ARGUMENTS} -> (Tensor, Tensor)")
    operator = define("gemm", real, _fake, schema=f"{_ARGUMENTS} -> Tensor")
    torch.library.register_vmap(operator, batched)
    sharding.register(operator, _parse)
    autocast.register(operator)
    for each in (operator, packing):
        flops.register(each, _parse, flops.dense)
    derivatives = gradients.needed, gradients.gradients, gradients.tangent
    return Operation((*INPUTS, "out"), multiply, operator, _flatten, _parse, *derivatives)
