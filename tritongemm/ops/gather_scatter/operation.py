"""The indexed products as one operator: its schema, its fake kernel, and the way to it and back."""

from typing import Any

import torch

from tritongemm.ops.common import autocast, checks, schema, tensor_info
from tritongemm.ops.common import operation as flops
from tritongemm.ops.common.autograd import Multiply, Operation, dispatch_into
from tritongemm.ops.gather_scatter import gradients, layouts
from tritongemm.ops.gather_scatter.plan import Given, Options, check_plain_types, result_type
from tritongemm.runtime.operators import define

# `out` is only read here: it gives the destinations that nothing hits.
_SCHEMA = f"""(
    Tensor a, Tensor b, {", ".join(f"Tensor? {name}" for name in Given._fields[2:])},
    Scalar alpha, Scalar beta, str? precision, ScalarType? out_dtype, int[]? tile,
    SymInt[]? out_shape, bool unique, bool along_k, bool is_gradient, bool check_indices
) -> Tensor"""


def _flatten(given: Any, options: Options) -> tuple[Any, ...]:
    return (
        *given, schema.scalar("alpha", options.alpha), schema.scalar("beta", options.beta),
        options.precision, options.out_dtype, schema.tile_as_ints(options.config), *options[5:],
    )  # fmt: skip


def _parse(*arguments: Any) -> tuple[Given, Options]:
    count = len(Given._fields)
    options = Options._make(arguments[count:])
    config = schema.tile_from_ints(arguments[count + Options._fields.index("config")])
    shape = options.out_shape and tuple(options.out_shape)
    return Given._make(arguments[:count]), options._replace(config=config, out_shape=shape)


def dispatch(operation: Operation, given: Given, options: Options) -> torch.Tensor:
    tensor_info.check_tensors(dict(zip(operation.names, given, strict=True)))
    checks.check_options(None, options.out_dtype, options.precision, options.config)
    check_plain_types(given.a.dtype, given.b.dtype, options.out_dtype)
    checks.check_beta(options.beta, given.c, given.out)
    if torch.compiler.is_compiling():
        options = options._replace(check_indices=False)
    return dispatch_into(given.out, operation, given, options)


def _fake(*arguments: Any) -> torch.Tensor:
    given, options = _parse(*arguments)
    infos = tensor_info.describe_all(given._asdict(), fake=True)
    tensor_info.one_device(infos)
    shape = layouts.result_shape(infos, options.out_shape, options.along_k)
    return given.a.new_empty(shape, dtype=result_type(infos, options)[0])


def register(multiply: Multiply, run: Multiply) -> Operation:
    """`multiply` takes any call, and `run` a plain one."""

    def real(*arguments: Any) -> torch.Tensor:
        given, options = _parse(*arguments)
        if given.out is not None:
            given = given._replace(out=given.out.clone(memory_format=torch.contiguous_format))
        return run(given, options)

    def by_name(given: Any, options: Options) -> torch.Tensor:
        return multiply(Given._make(given), options)

    operator = define("indexed_gemm", real, _fake, schema=_SCHEMA)
    autocast.register(operator)
    flops.register(operator, _parse, flops.indexed)
    derivatives = gradients.needed, gradients.gradients
    return Operation(Given._fields, by_name, operator, _flatten, _parse, *derivatives)
