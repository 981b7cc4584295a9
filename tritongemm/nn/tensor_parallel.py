"""`QuantLinear` under torch's `ColwiseParallel` and `RowwiseParallel`.

Its buffers become DTensors, so its state is sharded too. Each rank multiplies its own part as any
layer does.
"""

import math
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

from tritongemm.core.layout import contiguous_strides
from tritongemm.core.packing import PackedDtype, Packing
from tritongemm.formats import conversions, state
from tritongemm.formats.rows import Rows
from tritongemm.nn.quant_forward import multiply
from tritongemm.nn.quant_linear import QuantLinear
from tritongemm.nn.quant_state import BUFFERS, Tensors
from tritongemm.ops.common import autocast
from tritongemm.ops.common.tensor_info import Operand
from tritongemm.runtime.torch_internals import buffers_of, copy_hooks, extend_parallel_style

Tensor = torch.Tensor


def _local(x: Any) -> Any:
    return x.to_local() if isinstance(x, DTensor) else x


def _sendable(x: Tensor) -> Tensor:
    """Not every backend sends float8."""
    return x.view(torch.uint8) if x.itemsize == 1 else x


def _whole(x: DTensor) -> Tensor:
    own, layout = _sendable(x.to_local()), (x.device_mesh, x.placements)
    sent = DTensor.from_local(own, *layout, shape=x.shape, stride=x.stride())
    return sent.full_tensor().view(x.dtype)


class ShardedQuantLinear(QuantLinear):
    """It takes and gives DTensors. The style's hooks convert them."""

    mesh: Any
    by_inputs: bool
    own_sums: Tensor | None  # of this rank's part of each row

    def _local_qdata(self) -> Tensor:
        return _local(self.qdata).flatten(1)

    def _sum_own_rows(self, *_: Any) -> None:
        if self.by_inputs and isinstance(dtype := self.weight_dtype, PackedDtype):
            length = self.in_features // self.mesh.size()
            rows = Rows(self._local_qdata(), length, Packing.of(dtype.stored))
            self.own_sums = conversions.summed(rows, self.own_sums).sums

    def _prepare_load(self, own: Tensors, assign: bool) -> Tensors:
        state.check_fit(own, {name: getattr(self, name) for name in (*BUFFERS, "bias")})
        return own

    def forward(self, input: Any) -> Tensor:
        buffers = {name: _local(x) for name, x in buffers_of(self).items()}
        mesh, bias, length = self.mesh, _local(self.bias), self.in_features
        if self.by_inputs and self.perm is None:
            x = input.redistribute(mesh, [Shard(input.ndim - 1)]).to_local()
        else:  # this rank's columns may multiply any of the inputs
            x = input.redistribute(mesh, [Replicate()]).to_local(grad_placements=[Partial()])
        if self.by_inputs:
            x = x if self.perm is None else x.index_select(-1, buffers["perm"])
            buffers |= {"qdata": self._local_qdata(), "sums": self.own_sums, "perm": None}
            length //= mesh.size()
            if bias is not None and mesh.get_local_rank():  # one rank adds it; all get its gradient
                bias = bias - bias.detach()
        form = self.weight_dtype, length, self.group_size, self.activation_dtype
        y = multiply(form, autocast.cast(x), buffers, bias)
        shape = torch.Size([*y.shape[:-1], self.out_features])
        placement = Partial() if self.by_inputs else Shard(y.ndim - 1)
        return DTensor.from_local(
            y, mesh, [placement], shape=shape, stride=contiguous_strides(shape)
        )

    def _gathered(self) -> QuantLinear:
        whole = QuantLinear(
            self.in_features, self.out_features, False, **self._options, device="meta",
            dtype=self.float_dtype,
        )  # fmt: skip
        held = {name: x for name, x in buffers_of(self).items() if isinstance(x, DTensor)}
        buffers_of(whole).update({name: _whole(x) for name, x in held.items()})
        whole.qdata = whole.qdata.flatten(1)
        return whole

    @property
    def qweight(self) -> Operand:
        return self._gathered().qweight

    def dequantize(self) -> Tensor:
        return self._gathered().dequantize()


def _check_parts(layer: QuantLinear, ranks: int, by_inputs: bool) -> None:
    name, size, unit = "out_features", layer.out_features, layer.block_rows
    if by_inputs:
        name, size = "in_features", layer.in_features
        unit = layer.group_size or 1 if len(layer.scale) > 1 else 1
        if isinstance(layer.weight_dtype, PackedDtype):  # a plane's rows are whole vectors
            packing = Packing.of(layer.weight_dtype)
            unit = math.lcm(unit, packing.plane_size(1) * packing.per_word)
    if (by_inputs or unit > 1) and size % (ranks * unit):
        raise ValueError(
            f"{name} is {size}; for {ranks} ranks it must be a multiple of {ranks * unit}, so that "
            "each has whole groups and whole vectors of packed weights"
        )


def _shard(style: Any, layer: Any, mesh: Any, apply_to: Any) -> None:
    by_inputs = isinstance(style, RowwiseParallel)
    _check_parts(layer, mesh.size(), by_inputs)
    axes = {"qdata": 0, "sums": 0, "scale": 1, "zero": 1, "bias": 0}
    if by_inputs:
        if isinstance(layer.weight_dtype, PackedDtype) and layer.weight_dtype.bits not in (1, 4):
            layer.qdata = layer.qdata.unflatten(1, (layer.weight_dtype.bits, -1))  # by plane
        by_group = {"scale": 0, "zero": 0} if len(layer.scale) > 1 else {}
        axes = {"qdata": layer.qdata.ndim - 1, "perm": 0, **by_group}

    def spread(name: str) -> Tensor:
        whole, placement = getattr(layer, name).detach(), axes.get(name)
        placements = [Replicate() if placement is None else Shard(placement)]
        local = distribute_tensor(
            _sendable(whole), mesh, placements, src_data_rank=style.src_data_rank
        )
        own = local.to_local().view(whole.dtype).clone(memory_format=torch.contiguous_format)
        return DTensor.from_local(own, mesh, placements, shape=whole.shape, stride=whole.stride())

    present = [name for name in BUFFERS if name != "format" and getattr(layer, name) is not None]
    buffers_of(layer).update({name: spread(name) for name in present})
    layer.format = layer.format.to(layer.qdata.device)
    if layer.bias is not None:
        layer.bias = torch.nn.Parameter(spread("bias"), layer.bias.requires_grad)
    layer.__class__, layer.mesh, layer.by_inputs = ShardedQuantLinear, mesh, by_inputs
    layer.register_buffer("own_sums", None, persistent=False)
    layer.register_load_state_dict_post_hook(ShardedQuantLinear._sum_own_rows)
    layer._sum_own_rows()
    # The style gives a float layer the hooks that lay out its input and its result.
    copy_hooks(apply_to(torch.nn.Linear(mesh.size(), mesh.size(), False, "meta")), layer)


for _style in (ColwiseParallel, RowwiseParallel):
    extend_parallel_style(_style, QuantLinear, _shard)
