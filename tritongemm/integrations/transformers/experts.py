"""`moe` as an implementation of transformers' mixture-of-experts layers."""

from typing import Any

import torch

from tritongemm.integrations import gpt_oss
from tritongemm.ops.common import autocast
from tritongemm.ops.gather_scatter.api import gather_scatter_gemm, sort_groups
from tritongemm.ops.moe.api import moe

# By the names of transformers' classes, which have moved between its releases.
_ACTIVATIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "ReLU": "relu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}


def fused_gate(experts: Any) -> dict[str, Any] | None:
    """`moe`'s options for these experts. None if they do something that only they know."""
    if getattr(experts, "has_post_expert_norm", False):
        return None
    has_gate = getattr(experts, "has_gate", True)
    gate = getattr(experts._apply_gate, "__qualname__", None) if has_gate else None
    if gate == "GptOssExperts._apply_gate":
        return {
            "activation": gpt_oss.activation(experts.alpha, experts.limit),
            "gated": "interleaved",
        }
    if has_gate and gate != "_default_apply_gate":
        return None
    name = _ACTIVATIONS.get(type(experts.act_fn).__name__)
    return None if name is None else {"activation": name, "gated": "halves" if has_gate else None}


def experts_forward(
    experts: Any,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
) -> torch.Tensor:
    if (options := fused_gate(experts)) is None:
        return _in_separate_calls(experts, hidden_states, top_k_index, top_k_weights)
    names = "gate_up_proj" if options["gated"] else "up_proj", "down_proj"
    gate_up, down = (autocast.cast(getattr(experts, name)) for name in names)
    if experts.is_transposed:
        gate_up, down = gate_up.mT, down.mT
    if experts.has_bias:
        options["gate_up_bias"], options["down_bias"] = (
            getattr(experts, f"{x}_bias") for x in names
        )
    x = hidden_states.to(gate_up.dtype)  # as transformers' own grouped product does
    return moe(x, gate_up, down, top_k_index, top_k_weights, **options).to(hidden_states.dtype)


def _in_separate_calls(
    experts: Any,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
) -> torch.Tensor:
    # An id past the last expert, as expert parallelism gives, falls past the last offset.
    order, offsets = sort_groups(top_k_index, experts.num_experts)
    tokens, weights = order // top_k_index.shape[-1], top_k_weights.flatten()[order]

    def project(x: torch.Tensor, name: str, **placement: Any) -> torch.Tensor:
        x, matrices = autocast.operands(x, getattr(experts, name))
        return gather_scatter_gemm(
            x.to(matrices.dtype),  # as transformers' own grouped product does
            matrices if experts.is_transposed else matrices.mT,
            bias=getattr(experts, f"{name}_bias") if experts.has_bias else None,
            offsets=offsets,
            check_indices=False,
            **placement,
        )

    if getattr(experts, "has_gate", True):
        hidden = experts._apply_gate(project(hidden_states, "gate_up_proj", a_rows=tokens))
    else:
        hidden = experts.act_fn(project(hidden_states, "up_proj", a_rows=tokens))

    if getattr(experts, "has_post_expert_norm", False):  # which must come before the weighted sum
        ids = top_k_index.flatten()[order].clamp(max=experts.num_experts - 1)
        rows = experts._apply_post_expert_norm(project(hidden, "down_proj"), ids)
        routed = torch.arange(order.shape[0], device=order.device) < offsets[-1]
        weighted = torch.where(routed[:, None], rows * weights[:, None], 0).float()
        summed = weighted.new_zeros(hidden_states.shape).index_add(0, tokens, weighted)
        return summed.to(hidden_states.dtype)
    result = {"out_shape": hidden_states.shape, "out_dtype": hidden_states.dtype}
    return project(hidden, "down_proj", out_rows=tokens, row_weights=weights, **result)
