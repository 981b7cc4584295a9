"""Wrote `old_names.pickle` under the first release. It names the modules of that time."""

import pickle
from pathlib import Path

import torch

import tritongemm as tg

FUNCTIONS = (
    "matmul", "gemm", "gather_scatter_gemm", "gather_k_gemm", "sort_groups", "conv2d",
    "binary_scores", "binary_topk", "explain", "tile_configs", "pack",
)  # fmt: skip


def objects():
    x = torch.empty(64, 64, dtype=torch.float16, device="meta")
    tile = tg.TileConfig(64, 32, 16, num_stages=2, loop="pointer")
    return {
        "tile": tile,
        "dtype": tg.uint3,
        "plan": tg.explain(x, x, arch="sm_80", config=tile),
        "functions": [*(getattr(tg, name) for name in FUNCTIONS), tg.nn.replace_linears],
    }


if __name__ == "__main__":
    Path(__file__).with_name("old_names.pickle").write_bytes(pickle.dumps(objects()))
