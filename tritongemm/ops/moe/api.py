"""The public function `moe`."""

import torch

from tritongemm.core.tile_config import TileConfig
from tritongemm.device.epilogue.activation import Activation
from tritongemm.ops.common import autocast, checks
from tritongemm.ops.moe.arguments import Options, Tensors
from tritongemm.ops.moe.operation import MOE


def moe(
    x: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    *,
    gate_up_bias: torch.Tensor | None = None,
    down_bias: torch.Tensor | None = None,
    activation: str | Activation | None = "silu",
    gated: str | None = "halves",
    precision: str | None = None,
    config: TileConfig | None = None,
) -> torch.Tensor:
    """A layer of experts: each token's weighted sum of the gated MLPs that its ids name.

    It never waits for the GPU, and gives the same bits in every run. Each expert's hidden values
    and result are rounded to `x`'s dtype, as in torch.

    Args:
        x: `[T, H]`, in float16, bfloat16, float32 or float64. The result has its shape and dtype.
        gate_up, down: `[E, 2I, H]` and `[E, H, I]`, in `x`'s dtype, with any strides.
        ids, weights: `[T, top]`. An id outside `[0, E)` adds nothing.
        gate_up_bias, down_bias: `[E, 2I]` and `[E, H]`.
        activation, gated: as for `gemm`. With `gated=None`, `gate_up` is `[E, I, H]`.
        precision, config: as for `gemm`. A tile is for both GEMMs of the forward pass.

    Example:
        >>> x, ids = torch.ones(1, 4, device="cuda"), torch.tensor([[0, 2]], device="cuda")
        >>> gate_up, down = x.new_ones(3, 2, 4), x.new_ones(3, 4, 1)
        >>> tg.moe(x, gate_up, down, ids, x.new_tensor([[0.5, 0.25]]), activation="relu").tolist()
        [[12.0, 12.0, 12.0, 12.0]]
    """
    if precision is None:
        x, gate_up, down = autocast.cast(x), autocast.cast(gate_up), autocast.cast(down)
    tensors = Tensors(x, gate_up, down, ids, weights, gate_up_bias, down_bias)
    return MOE.call(tensors, Options(checks.activation_name(activation), gated, precision, config))
