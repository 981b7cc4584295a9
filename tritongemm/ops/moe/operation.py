"""`moe` as an operator, with its gradients."""

from collections.abc import Collection
from typing import Any

import torch

from tritongemm.ops.common import checks, schema, tensor_info
from tritongemm.ops.common.activation_backward import needs_recomputing
from tritongemm.ops.common.autograd import Derivatives, Gradients, Recorded
from tritongemm.ops.common.operation import Operation, Result
from tritongemm.ops.moe import arguments, backward
from tritongemm.ops.moe.arguments import Options, Tensors
from tritongemm.ops.moe.backward import DIFFERENTIABLE, MOE_BACKWARD
from tritongemm.ops.moe.composed import composed
from tritongemm.ops.moe.plan import MoePlan
from tritongemm.runtime.torch_internals import (
    carries_tangents,
    functorch_is_active,
    is_legacy_batched,
)


def _by_composing(call: Recorded, grad: torch.Tensor, wanted: Collection[str]) -> Gradients:
    is_recorded = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, or the gradient of x would also count its path through the router's weights.
        leaves = {name: call.values[name].view_as(call.values[name]) for name in wanted}
        result = composed(Tensors(**call.values | leaves), call.options)
    grads = torch.autograd.grad(result, [*leaves.values()], grad, create_graph=is_recorded)
    return dict(zip(leaves, grads, strict=True))


def gradients(call: Recorded, grad: torch.Tensor, wanted: Collection[str]) -> Gradients:
    if needs_recomputing() or is_legacy_batched(grad):
        return _by_composing(call, grad, wanted)
    tensors, pre = Tensors(**call.values), call.kept
    if pre is None:
        _, pre = MOE.keeping_operator(*MOE.flatten(tensors, call.options))
    # In the weights' own layout, or autograd would copy their gradients.
    transposed = [
        name in ("gate_up", "down") and call.described[name].is_column_major
        for name in DIFFERENTIABLE
    ]
    activation, gated, precision, *_ = call.options
    options = backward.Options(
        activation, gated, precision,
        tuple(name in wanted for name in DIFFERENTIABLE), tuple(transposed),
    )  # fmt: skip
    # A sum's gradient is broadcast, and only the slowest kernel would read that.
    found = MOE_BACKWARD.call(backward.Tensors._make((*tensors, grad.contiguous(), pre)), options)
    grads = zip(options.names, found if isinstance(found, tuple) else (found,), strict=True)
    return {
        name: x.mT if options.is_transposed(name) else x.view(call.described[name].shape)
        for name, x in grads
    }


class Moe(Operation):
    name = "moe"
    arguments = """
        Tensor x, Tensor gate_up, Tensor down, Tensor ids, Tensor weights, Tensor? gate_up_bias,
        Tensor? down_bias, str? activation, str? gated, str? precision, int[]? tile
    """
    tensors_type, options_type, plan_type = Tensors, Options, MoePlan
    derivatives = Derivatives(lambda *_: Tensors._fields, gradients)
    operands = ("x", "gate_up", "down")
    can_keep = True

    def check(self, tensors: Tensors, options: Options) -> Options:
        tensor_info.check_tensors(schema.by_name(tensors))
        checks.check_options(None, options.precision, options.config)
        return options

    def results(self, tensors: Tensors, options: Options) -> list[Result]:
        arguments.checked(tensors, options, fake=True)
        kept = Result((tensors.ids.numel(), tensors.gate_up.shape[1]), tensors.x.dtype)
        return [Result(tensors.x.shape, tensors.x.dtype), kept][: 1 + options.keeps]

    def multiply_adds(self, tensors: Tensors, options: Options) -> int:
        each = sum(x.shape[1] * x.shape[2] for x in (tensors.gate_up, tensors.down))
        return tensors.ids.numel() * each

    def call_operator(self, tensors: Tensors, options: Options) -> Any:
        if carries_tangents() or functorch_is_active():
            return composed(tensors, options)
        return super().call_operator(tensors, options)


MOE = Moe()
MOE.bypass_dispatcher()
