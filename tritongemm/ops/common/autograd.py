"""Connects an operation's derivatives to eager autograd, to its operator and to `torch.func`.

The derivatives are written once, in terms of the operation itself.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tritongemm.formats.tensor import PackedTensor, content_of, snapshot
from tritongemm.ops.common import checks
from tritongemm.runtime.torch_internals import is_legacy_batched

Tensor = torch.Tensor
Multiply = Callable[[Any, Any], Any]  # runs the operation on a call's tensors and options
Gradients = dict[str, Tensor]


class Described(NamedTuple):
    """What is kept of a tensor whose values backward may not need."""

    shape: torch.Size
    dtype: Any
    is_column_major: bool


class Recorded(NamedTuple):
    """What a derivative knows of its call."""

    multiply: Multiply
    options: Any
    values: dict[str, Any]  # None for a tensor that it does not need; "out" is the result
    described: dict[str, Described]  # of every tensor that was given
    kept: Tensor | None = None  # the pre-activation, if the call kept it. It has no gradient


class Derivatives(NamedTuple):
    needed: Callable[[Any, Collection[str]], Collection[str]]  # what to save for these gradients
    gradients: Callable[[Recorded, Tensor, Collection[str]], Gradients]
    tangent: Callable[[Recorded, Mapping[str, Tensor]], Tensor] | None = None


class Autograd:
    """Making one registers these derivatives for an `Operation`'s operator."""

    def __init__(self, operation: Any, derivatives: Derivatives) -> None:
        self.operation, self.derivatives = operation, derivatives
        self.names: tuple[str, ...] = operation.tensors_type._fields
        arguments = operation.argument_names

        def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            tensors, options = operation.parse(*inputs)
            checks.check_derivative(options.activation)
            result, kept = output if isinstance(output, tuple) else (output, None)
            if kept is not None:
                ctx.mark_non_differentiable(kept)
                ctx.set_materialize_grads(False)
            _save(ctx, _Call(self, options), tensors, result, _wanted(ctx, arguments), kept)

        def backward(ctx: Any, grad: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
            return _backward(ctx, grad, arguments, operation.call)

        def transformed(*inputs: Any) -> Tensor:
            tensors, options = operation.parse(*inputs)
            return _Transformed.apply(_Call(self, options), *tensors)

        torch.library.register_autograd(operation.operator, backward, setup_context=setup_context)
        if operation.can_keep:
            torch.library.register_autograd(
                operation.keeping_operator, backward, setup_context=setup_context
            )
        self.transformed = torch.compiler.allow_in_graph(transformed)  # Dynamo refuses a `jvp`

    def record(self, tensors: Sequence[Any], options: Any) -> Tensor:
        """Runs a plain eager call, and records it for backward."""
        checks.check_derivative(options.activation)
        return _Eager.apply(_Call(self, options), *tensors)


@dataclasses.dataclass(slots=True)
class _Call:
    """A call's options. It is not a tuple, which `torch.func` would take apart."""

    autograd: Autograd
    options: Any


def _wanted(ctx: Any, arguments: Sequence[str]) -> list[str]:
    return [name for name, needs in zip(arguments, ctx.needs_input_grad, strict=False) if needs]


def _save(
    ctx: Any, call: _Call, tensors: Sequence[Any], result: Tensor, wanted: Collection[str],
    kept: Tensor | None = None,
) -> list[Tensor | None]:  # fmt: skip
    """Saves only what backward needs, so that the rest may be freed or overwritten."""
    needed = call.autograd.derivatives.needed(call.options, wanted)
    described, packed, saved = {}, {}, []
    named = dict(zip(call.autograd.names, tensors, strict=True))
    if "out" in named:
        named["out"] = result
    for name, x in named.items():
        if x is not None:
            is_tensor = isinstance(x, Tensor)
            described[name] = Described(x.shape, x.dtype, is_tensor and x.stride()[-2:-1] == (1,))
            if isinstance(x, PackedTensor):
                # Its words are saved so that autograd notices weights that are loaded meanwhile.
                packed[name] = snapshot(x)
                words = content_of(packed[name]).words
                x = None if words.is_inference() else words
        saved.append(x if name in needed else None)
    saved.append(kept)
    ctx.call, ctx.described, ctx.packed = call, described, packed
    ctx.save_for_backward(*saved)
    return saved


def _recorded(ctx: Any, multiply: Multiply) -> Recorded:
    *saved, kept = ctx.saved_tensors
    values = dict(zip(ctx.call.autograd.names, saved, strict=True))
    return Recorded(multiply, ctx.call.options, values | ctx.packed, ctx.described, kept)


def _backward(
    ctx: Any, grad: Tensor, arguments: Sequence[str], multiply: Multiply
) -> tuple[Tensor | None, ...]:
    wanted = _wanted(ctx, arguments)
    grads = ctx.call.autograd.derivatives.gradients(_recorded(ctx, multiply), grad, wanted)
    return tuple(grads[name] if name in wanted else None for name in arguments)


class _Eager(torch.autograd.Function):
    """It has no `setup_context`, since with one each call inspects the signature of `forward`."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Any) -> Tensor:
        operation = call.autograd.operation
        named, kept = operation.tensors_type._make(tensors), None
        if operation.keeps(call.options):
            result, kept = operation.run(named, call.options._replace(keeps=True))
        else:
            result = operation.call(named, call.options)
        _save(ctx, call, tensors, result, _wanted(ctx, ("call", *call.autograd.names)), kept)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        autograd = ctx.call.autograd
        # Under `is_grads_batched`, no transform is active that a plain call could detect.
        batched = is_legacy_batched(grad)
        multiply = autograd.operation.call_operator if batched else autograd.operation.call
        return _backward(ctx, grad, ("call", *autograd.names), multiply)


class _Transformed(torch.autograd.Function):
    """For `torch.func` and forward-mode AD."""

    generate_vmap_rule = True

    @staticmethod
    def forward(call: _Call, *tensors: Any) -> Tensor:
        operation = call.autograd.operation
        arguments = operation.flatten(operation.tensors_type._make(tensors), call.options)
        return operation.operator(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        call, *tensors = inputs
        ctx.save_for_forward(*_save(ctx, call, tensors, output, call.autograd.names))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        autograd = ctx.call.autograd
        return _backward(ctx, grad, ("call", *autograd.names), autograd.operation.call_operator)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Tensor:
        autograd = ctx.call.autograd
        if autograd.derivatives.tangent is None:
            raise NotImplementedError("gather-scatter GEMMs have reverse-mode gradients only")
        named = zip(autograd.names, tangents, strict=True)
        present = {name: tangent for name, tangent in named if tangent is not None}
        recorded = _recorded(ctx, autograd.operation.call_operator)
        return autograd.derivatives.tangent(recorded, present)
