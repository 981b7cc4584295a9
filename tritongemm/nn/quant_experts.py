"""`QuantExperts`, a layer of experts with quantized weights."""

from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F

from tritongemm.core.argument_checks import dense_tensor
from tritongemm.core.packing import PackedDtype
from tritongemm.core.rounding import round_up
from tritongemm.device.epilogue.activation import Activation
from tritongemm.formats.quantized import QuantizedMatrix, from_stored, join_rows, stored
from tritongemm.nn import rounding
from tritongemm.nn.quant_weights import (
    INT4,
    GroupSize,
    QuantWeights,
    options_of,
    resolved_group_size,
)
from tritongemm.ops.common import autocast, checks, unfused
from tritongemm.ops.common.plan_cache import cached_plan
from tritongemm.ops.common.short_path import Shortcut, short_call
from tritongemm.ops.common.tensor_info import Dtype
from tritongemm.ops.dense.short_path import needs_gradients
from tritongemm.ops.moe import arguments
from tritongemm.ops.moe.quantized import QUANTIZED_MOE, Options, QuantizedPlan, Tensors
from tritongemm.runtime.torch_internals import buffers_of, children_of, parameters_of

Tensor = torch.Tensor


class _Matrices(QuantWeights):
    """One matrix of each expert, one after another."""

    @property
    def _global_scales(self) -> int:
        return self.out_features

    def forward(self) -> tuple[Any, ...]:
        """Its tensors. Offloading wraps this method, to fetch a module's own."""
        buffers = buffers_of(self)  # as attributes, they would slow every call
        terms = buffers["scale"], buffers["zero"], buffers["global_scale"]
        return buffers["qdata"], *terms, parameters_of(self)["bias"]


def _by_expert(held: tuple[Any, ...], experts: int, rows: int, dtype: Dtype) -> list[Any]:
    """Views of a `QuantWeights`' tensors, as the operator takes them."""
    qdata, scale, zero, global_scale, bias = held
    values = qdata.view(dtype) if qdata.dtype == torch.uint8 else qdata
    scales = [
        x if x is None else x.detach().unflatten(1, (experts, -1)).transpose(0, 1)
        for x in (scale, zero)
    ]
    values, *by_row = (
        x if x is None else x.unflatten(0, (experts, -1))[:, :rows]
        for x in (values, global_scale, bias)
    )
    return [values, *scales, *by_row]


def _call_of(form: tuple[Any, ...], tensors: tuple[Any, ...]) -> tuple[Tensors, Options]:
    experts, hidden, wide, dtype, activation, gated, group_size, activation_dtype = form
    x, ids, weights = tensors[:3]
    for name, given in (("x", x), ("ids", ids), ("weights", weights)):
        dense_tensor(name, given)
    if x.ndim != 2 or x.shape[1] != hidden:
        raise ValueError(f"x has shape {list(x.shape)}; it must be [T, {hidden}]")
    gate_up = _by_expert(tensors[3:8], experts, wide, dtype)
    down = _by_expert(tensors[8:], experts, hidden, dtype)
    packed = dtype.name if isinstance(dtype, PackedDtype) else None
    options = Options(activation, gated, packed, group_size, activation_dtype)
    return Tensors._make((x, ids, weights, *gate_up, *down)), options


def _prepare(key: tuple[Any, ...], *present: Tensor) -> Shortcut:
    if needs_gradients(*present):
        return Shortcut(None)
    (form, are_absent), take = key, iter(present).__next__
    tensors = tuple(None if is_absent else take() for is_absent in are_absent)
    sized = cached_plan(QuantizedPlan, *_call_of(form, tensors))
    return Shortcut(sized.run if sized.program else None, sized.is_provisional)


