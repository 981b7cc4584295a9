"""The one driver behind every operation: it runs, registers, fakes and parses them.

A plain eager call looks up its plan and launches. A call that is traced, transformed or given a
tensor subclass goes through a `torch.library` operator, whose kernel is that same plain call.
"""

import abc
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.overrides import has_torch_function_unary
from torch.utils.flop_counter import register_flop_formula

from tritongemm.core.packing import PackedDtype
from tritongemm.formats.conversions import Content
from tritongemm.formats.tensor import PackedTensor, content_of, from_content, from_words
from tritongemm.ops.common import autocast, checks, schema
from tritongemm.ops.common.autograd import Autograd, Derivatives
from tritongemm.ops.common.plan import CallPlan
from tritongemm.ops.common.plan_cache import cached_plan, stored_tensors, unrecorded
from tritongemm.ops.common.tensor_info import Dtype
from tritongemm.runtime.operators import are_plain_tensors, define, is_plain
from tritongemm.runtime.recording import Unrecordable, address_of
from tritongemm.runtime.torch_internals import (
    any_autocast_enabled,
    carries_tangents,
    functorch_is_active,
    intercept,
)


class Result(NamedTuple):
    shape: tuple[int, ...]
    dtype: Dtype


def _returned(outputs: list[torch.Tensor], returns: str) -> Any:
    if returns == "Tensor":
        return outputs.pop()
    return outputs if returns == "Tensor[]" else tuple(outputs)


def _will_record(tensors: Any) -> bool:
    """Whether this is compiled code that needs gradients, with no DTensor."""
    present = [x for x in tensors if isinstance(x, torch.Tensor)]
    if not (torch.compiler.is_compiling() and torch.is_grad_enabled()):
        return False
    is_sharded = any([hasattr(x, "placements") for x in present])
    return any([x.requires_grad for x in present]) and not is_sharded


