"""Gives one set of derivatives to each of autograd's doors: eager, operators and `torch.func`."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tritongemm.formats.tensor import PackedTensor, content_of, snapshot
from tritongemm.ops.common import checks
from tritongemm.runtime.operators import carries_tangents

Tensor = torch.Tensor
Multiply = Callable[[Any, Any], Any]  # of a call's tensors, with out last, and its options
Gradients = dict[str, Tensor]


class Form(NamedTuple):
    shape: torch.Size
    dtype: Any
    is_column_major: bool


class Recorded(NamedTuple):
    """What a derivative knows of its call."""

    multiply: Multiply
    options: Any
    values: dict[str, Any]  # None for a tensor that it does not need; "out" is the result
    forms: dict[str, Form]  # of every tensor that was given


@dataclasses.dataclass
class Operation:
    """Making one gives its operator gradients."""

    names: Sequence[str]  # of a call's tensors. The operator's arguments have them too
    multiply: Multiply  # takes any call
    operator: Any
    flatten: Callable[[Any, Any], Sequence[Any]]  # a call, into the operator's arguments
    parse: Callable[..., tuple[Any, Any]]  # and back
    needed: Callable[[Any, Collection[str]], Collection[str]]  # for these options and gradients
    gradients: Callable[[Recorded, Tensor, Collection[str]], Gradients]
    tangent: Callable[[Recorded, Mapping[str, Tensor]], Tensor] | None = None

    def __post_init__(self) -> None:
        names = [argument.name for argument in self.operator._schema.arguments]

        def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
            given, options = self.parse(*inputs)
            _save(ctx, _Step(self, options), given, output, _wanted(ctx, names))

        def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
            return _backward(ctx, grad, names, self.multiply)

        def transformed(*arguments: Any) -> Tensor:
            given, options = self.parse(*arguments)
            return _Transformed.apply(_Step(self, options), *given)

        torch.library.register_autograd(self.operator, backward, setup_context=setup_context)
        self._transformed = torch.compiler.allow_in_graph(transformed)  # Dynamo refuses a `jvp`

    def record(self, given: Sequence[Any], options: Any) -> Tensor:
        """A plain eager call."""
        return _Eager.apply(_Step(self, options), *given)

    def dispatch(self, given: Sequence[Any], options: Any) -> Tensor:
        """Any other call. An operator's own autograd drops tangents, and fails in `torch.func`."""
        arguments = self.flatten(given, options)
        if carries_tangents() or torch._C._are_functorch_transforms_active():
            return self._transformed(*arguments)
        return self.operator(*arguments)


@dataclasses.dataclass(slots=True)
class _Step:
    """Not a tuple, which `torch.func` would take apart."""

    operation: Operation
    options: Any


def _wanted(ctx: Any, arguments: Sequence[str]) -> list[str]:
    return [name for name, needs in zip(arguments, ctx.needs_input_grad, strict=False) if needs]


def _save(
    ctx: Any, step: _Step, given: Sequence[Any], result: Tensor, wanted: Collection[str]
) -> list[Tensor | None]:
    """Keeps no more than is needed, so that the rest may be freed or overwritten."""
    needed = step.operation.needed(step.options, wanted)
    forms, packed, saved = {}, {}, []
    for name, x in zip(step.operation.names, (*given[:-1], result), strict=True):
        if x is not None:
            is_tensor = isinstance(x, Tensor)
            forms[name] = Form(x.shape, x.dtype, is_tensor and x.stride()[-2:-1] == (1,))
            if isinstance(x, PackedTensor):
                # Its words are saved so that autograd notices weights that are loaded meanwhile.
                packed[name] = snapshot(x)
                words = content_of(packed[name]).words
                x = None if words.is_inference() else words
        saved.append(x if name in needed else None)
    ctx.step, ctx.forms, ctx.packed = step, forms, packed
    ctx.save_for_backward(*saved)
    return saved


def _recorded(ctx: Any, multiply: Multiply) -> Recorded:
    values = dict(zip(ctx.step.operation.names, ctx.saved_tensors, strict=True))
    return Recorded(multiply, ctx.step.options, values | ctx.packed, ctx.forms)


def _backward(
    ctx: Any, grad: Tensor, arguments: Sequence[str], multiply: Multiply
) -> tuple[Tensor | None, ...]:
    wanted = _wanted(ctx, arguments)
    grads = ctx.step.operation.gradients(_recorded(ctx, multiply), grad, wanted)
    return tuple(grads[name] if name in wanted else None for name in arguments)


class _Eager(torch.autograd.Function):
    """With a `setup_context`, each call would inspect the signature of `forward`."""

    @staticmethod
    def forward(ctx: Any, step: _Step, *given: Any) -> Tensor:
        result = step.operation.multiply(given, step.options)
        _save(ctx, step, given, result, _wanted(ctx, ("step", *step.operation.names)))
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        operation = ctx.step.operation
        # What `is_grads_batched` delivers is wrapped by no transform that a call could detect.
        batched = torch._C._functorch.is_legacy_batchedtensor(grad)
        multiply = operation.dispatch if batched else operation.multiply
        return _backward(ctx, grad, ("step", *operation.names), multiply)


class _Transformed(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(step: _Step, *given: Any) -> Tensor:
        return step.operation.operator(*step.operation.flatten(given, step.options))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        step, *given = inputs
        ctx.save_for_forward(*_save(ctx, step, given, output, step.operation.names))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        operation = ctx.step.operation
        return _backward(ctx, grad, ("step", *operation.names), operation.dispatch)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Tensor:
        operation = ctx.step.operation
        if operation.tangent is None:
            raise NotImplementedError("indexed products have reverse-mode gradients only")
        named = zip(operation.names, tangents, strict=True)
        present = {name: tangent for name, tangent in named if tangent is not None}
        return operation.tangent(_recorded(ctx, operation.dispatch), present)


def dispatch_into(
    out: Tensor | None, operation: Operation, inputs: Sequence[Any], options: Any
) -> Tensor:
    """Operators change no argument, so a traced `out=` is a copy."""
    if out is None:
        return operation.dispatch(inputs, options)
    # A call with `out` keeps its types, and the operator's own rule for autocast cannot see it.
    with torch.autocast("cuda" if inputs[0].device.type == "cuda" else "cpu", enabled=False):
        result = operation.dispatch(inputs, options)
    if torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in inputs):
        checks.refuse_out_with_gradients(out)
    if out.shape != result.shape:
        raise ValueError(f"out has shape {list(out.shape)}; it must be {list(result.shape)}")
    return out.copy_(result)
