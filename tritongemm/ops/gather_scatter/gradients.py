"""The gradients of both gather-scatter operations, which are made of those same operations."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from tritongemm.core.dtypes import FLOAT_DTYPES
from tritongemm.core.problem import Derivative
from tritongemm.kernels.gather_scatter.routing_weights import routing_weights_backward
from tritongemm.ops.common import activation_backward, dequantization, scales
from tritongemm.ops.common.autograd import Gradients, Multiply, Recorded
from tritongemm.ops.common.staging import Staging
from tritongemm.ops.common.unfused import places, take, widened
from tritongemm.ops.gather_scatter.plan import Options, Tensors
from tritongemm.runtime.operators import traceable

Tensor = torch.Tensor


class Gemms(NamedTuple):
    """Calls both operations, without checking their indices."""

    multiply: Multiply
    precision: str | None

    def _run(self, a: Tensor, b: Tensor, arguments: dict[str, Any]) -> Tensor:
        options = {name: arguments.pop(name) for name in Options._fields if name in arguments}
        precision = self.precision if a.dtype == torch.float32 else None
        return self.multiply(Tensors(a, b, **arguments), Options(precision=precision, **options))

    def rows(self, a: Tensor, b: Tensor, **arguments: Any) -> Tensor:
        return self._run(a, b, arguments)

    def along_k(self, a: Tensor, b: Tensor, **arguments: Any) -> Tensor:
        return self._run(a, b, {**arguments, "along_k": True})

    def to_rows_of(self, like: Tensor, a: Tensor, b: Tensor, **arguments: Any) -> Tensor:
        return self.rows(a, b, out_shape=tuple(like.shape), is_gradient=True, **arguments)


def _fake_routing_weights_backward(
    grad: Tensor, a: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    return torch.empty_like(grad), grad.new_empty(grad.shape[0], dtype=widened(grad.dtype))


_routing_weights_backward = traceable(
    "weigh", routing_weights_backward, _fake_routing_weights_backward, mutates_args=("grad",)
)


def _row_dots(product: Tensor, other: Tensor) -> Tensor:
    """Each row's dot product. A dropped row is zero in one, and may be anything in the other."""
    other = other.to(product.dtype)
    if not torch.is_grad_enabled():
        return torch.where((product == 0) | (other == 0), 0, product * other).sum(1)
    return (product * other).sum(1)


def _as_groups(x: Tensors) -> Tensors:
    """Rewrites joined rows as a group of single rows for each slot, with repeated destinations."""
    (m, slots), device = x.a_rows.shape, x.a.device
    rows = torch.arange(m, device=device)
    ends = rows.new_full((1,), m) if x.offsets is None else x.offsets.cummax(0).values.clamp(0, m)
    live = rows < ends[-1]  # the others would fall into the next slot's first group
    out_rows = torch.where(live, rows if x.out_rows is None else x.out_rows, -1)
    b = x.b.reshape(ends.shape[0], slots, x.a.shape[1], x.b.shape[-1])
    return x._replace(
        b=b.transpose(0, 1).flatten(0, 1),
        a_rows=torch.where(live, x.a_rows.T, -1).flatten(),
        out_rows=out_rows.repeat(slots),
        offsets=(m * torch.arange(slots, device=device)[:, None] + ends).flatten(),
        row_weights=None if x.row_weights is None else x.row_weights.where(live, 0).repeat(slots),
    )


def _b_gradient(gemms: Gemms, x: Tensors, grad: Tensor, alpha: float) -> Tensor:
    a, weights = x.a, x.row_weights
    if weights is not None and x.a_rows is None:  # so that the fastest kernel can run
        a, weights = (a * weights.to(widened(a.dtype))[:, None]).to(a.dtype), None
    exact = alpha == 1 and x.b_cols is None
    shared = {
        "offsets": x.offsets,
        "k_weights": weights,
        "out_dtype": a.dtype if exact else widened(a.dtype),
    }
    if x.b.stride(-2) == 1:  # in b's own layout, or autograd would copy it
        found = gemms.along_k(grad.T, a, a_cols=x.out_rows, b_rows=x.a_rows, **shared).mT
    else:
        found = gemms.along_k(a.T, grad, a_cols=x.a_rows, b_rows=x.out_rows, **shared)
    if x.b_cols is not None:
        count = x.b.shape[-1]
        with_spare = found.new_zeros((*found.shape[:-1], count + 1))
        found = with_spare.index_add(-1, places(x.b_cols, count), found)[..., :count]
    return found if alpha == 1 else alpha * found