class QuantExperts(torch.nn.Module):
    """`moe` with quantized weights, called with its `(x, ids, weights)`. A new one's are all zero.

    Args:
        num_experts, hidden_size, inner_size: `moe`'s E, H and I.
        gate_up_bias, down_bias: whether it has each.
        activation, gated: as for `moe`.
        weight_dtype, group_size, activation_dtype, scale_dtype: as for `QuantLinear`, but
            `activation_dtype` is not packed.

    Example:
        >>> experts = tg.nn.QuantExperts(4, 64, 32, weight_dtype=tg.float4, group_size=32)
        >>> [list(x.shape) for x in experts.dequantize()]
        [[4, 64, 64], [4, 64, 32]]
    """

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        inner_size: int,
        *,
        gate_up_bias: bool = False,
        down_bias: bool = False,
        activation: str | Activation | None = "silu",
        gated: str | None = "halves",
        weight_dtype: Dtype = INT4,
        group_size: GroupSize = "auto",
        activation_dtype: torch.dtype | None = None,
        scale_dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if min(sizes := (num_experts, hidden_size, inner_size)) < 1:
            raise ValueError(
                f"num_experts, hidden_size and inner_size are {sizes}; none may be below 1"
            )
        if isinstance(activation_dtype, PackedDtype):
            raise TypeError(
                f"activation_dtype is {activation_dtype}; experts take torch.int8, a float8 "
                "type or None"
            )
        self.activation, self.gated = checks.activation_name(activation), gated
        arguments.check_activation(self.activation, gated)
        self.num_experts, self.hidden_size, self.inner_size = sizes
        self.weight_dtype, self.activation_dtype = weight_dtype, activation_dtype
        self.group_size = resolved_group_size(group_size, activation_dtype)
        shared: dict[str, Any] = {
            "weight_dtype": weight_dtype, "group_size": self.group_size, "scale_dtype": scale_dtype,
            "activation_dtype": activation_dtype, "device": device, "dtype": dtype,
        }  # fmt: skip
        wide, hidden = (num_experts * self._padded(rows) for rows in (self._wide, hidden_size))
        self.gate_up = _Matrices(hidden_size, wide, gate_up_bias, **shared)
        self.down = _Matrices(inner_size, hidden, down_bias, **shared)

    @property
    def _wide(self) -> int:
        return self.inner_size * (2 if self.gated else 1)

    @property
    def _stored_gated(self) -> str | None:
        """The weight-only kernels pair only neighbours, so for them halves are interleaved."""
        return "interleaved" if self.gated and self.activation_dtype is None else self.gated

    def _padded(self, rows: int) -> int:
        """An expert's rows in memory. No block of scales may span two experts."""
        return round_up(rows, self.group_size or 1) if self.activation_dtype else rows

    def _reordered(self, x: Tensor, source: str | None, target: str | None) -> Tensor:
        """`x` has `gate_up`'s outputs along its second axis."""
        if not (source and target) or source == target:
            return x
        gate, up = unfused.gate_and_up(x.movedim(1, -1), source)
        return unfused.joined(gate, up, target).movedim(-1, 1)

    @classmethod
    def from_weights(
        cls,
        gate_up: Tensor,
        down: Tensor,
        weight_dtype: Dtype = INT4,
        *,
        group_size: GroupSize = "auto",
        activation_dtype: torch.dtype | None = None,
        scale_dtype: torch.dtype | None = None,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        activation: str | Activation | None = "silu",
        gated: str | None = "halves",
    ) -> Self:
        """Quantizes `moe`'s weights, `[E, 2I, H]` and `[E, H, I]`.

        Example:
            >>> x, ids = torch.ones(1, 4, device="cuda"), torch.tensor([[0, 2]], device="cuda")
            >>> gate_up, down = x.new_full((3, 2, 4), 1.5), x.new_full((3, 4, 1), 3)
            >>> layer = tg.nn.QuantExperts.from_weights(gate_up, down, tg.float4, activation="relu")
            >>> layer(x, ids, x.new_tensor([[0.5, 0.25]])).tolist()
            [[81.0, 81.0, 81.0, 81.0]]
        """
        arguments.check_weights(gate_up, down, gate_up_bias, down_bias, gated)
        layer = cls(
            *down.shape, activation=activation, gated=gated, weight_dtype=weight_dtype,
            group_size=group_size, activation_dtype=activation_dtype, scale_dtype=scale_dtype,
            device="meta", dtype=down.dtype,
        )  # fmt: skip
        orders = (gated, layer._stored_gated), (None, None)
        given = zip((layer.gate_up, layer.down), (gate_up, down), orders, strict=True)
        for matrices, weight, order in given:
            experts = (layer._reordered(x, *order)[0] for x in weight.detach().split(1))
            matrices._hold(layer._joined([rounding.round_for(matrices, x) for x in experts]))
        layer._take_biases(gate_up_bias, down_bias)
        return layer

    @classmethod
    def _from_matrices(
        cls, gate_up: Sequence[Sequence[QuantizedMatrix]], down: Sequence[QuantizedMatrix],
        gate_up_bias: Tensor | None, down_bias: Tensor | None, dtype: torch.dtype, **gate: Any,
    ) -> Self:  # fmt: skip
        """For the readers of checkpoints. An expert's `gate_up` is one matrix, or its two parts."""
        pieces = [*down, *(part for parts in gate_up for part in parts)]
        if len({x.scheme for x in pieces}) > 1 or any(x.perm is not None for x in pieces):
            raise ValueError("all experts must have one scheme, and their inputs in order")
        options, (hidden, inner) = options_of(down[0], dtype), down[0].values.shape
        layer = cls(len(down), hidden, inner, **gate, **options, device="meta", dtype=dtype)
        interleaves = layer._stored_gated == "interleaved"
        if len(gate_up[0]) == 1 and layer._stored_gated != layer.gated:
            raise ValueError("its gates and their partners must be stored apart, or interleaved")
        if len(gate_up[0]) == 2 and layer.inner_size % layer.down.block_rows:
            raise ValueError(f"its {layer.inner_size} gates are not whole blocks of scales")
        if len(gate_up[0]) == 2 and interleaves and layer.down.block_rows > 1:
            raise ValueError("interleaved gates cannot have blocks of scales of their own")
        layer.gate_up._take(layer._joined([join_rows(parts, interleaves) for parts in gate_up]))
        layer.down._take(layer._joined(down))
        layer._take_biases(gate_up_bias, down_bias)
        return layer

    def _joined(self, experts: Sequence[QuantizedMatrix]) -> QuantizedMatrix:
        def padded(expert: QuantizedMatrix) -> QuantizedMatrix:
            (rows, k), (qdata, sums) = expert.values.shape, stored(expert.values)
            if not (spare := self._padded(rows) - rows):
                return expert
            qdata = F.pad(qdata, (0, 0, 0, spare))
            return expert._replace(values=from_stored(qdata, sums, self.weight_dtype, k))

        return join_rows([*map(padded, experts)])

    def _take_biases(self, gate_up: Tensor | None, down: Tensor | None) -> None:
        orders = (self.gated, self._stored_gated), (None, None)
        given = zip((self.gate_up, self.down), (gate_up, down), orders, strict=True)
        for matrices, bias, order in given:
            if bias is not None:
                spare = self._padded(bias.shape[1]) - bias.shape[1]
                flat = F.pad(self._reordered(bias.detach(), *order), (0, spare)).flatten()
                matrices.bias = torch.nn.Parameter(flat.clone(), bias.requires_grad)

    def dequantize(self) -> tuple[Tensor, Tensor]:
        """`gate_up` and `down` as floats, as `moe` takes them.

        Example:
            >>> gate_up, down = torch.full((1, 2, 1), 7.0), torch.full((1, 1, 1), -3.5)
            >>> [x.tolist() for x in tg.nn.QuantExperts.from_weights(gate_up, down).dequantize()]
            [[[[7.0], [7.0]]], [[[-3.5]]]]
        """
        gate_up, down = (
            x.dequantize().unflatten(0, (self.num_experts, -1)) for x in (self.gate_up, self.down)
        )
        gate_up = self._reordered(gate_up[:, : self._wide], self._stored_gated, self.gated)
        return gate_up.contiguous(), down[:, : self.hidden_size].contiguous()

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        form = (
            self.num_experts, self.hidden_size, self._wide, self.weight_dtype, self.activation,
            self._stored_gated, self.group_size, self.activation_dtype,
        )  # fmt: skip
        matrices = children_of(self)
        tensors = (
            autocast.cast(x),
            ids,
            weights,
            *matrices["gate_up"].forward(),
            *matrices["down"].forward(),
        )
        if not torch.compiler.is_dynamo_compiling():
            key = form, tuple([each is None for each in tensors])
            present = [each for each in tensors if each is not None]
            if (y := short_call(_prepare, key, *present)) is not None:
                return y
        return QUANTIZED_MOE.call(*_call_of(form, tensors))

    def extra_repr(self) -> str:
        names = "num_experts", "hidden_size", "inner_size", "activation", "gated"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)
