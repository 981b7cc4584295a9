"""The backward pass of a layer of experts, as one recording.

With `hidden = weight * activate(pre)` for each row, and `grad` gathered by token:

| GEMM | gives |
|---|---|
| `grad @ down`, with the derivative as its epilogue | `pre_grad`, `hidden`, the weights' gradient |
| `grad.T @ hidden`, for each expert | the gradient of `down` |
| `pre_grad.T @ x`, for each expert, with `x` gathered | the gradient of `gate_up` |
| `pre_grad @ gate_up`, and a sum of each token's rows | the gradient of `x` |

So of the forward pass it needs only `pre`. It sorts the slots again, which takes microseconds.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from tritongemm.core.problem import Derivative
from tritongemm.core.rounding import ceil_div
from tritongemm.device.epilogue.backward import DOT_COLUMNS
from tritongemm.kernels.moe import routing, weights_gradient
from tritongemm.ops.common import checks, schema, unfused
from tritongemm.ops.common.operation import Operation, Result
from tritongemm.ops.common.tensor_info import TensorInfo
from tritongemm.ops.moe.plan import LayerPlan, matrix
from tritongemm.runtime.recording import allocate, in_torch

# Gradients come in this order.
DIFFERENTIABLE = ("weights", "down", "down_bias", "gate_up", "gate_up_bias", "x")


class Tensors(NamedTuple):
    x: Any
    gate_up: Any
    down: Any
    ids: Any
    weights: Any
    gate_up_bias: Any
    down_bias: Any
    grad: Any
    pre: Any


class Options(NamedTuple):
    activation: str | None
    gated: str | None
    precision: str | None
    wanted: tuple[bool, ...]  # for each of `DIFFERENTIABLE`
    transposed: tuple[bool, ...]  # the gradient comes with its last two axes swapped

    @property
    def names(self) -> list[str]:
        return [name for name, wanted in zip(DIFFERENTIABLE, self.wanted, strict=True) if wanted]

    def is_transposed(self, name: str) -> bool:
        return self.transposed[DIFFERENTIABLE.index(name)]


def _ones(like: torch.Tensor) -> tuple[torch.Tensor]:
    return (like.new_ones(1),)


def _cast(x: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor]:
    return (x.to(dtype),)


class BackwardPlan(LayerPlan):
    def _prepare(self, infos: Mapping[str, TensorInfo], options: Options) -> None:
        checks.check_derivative(options.activation)
        x, gate_up, down, ids, weights, grad, pre = (
            infos[name] for name in Tensors._fields if not name.endswith("bias")
        )
        self._options, gpu, slots = options, self._gpu, self._slots
        wide, pre_grad = unfused.widened(self.dtype), self._new(*pre.shape)
        self._route = routing.prepare(gpu, matrix(ids), self._experts, matrix(weights), wide)
        self._dots = dots = self._new(slots, ceil_div(down.shape[2], DOT_COLUMNS.value), dtype=wide)
        # Beside a derivative's loads, a gather costs three times as much.
        self._grad = grads = self._gathered(grad, down.shape[2] * (3 + ("down" in options.names)))
        self._x = xs = self._gathered(x, gate_up.shape[1] * ("gate_up" in options.names))
        hidden = self._add_gemm(
            "hidden",
            {
                "a": grads.info,
                "b": down,
                "a_rows": grads.index,
                "row_weights": self._new(slots, dtype=wide),
            },
            beside={"pre_activation": pre, "pre_activation_grad": pre_grad, "row_dots": dots},
            derivative=Derivative(options.activation, options.gated),
        )
        ones = self._new(slots, 1)._replace(strides=(0, 0))
        # Each is `left.T @ right`, with the index of either.
        factors = {
            "down": ((grads.info, grads.index), (hidden, None)),
            "down_bias": ((self._new(slots, 1), None), (grads.info, grads.index)),
            "gate_up": ((pre_grad, None), (xs.info, xs.index)),
            "gate_up_bias": ((ones, None), (pre_grad, None)),
        }
        for name in factors.keys() & options.names:
            (left, a_cols), (right, b_rows) = factors[name][
                :: -1 if options.is_transposed(name) else 1
            ]
            arguments = {"a": left.mT, "b": right, "a_cols": a_cols, "b_rows": b_rows}
            self._add_gemm(name, arguments, along_k=True, dtype=infos[name].dtype)
        if "x" in options.names:
            self._add_gemm("x", {"a": pre_grad, "b": gate_up})
            self._combine = self._combining(None)
        bias = infos.get("down_bias")
        self._sum_dots = weights_gradient.prepare(
            gpu, matrix(dots), matrix(ids), matrix(grad), bias and matrix(bias)
        )

    def result_dtypes(self, options: Options) -> list[torch.dtype]:
        return [self._infos[name].dtype for name in options.names]

    def launch(self, tensors: Tensors, alpha: Any, beta: Any) -> Any:
        x, gate_up, down, ids, weights, _, down_bias, grad, pre = tensors
        offsets, tokens, rows, row_weights = self._route(ids, weights)
        dots = allocate(x, self._dots.shape, self._dots.dtype)
        pre_grad = allocate(x, self._infos["pre"].shape, self.dtype)
        a, index = grads = self._grad(grad, tokens, rows)
        hidden = self.gemms["hidden"](
            a, down, offsets, index, row_weights=row_weights, pre_activation=pre,
            pre_activation_grad=pre_grad, row_dots=dots,
        )  # fmt: skip

        def blank(name: str) -> Any:
            return allocate(x, self._infos[name].shape, self._infos[name].dtype)

        def per_expert(name: str, *factors: tuple[Any, Any]) -> Any:
            (a, a_cols), (b, b_rows) = factors[:: -1 if self._options.is_transposed(name) else 1]
            return self.gemms[name](a, b, offsets, a_cols, b_rows)

        def gradient(name: str) -> Any:
            if name == "weights":
                self._sum_dots((dots, ids, grad, down_bias), rows, out := blank(name))
                return out
            if name == "down":
                return per_expert(name, grads, (hidden, None))
            if name == "down_bias":
                (narrow,) = in_torch(_cast, row_weights, self.dtype, gives=(self.dtype,))
                return per_expert(name, (narrow, None), grads)
            if name == "gate_up":
                return per_expert(name, (pre_grad, None), self._x(x, tokens, rows))
            if name == "gate_up_bias":
                (ones,) = in_torch(_ones, x, gives=(self.dtype,))
                return per_expert(name, (ones, None), (pre_grad, None))
            product = self.gemms[name](pre_grad, gate_up, offsets)
            self._combine((product, out := blank(name), None), rows)
            return out

        first, *others = map(gradient, self._options.names)
        return (first, *others) if others else first


class MoeBackward(Operation):
    name = "moe_backward"
    arguments = """
        Tensor x, Tensor gate_up, Tensor down, Tensor ids, Tensor weights, Tensor? gate_up_bias,
        Tensor? down_bias, Tensor grad, Tensor pre,
        str? activation, str? gated, str? precision, bool[] wanted, bool[] transposed
    """
    returns = "Tensor[]"
    tensors_type, options_type, plan_type = Tensors, Options, BackwardPlan
    operands = ()

    def results(self, tensors: Tensors, options: Options) -> list[Result]:
        """A bias's gradient is `[E, 1, N]`."""

        def result(name: str) -> Result:
            like = schema.by_name(tensors)[name]
            like = like[:, None] if name.endswith("bias") else like
            return Result((like.mT if options.is_transposed(name) else like).shape, like.dtype)

        return list(map(result, options.names))

    def multiply_adds(self, tensors: Tensors, options: Options) -> int:
        down, gate_up = (x.shape[1] * x.shape[2] for x in (tensors.down, tensors.gate_up))
        each = {"down": down, "gate_up": gate_up, "x": gate_up}
        return tensors.ids.numel() * (down + sum(each.get(name, 0) for name in options.names))


MOE_BACKWARD = MoeBackward()
MOE_BACKWARD.bypass_dispatcher()
