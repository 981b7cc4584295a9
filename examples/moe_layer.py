"""Trains a mixture of experts, beside the same layer in plain torch.

Without a GPU, run it with TRITON_INTERPRET=1.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import tritongemm as tg

TOKENS, HIDDEN, INNER, EXPERTS, TOP = 48, 32, 64, 4, 2


def moe(x: Tensor, router: Tensor, up: Tensor, down: Tensor) -> Tensor:
    scores, chosen = (x @ router).topk(TOP)
    order, offsets = tg.sort_groups(chosen, EXPERTS)
    tokens, gates = order // TOP, scores.softmax(-1).flatten()[order]
    routing = {"offsets": offsets, "check_indices": False}  # so that nothing waits for the GPU
    hidden = F.silu(tg.gather_scatter_gemm(x, up, a_rows=tokens, **routing))
    return tg.gather_scatter_gemm(
        hidden, down, out_rows=tokens, row_weights=gates, out_shape=x.shape, **routing
    )


def plain_moe(x: Tensor, router: Tensor, up: Tensor, down: Tensor) -> Tensor:
    scores, chosen = (x @ router).topk(TOP)
    hidden = F.silu(torch.einsum("th,tchi->tci", x, up[chosen]))
    return torch.einsum("tc,tci,tcih->th", scores.softmax(-1), hidden, down[chosen])


def train(layer: Callable[..., Tensor]) -> Tensor:
    """The loss at each step."""
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x = torch.randn(TOKENS, HIDDEN, device=device)
    shapes = (HIDDEN, EXPERTS), (EXPERTS, HIDDEN, INNER), (EXPERTS, INNER, HIDDEN)
    weights = [(torch.randn(s, device=device) / s[-2] ** 0.5).requires_grad_() for s in shapes]
    optimizer, losses = torch.optim.SGD(weights, lr=8.0), []
    for _ in range(4):
        loss = F.mse_loss(layer(x, *weights), x.sin())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


losses, expected = train(moe), train(plain_moe)
print("loss at each step:", *(f"{loss:.3f}" for loss in losses))
print(f"largest relative error against plain torch: {(losses / expected - 1).abs().max():.1e}")
