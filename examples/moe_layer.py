"""Trains a mixture of experts, beside the same layer in plain torch.

Without a GPU, run it with TRITON_INTERPRET=1.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import tritongemm as tg

TOKENS, HIDDEN, INNER, EXPERTS, TOP = 48, 32, 64, 4, 2


def moe(x: Tensor, router: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    scores, chosen = (x @ router.T).topk(TOP)
    return tg.moe(x, gate_up, down, chosen, scores.softmax(-1))


def plain_moe(x: Tensor, router: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    scores, chosen = (x @ router.T).topk(TOP)
    gate, up = torch.einsum("th,tcih->tci", x, gate_up[chosen]).chunk(2, -1)
    return torch.einsum("tc,tci,tchi->th", scores.softmax(-1), F.silu(gate) * up, down[chosen])


def train(layer: Callable[..., Tensor]) -> Tensor:
    """The loss at each step."""
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x = torch.randn(TOKENS, HIDDEN, device=device)
    shapes = (EXPERTS, HIDDEN), (EXPERTS, 2 * INNER, HIDDEN), (EXPERTS, HIDDEN, INNER)
    weights = [(torch.randn(s, device=device) / s[-1] ** 0.5).requires_grad_() for s in shapes]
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
