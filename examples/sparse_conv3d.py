"""A submanifold 3x3x3 convolution of scattered voxels: one product over a neighbour table.

Without a GPU, run it with TRITON_INTERPRET=1.
"""

import torch
import torch.nn.functional as F

import tritongemm as tg


def neighbour_table(filled: torch.Tensor) -> torch.Tensor:
    """`[voxels, 27]`: the row of each neighbour, or -1 where there is none."""
    rows = torch.where(filled, filled.flatten().cumsum(0).view_as(filled) - 1, -1)
    windows = F.pad(rows, [1] * 6, value=-1).unfold(0, 3, 1).unfold(1, 3, 1).unfold(2, 3, 1)
    return windows[filled].flatten(1).int()


device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
filled = torch.rand(8, 8, 8, device=device) < 0.2
features = torch.randn(int(filled.sum()), 16, dtype=torch.float16, device=device)
weight = torch.randn(32, 16, 3, 3, 3, dtype=torch.float16, device=device)  # as in nn.Conv3d

by_neighbour = weight.permute(2, 3, 4, 1, 0).flatten(0, 3)  # [27 * 16, 32]
result = tg.gather_scatter_gemm(features, by_neighbour, a_rows=neighbour_table(filled))

volume = torch.zeros(16, *filled.shape, dtype=torch.float64, device=device)
volume[:, filled] = features.T.double()
exact = F.conv3d(volume, weight.double(), padding=1)[:, filled].T
print(f"relative error against a dense conv3d: {(result - exact).norm() / exact.norm():.1e}")