def _is_expert_down_projection(x: Tensors, wanted: Collection[str]) -> bool:
    """Whether one fused pass can give the gradient of the routing weights."""
    plain = x.a_rows is None and x.bias is None and x.a.numel() > 0
    if not plain or "row_weights" not in wanted or torch.is_grad_enabled():
        return False
    staging = Staging.on(None)
    readable = all(
        t.dtype == staging.dtype(t.dtype) and not t.is_neg() for t in (x.a, x.row_weights)
    )
    return readable and x.a.is_floating_point()


def _operand_gradients(
    gemms: Gemms, x: Tensors, grad: Tensor, alpha: float, wanted: Collection[str]
) -> Gradients:
    """The gradients of a and b, and of the routing weights where those come cheaply."""
    grads, given_b = {}, x.b
    if joined := x.a_rows is not None and x.a_rows.ndim == 2:
        slots, x = x.a_rows.shape[1], _as_groups(x)
    back = {"a_rows": x.out_rows, "offsets": x.offsets, "alpha": alpha}
    if _is_expert_down_projection(x, wanted):
        grads["a"] = gemms.rows(grad, take(x.b, -1, x.b_cols).mT, **back)
        weighted, grads["row_weights"] = _routing_weights_backward(grads["a"], x.a, x.row_weights)
        x = x._replace(a=weighted, row_weights=None)
    elif "a" in wanted:
        back |= {"out_rows": x.a_rows, "row_weights": x.row_weights}
        grads["a"] = gemms.to_rows_of(x.a, grad, take(x.b, -1, x.b_cols).mT, **back)
    if "b" in wanted:
        grads["b"] = _b_gradient(gemms, x, grad, alpha)
        if joined:
            grads["b"] = grads["b"].unflatten(0, (slots, -1)).transpose(0, 1).reshape(given_b.shape)
    return grads


def _unweighted(gemms: Gemms, x: Tensors, alpha: float, dtype: torch.dtype, **more: Any) -> Tensor:
    """The product's rows, with their bias."""
    read = {"a_rows": x.a_rows, "b_cols": x.b_cols, "offsets": x.offsets, "bias": x.bias}
    return gemms.rows(x.a, x.b, alpha=1.0 * alpha, out_dtype=widened(dtype), **read, **more)


def _weights_gradient(gemms: Gemms, x: Tensors, options: Options, grad: Tensor) -> Tensor:
    activated = {"activation": options.activation, "gated": options.gated}
    rows = _unweighted(gemms, x, options.alpha, grad.dtype, **activated)
    return _row_dots(rows, take(grad, 0, x.out_rows))


