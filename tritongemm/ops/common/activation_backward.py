"""The derivatives of an activation and its gate, from the pre-activation."""

import math
from typing import Any, NamedTuple

import torch

from tritongemm.core.hardware import Gpu
from tritongemm.core.problem import Derivative
from tritongemm.device.epilogue.activations import ACTIVATIONS, is_users
from tritongemm.kernels.convert import activation_backward as kernel
from tritongemm.ops.common import checks, shapes, tensor_info, unfused
from tritongemm.ops.common.operation import Operation, Result
from tritongemm.ops.common.plan import FloatPlan
from tritongemm.ops.common.tensor_info import TensorInfo
from tritongemm.runtime.recording import allocate
from tritongemm.runtime.torch_internals import functorch_is_active, is_legacy_batched

Tensor = torch.Tensor


class _Tensors(NamedTuple):
    grad: Any
    pre: Any


class _Plan(FloatPlan):
    def __init__(self, tensors: _Tensors, options: Derivative, gpu: Gpu | None = None) -> None:
        checks.check_derivative(options.activation)
        infos = tensor_info.describe_all(tensors._asdict())
        self._place(infos, gpu)
        grad, pre = infos.values()
        self._shape, self.dtype = pre.shape, pre.dtype
        self.staged = self._staging.needed_by(infos)
        if not self.is_meta:
            result = TensorInfo.allocated(pre.shape, pre.dtype, self.device)
            layouts = [shapes.spread(x, x.shape) for x in (grad, pre, result)]
            self._launch = kernel.prepare(self._gpu, layouts[0], layouts[1], layouts[2], options)

    def launch(self, tensors: _Tensors, alpha: Any, beta: Any) -> Any:
        self._launch((*tensors, result := allocate(tensors.pre, self._shape, self.dtype)))
        return result


class _ActivationBackward(Operation):
    name = "activation_backward"
    arguments = "Tensor grad, Tensor pre, str? activation, str? gated"
    tensors_type, options_type, plan_type = _Tensors, Derivative, _Plan

    def run(self, tensors: _Tensors, options: Derivative) -> Any:
        """The plan takes matrices. DTensor could not flatten sharded axes, so that comes last."""
        rows = math.prod(tensors.pre.shape[:-1])
        matrices = (x.reshape(rows, x.shape[-1] if x.ndim else 1) for x in tensors)
        return super().run(_Tensors(*matrices), options).view(tensors.pre.shape)

    def results(self, tensors: _Tensors, options: Derivative) -> list[Result]:
        return [Result(tensors.pre.shape, tensors.pre.dtype)]

    def multiply_adds(self, tensors: _Tensors, options: Derivative) -> int:
        return 0


_BACKWARD = _ActivationBackward()

if torch.distributed.is_available():
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor.experimental import register_sharding

    @register_sharding(_BACKWARD.operator)
    def _placements(grad: Any, pre: Any, activation: str | None, gated: str | None) -> list[Any]:
        ways = Replicate(), *map(Shard, range(pre.ndim - bool(gated)))
        return [([each], [each, each, None, None]) for each in ways]


def _in_one_pass(grad: Tensor, pre: Tensor, of: Derivative) -> Tensor:
    return _BACKWARD.call(_Tensors(grad, pre), of)


class _UsersSlopes(torch.autograd.Function):
    """Nothing is known of their own derivatives, and leaving those out would be wrong."""

    @staticmethod
    def forward(pre: Tensor, of: Derivative) -> Tensor:
        return _in_one_pass(pre.new_ones(()).expand(_like_result(pre, of.gated).shape), pre, of)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.activation = inputs[1][0]

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise ValueError(f"activation {ctx.activation!r} has a first derivative, and no second")

    jvp = backward

    @staticmethod
    def vmap(_: Any, axes: tuple[Any, ...], pre: Tensor, of: Derivative) -> tuple[Tensor, int]:
        return _UsersSlopes.apply(pre.movedim(axes[0], 0), of), 0


def _like_result(pre: Tensor, gated: str | None) -> Tensor:
    return unfused.gate_and_up(pre, gated)[0] if gated else pre


def _slopes(pre: Tensor, of: Derivative) -> Tensor:
    """Those of each result with respect to its own pre-activations, in differentiable form."""
    activation, gated = of
    if is_users(activation):
        return _UsersSlopes.apply(pre, of)
    if not gated:
        return ACTIVATIONS[str(activation)].backward(torch.ones_like(pre), pre)
    gate, up = unfused.gate_and_up(pre, gated)
    of_gate = ACTIVATIONS[activation].backward(up, gate) if activation else up
    return unfused.joined(of_gate, unfused.activate(gate, activation), gated)


def needs_recomputing() -> bool:
    """Whether backward is itself differentiated, for which a kept pre-activation will not do."""
    return torch.is_grad_enabled() or functorch_is_active()


def gradient(grad: Tensor, pre: Tensor, of: Derivative) -> Tensor:
    """That of the pre-activation, in its dtype."""
    if not (needs_recomputing() or is_legacy_batched(grad)):
        return _in_one_pass(grad, pre, of)
    return (unfused.joined(grad, grad, of.gated) if of.gated else grad) * _slopes(pre, of)


def tangent(change: Tensor, pre: Tensor, of: Derivative) -> Tensor:
    parts = change * _slopes(pre, of)
    return torch.add(*unfused.gate_and_up(parts, of.gated)) if of.gated else parts