class Operation(abc.ABC):
    """A subclass describes one operation. Making its one instance registers the operator.

    A call is two NamedTuples, its tensors and its options. Exported programs store the operator's
    name and arguments, so those must not change.
    """

    name: str
    arguments: str  # the operator's schema, with the names that `schema.py` describes
    returns = "Tensor"
    tensors_type: Any
    options_type: Any
    plan_type: type[CallPlan]
    derivatives: Derivatives | None = None
    operands: tuple[str, ...] = ("a", "b")  # that autocast casts
    # With the option `keeps`, a call also gives its pre-activation, which backward then need not
    # compute again. A second operator does that.
    can_keep = False

    def __init__(self) -> None:
        self.argument_names = tuple(each.split().pop() for each in self.arguments.split(","))
        self.operator = self.define(self.name, self.returns)
        operators = [self.operator]
        if self.can_keep:
            self.keeping_operator = self.define(f"{self.name}_keeping", "(Tensor, Tensor)", True)
            operators.append(self.keeping_operator)
        self.autograd = Autograd(self, self.derivatives) if self.derivatives else None
        if "precision" in self.argument_names:  # it takes float operands
            for operator in operators:
                autocast.register(operator, self.argument_names, self.operands)

    def check(self, tensors: Any, options: Any) -> Any:
        """The checks that need no plan, for a call that is being traced. Gives its options."""
        return options

    @abc.abstractmethod
    def results(self, tensors: Any, options: Any) -> list[Result]:
        """For fake tensors. It must not work out layouts, which would specialise traced sizes."""

    @abc.abstractmethod
    def multiply_adds(self, tensors: Any, options: Any) -> int:
        """For `FlopCounterMode`."""

    def keeps(self, options: Any) -> bool:
        return self.can_keep and bool(options.activation or options.gated)

    def packed_length(self, tensors: Any) -> int:
        """The length of the result's rows, for an operation that can pack them."""
        raise NotImplementedError

    def call(self, tensors: Any, options: Any) -> Any:
        """Runs any call."""
        if is_plain(tensors):
            return self.run(tensors, options)
        return self.dispatch(tensors, options)

    def run(self, tensors: Any, options: Any) -> Any:
        """A plain call. The time of a small GEMM is that of this path, so keep it short."""
        sized = cached_plan(self.plan_type, tensors, options)
        if (plan := sized.plan).is_meta:
            return self.dispatch(tensors, options)
        alpha, beta = getattr(options, "alpha", 1), options.beta if plan.has_c else 0
        if plan.in_integers:
            checks.check_integer_scalars(alpha, beta, plan.scalar_names)
        records = sized.requires_grad and torch.is_grad_enabled()
        if out_guard := sized.out_guard:
            if records:
                checks.refuse_out_with_gradients()
            out_guard.check(tensors)
        if sized.limits:
            options = plan.check_values(tensors, options, sized.limits)
        if records and self.autograd:
            return self.autograd.record(tensors, options)
        if out_guard:
            torch.autograd.graph.increment_version(tensors.out)
        if plan.staged:
            return plan.run_staged(self.run, tensors, options)
        stored = stored_tensors(tensors)
        arguments = stored, [*map(address_of, stored)], float(alpha), float(beta)
        try:
            result = sized.run(*arguments)
        except Unrecordable:
            result = unrecorded(self.plan_type, tensors, options).run(*arguments)
        if type(plan.dtype) is PackedDtype:
            return from_words(result, plan.dtype, self.packed_length(tensors))
        return result

    def dispatch(self, tensors: Any, options: Any) -> Any:
        """Any other call. Operators change no argument, so here `out=` costs a copy."""
        options, named = self.check(tensors, options), schema.by_name(tensors)
        if (out := named.get("out")) is None:
            return self.call_operator(tensors, options)
        # A call with `out` keeps its types, and the operator's rule for autocast cannot see `out`.
        with torch.autocast("cuda" if tensors.a.device.type == "cuda" else "cpu", enabled=False):
            result = self.call_operator(tensors, options)
        inputs = [x for name, x in named.items() if name in self.argument_names]
        needs_grad = any(isinstance(x, torch.Tensor) and x.requires_grad for x in inputs)
        if needs_grad and torch.is_grad_enabled():
            checks.refuse_out_with_gradients()
        if out.shape != result.shape:
            raise ValueError(f"out has shape {list(out.shape)}; it must be {list(result.shape)}")
        return out.copy_(result)

    def call_operator(self, tensors: Any, options: Any) -> Any:
        arguments = self.flatten(tensors, options)
        if isinstance(getattr(options, "out_dtype", None), PackedDtype):
            words, sums = self.packing_operator(*arguments)
            return from_content(words, sums, options.out_dtype, self.packed_length(tensors))
        # An operator's own autograd drops tangents, and fails under `torch.func`.
        if self.autograd is not None and (carries_tangents() or functorch_is_active()):
            return self.autograd.transformed(*arguments)
        if self.keeps(options) and _will_record(tensors):
            return self.keeping_operator(*arguments)[0]
        if self.returns == "Tensor":
            return self.operator(*arguments)
        first, *others = self.operator(*arguments)
        return (first, *others) if others else first

    def packing_operator(self, *arguments: Any) -> Any:
        """Gives a packed result's words and its rows' sums."""
        return self.operator(*arguments)

    def to_named(self, tensors: Any, options: Any) -> dict[str, Any]:
        return schema.to_named(tensors, options)

    def from_named(self, named: dict[str, Any]) -> tuple[Any, Any]:
        return schema.from_named(named, self.tensors_type, self.options_type)

    def flatten(self, tensors: Any, options: Any) -> list[Any]:
        """Turns a call into the operator's arguments."""
        named = self.to_named(tensors, options)
        return [named[name] for name in self.argument_names]

    def parse(self, *arguments: Any) -> tuple[Any, Any]:
        """Turns the operator's arguments back into a call."""
        return self.from_named(dict(zip(self.argument_names, arguments, strict=True)))

    def define(self, name: str, returns: str, keeps: bool = False) -> Any:
        """Registers an operator with its kernel, its fake kernel and its count of FLOPs."""

        def parse(*arguments: Any) -> tuple[Any, Any]:
            tensors, options = self.parse(*arguments)
            return tensors, options._replace(keeps=True) if keeps else options

        def fake(like: torch.Tensor, *arguments: Any) -> Any:
            outputs: list[torch.Tensor] = []
            for shape, dtype in self.results(*parse(like, *arguments)):
                if isinstance(dtype, PackedDtype):
                    outputs += Content.empty(like, shape, dtype)
                else:
                    outputs.append(like.new_empty(shape, dtype=dtype))
            return _returned(outputs, returns)

        defined = define(
            name,
            functools.partial(self._kernel, returns, parse),
            fake,
            schema=f"({self.arguments}) -> {returns}",
        )

        @register_flop_formula(defined.overloadpacket, get_raw=True)
        def flops(*arguments: Any, out_val: Any) -> int:
            return 2 * self.multiply_adds(*self.parse(*arguments))

        return defined

    def _kernel(self, returns: str, parse: Callable[..., Any], *arguments: Any) -> Any:
        result = self.run_as_operator(*parse(*arguments))
        if isinstance(result, PackedTensor):
            result = content_of(result)
        return _returned(list(result) if isinstance(result, tuple) else [result], returns)

    def bypass_dispatcher(self, short: Callable[..., Any] = lambda *_: None) -> None:
        """Runs a plain call of the operator as a plain call of the function runs.

        The dispatcher and `custom_op`'s wrappers would cost compiled code more than the launch.
        `short` takes the operator's arguments, and gives the result or None.
        """
        kernel = torch.compiler.disable(functools.partial(self._kernel, self.returns, self.parse))
        count = len(self.argument_names)

        def wrap(dispatch: Callable[..., Any]) -> Callable[..., Any]:
            def call(*arguments: Any, **named: Any) -> Any:
                is_whole = len(arguments) == count and not named
                if is_whole and not (
                    any_autocast_enabled() or has_torch_function_unary(arguments[0])
                ):
                    if (result := short(*arguments)) is not None:
                        return result
                    if are_plain_tensors([x for x in arguments if isinstance(x, torch.Tensor)]):
                        return kernel(*arguments)
                return dispatch(*arguments, **named)

            return call

        intercept(self.operator, wrap)

    def run_as_operator(self, tensors: Any, options: Any) -> Any:
        """The operator's kernel, which may write to no argument."""
        return self.run(tensors, options)
