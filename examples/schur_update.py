"""A sparse direct solver's step: eliminate a block, and update only the entries that it touches.

Without a GPU, run it with TRITON_INTERPRET=1.
"""

import torch

import tritongemm as tg

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
size, block = 200, 24
rows, columns = (torch.randperm(size, device=device)[:count].sort().values for count in (60, 45))

# The matrix is [[pivot, upper], [lower, rest]]. Only some lines of lower and upper are not zero.
matrix = torch.randn(block + size, block + size, dtype=torch.float64, device=device)
pivot, rest = matrix[:block, :block], matrix[block:, block:]
pivot += block * torch.eye(block, device=device)
lower, upper = torch.zeros_like(matrix[block:, :block]), torch.zeros_like(matrix[:block, block:])
lower[rows], upper[:, columns] = matrix[block + rows, :block], matrix[:block, block + columns]
exact = rest - lower @ torch.linalg.solve(pivot, upper)

solved = torch.linalg.solve(pivot, upper[:, columns])
tg.gather_scatter_gemm(
    lower, solved, rest, a_rows=rows, out_rows=rows, out_cols=columns, alpha=-1, out=rest,
    unique=True,
)  # fmt: skip
error = (rest - exact).norm() / exact.norm()
print(f"relative error against the dense Schur complement: {error:.1e}")
