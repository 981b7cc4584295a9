"""A float64 Cholesky factorisation whose updates run in place, on blocks of one matrix.

Without a GPU, run it with TRITON_INTERPRET=1.
"""

import torch

import tritongemm as tg


def cholesky(matrix: torch.Tensor, block: int) -> torch.Tensor:
    work = matrix.clone()
    for start in range(0, len(work), block):
        head, rest = slice(start, start + block), slice(start + block, None)
        corner, panel, trailing = work[head, head], work[rest, head], work[rest, rest]
        corner.copy_(torch.linalg.cholesky(corner))
        panel.copy_(torch.linalg.solve_triangular(corner.T, panel, upper=True, left=False))
        tg.syrk(panel, trailing, alpha=-1, fill="lower", out=trailing)
    return work.tril()


device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
x = torch.randn(160, 320, dtype=torch.float64, device=device)
gram = tg.syrk(x)

exact = torch.linalg.cholesky(gram)
error = (cholesky(gram, block=64) - exact).norm() / exact.norm()
print(f"relative error against torch.linalg.cholesky: {error:.1e}")
