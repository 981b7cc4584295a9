"""A linear layer with int8 weights and activations. One kernel multiplies, rescales and activates.

Without a GPU, run it with TRITON_INTERPRET=1.
"""

import torch
import torch.nn.functional as F

import tritongemm as tg


def quantize_rows(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scale = x.abs().amax(dim=1) / 127
    return (x / scale[:, None]).round().to(torch.int8), scale


device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
layer = torch.nn.Linear(512, 256, device=device).requires_grad_(False)
x = torch.randn(64, 512, device=device)

x8, x_scale = quantize_rows(x)
w8, w_scale = quantize_rows(layer.weight)
y = tg.gemm(
    x8,
    w8.T,
    a_scale=x_scale,
    b_scale=w_scale,
    bias=layer.bias,
    activation="gelu",
    out_dtype=torch.float16,
)

exact = F.gelu(layer(x))
print(f"relative error against float32: {(y - exact).norm() / exact.norm():.4f}")
