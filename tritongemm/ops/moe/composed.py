"""The layer as separate calls, each of which can be differentiated again and transformed."""

import torch

from tritongemm.ops.common.unfused import take
from tritongemm.ops.gather_scatter import plan
from tritongemm.ops.gather_scatter.api import sort_groups
from tritongemm.ops.gather_scatter.operation import ACTIVATED, GATHER_SCATTER
from tritongemm.ops.moe.arguments import Options, Tensors


def composed(tensors: Tensors, options: Options) -> torch.Tensor:
    x, gate_up, down, ids, weights, gate_up_bias, down_bias = tensors
    order, offsets = sort_groups(ids, down.shape[0])
    tokens = order // max(1, ids.shape[1])
    shared = plan.Options(precision=options.precision)
    hidden = ACTIVATED.call(
        plan.Tensors(x, gate_up.mT, bias=gate_up_bias, a_rows=tokens, offsets=offsets),
        shared._replace(activation=options.activation, gated=options.gated),
    )
    placement = {"offsets": offsets, "out_rows": tokens}
    row_weights = take(weights.flatten(), 0, order)
    return GATHER_SCATTER.call(
        plan.Tensors(hidden, down.mT, bias=down_bias, row_weights=row_weights, **placement),
        shared._replace(out_shape=tuple(x.shape)),
    )