def _gather_scatter(
    gemms: Gemms, x: Tensors, options: Options, kept: Tensor | None, grad: Tensor,
    wanted: Collection[str],
) -> Gradients:  # fmt: skip
    grads: Gradients = {}
    m = (x.a if x.a_rows is None else x.a_rows).shape[0]
    n = x.b.shape[-1] if x.b_cols is None else x.b_cols.shape[0]
    if "c" in wanted:
        grads["c"] = grad
        if options.beta != 1:  # with K = 0, the operation only scales what it hits
            a, b = (
                grad.new_empty(s, dtype=widened(grad.dtype))
                for s in ((m, 0), (*x.b.shape[:-2], 0, n // 2 if options.gated else n))
            )
            where = {"out_rows": x.out_rows, "out_cols": x.out_cols, "offsets": x.offsets}
            grads["c"] = gemms.rows(a, b, c=grad, beta=options.beta, **where)

    if x.out_cols is not None:
        grad = take(take(grad, 0, x.out_rows), 1, x.out_cols)
        x = x._replace(out_rows=None)
    dtype = x.a.dtype if x.a.is_floating_point() else widened(grad.dtype)
    grad, of = grad.to(dtype), Derivative(options.activation, options.gated)
    if any(of):
        if "row_weights" in wanted:
            grads["row_weights"] = _weights_gradient(gemms, x, options, grad)
        if kept is None or activation_backward.needs_recomputing():
            kept = _unweighted(gemms, x, options.alpha, dtype)
        grad = take(grad, 0, x.out_rows)
        if x.row_weights is not None:
            grad = grad * x.row_weights.to(widened(dtype))[:, None]
        grad = activation_backward.gradient(grad, kept, of).to(dtype)
        x, wanted = x._replace(out_rows=None, row_weights=None), set(wanted) - {"row_weights"}
    if x.a.numel() and x.b.numel() and m:
        grads |= _operand_gradients(gemms, x, grad, options.alpha, wanted)
    else:
        grads |= {name: torch.zeros_like(getattr(x, name)) for name in "ab" if name in wanted}
    if "bias" in wanted:
        row = grad.new_ones(1, m) if x.row_weights is None else x.row_weights.to(grad.dtype)[None]
        summed = {"b_rows": x.out_rows, "offsets": x.offsets, "out_dtype": widened(grad.dtype)}
        grads["bias"] = gemms.along_k(row, grad, **summed).squeeze(-2)
    if "row_weights" in wanted and "row_weights" not in grads:
        grads["row_weights"] = _weights_gradient(gemms, x, options, grad)
    return grads


def _gather_k(gemms: Gemms, x: Tensors, grad: Tensor, wanted: Collection[str]) -> Gradients:
    grads: Gradients = {}
    dtype = x.a.dtype if x.a.is_floating_point() else widened(grad.dtype)
    a, grad = x.a.T.to(dtype), grad.to(dtype)
    shared = {"offsets": x.offsets, "row_weights": x.k_weights}
    if "a" in wanted:
        grads["a"] = gemms.to_rows_of(
            a, x.b, grad.mT, a_rows=x.b_rows, out_rows=x.a_cols, **shared
        ).T
    if "b" in wanted:
        grads["b"] = gemms.to_rows_of(x.b, a, grad, a_rows=x.a_cols, out_rows=x.b_rows, **shared)
    if "k_weights" in wanted:
        terms = gemms.rows(a, grad, a_rows=x.a_cols, offsets=x.offsets, out_dtype=widened(dtype))
        grads["k_weights"] = _row_dots(terms, take(x.b, 0, x.b_rows))
    return grads


def needed(options: Options, wanted: Collection[str]) -> Collection[str]:
    return set(Tensors._fields) - {"c", "out"}


def _of_plain(call: Recorded, grad: Tensor, wanted: Collection[str]) -> Gradients:
    gemms, tensors = Gemms(call.multiply, call.options.precision), Tensors(**call.values)
    if call.options.along_k:
        grads = _gather_k(gemms, tensors, grad, wanted)
    else:
        grads = _gather_scatter(gemms, tensors, call.options, call.kept, grad, wanted)
    return {name: grads[name].sum_to_size(call.described[name].shape) for name in wanted}


def gradients(call: Recorded, grad: Tensor, wanted: Collection[str]) -> Gradients:
    a, b = (call.described[name].dtype for name in "ab")
    if a == b in (*FLOAT_DTYPES, torch.int8) and call.described.keys().isdisjoint(scales.NAMES):
        return _of_plain(call, grad, wanted)
    dtype = dequantization.float_type(torch.float64 if a == torch.float64 else grad.dtype)
    return dequantization.through_floats(_of_plain, call, grad, wanted, scales.NAMES, dtype)
