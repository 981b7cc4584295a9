"""One step of the Muon optimizer. Two of each Newton-Schulz step's three products are symmetric.

Without a GPU, run it with TRITON_INTERPRET=1.
"""

import torch

import tritongemm as tg


def orthogonalize(update: torch.Tensor) -> torch.Tensor:
    """Pushes every singular value towards 1, by five steps of a quintic polynomial."""
    is_tall = update.shape[0] > update.shape[1]
    x = update.bfloat16().T if is_tall else update.bfloat16()
    x = x / x.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = tg.syrk(x)
        terms = tg.syrk(gram, gram, alpha=2.0315, beta=-4.7750)  # gram is its own transpose
        x = tg.gemm(terms, x, x, beta=3.4445)
    return x.T if is_tall else x


@torch.no_grad()
def muon_step(weight: torch.Tensor, momentum: torch.Tensor, rate: float = 0.02) -> None:
    momentum.lerp_(weight.grad, 0.05)
    update = orthogonalize(weight.grad.lerp(momentum, 0.95))
    weight.sub_(update, alpha=rate * max(1, weight.shape[0] / weight.shape[1]) ** 0.5)


device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
ours, theirs = (torch.zeros(96, 64, device=device, requires_grad=True) for _ in range(2))
ours.grad = theirs.grad = torch.randn(96, 64, device=device)

muon_step(ours, momentum=torch.zeros_like(ours))
torch.optim.Muon([theirs], lr=0.02, weight_decay=0).step()
print(f"relative difference from torch.optim.Muon: {(ours - theirs).norm() / theirs.norm():.1e}")
