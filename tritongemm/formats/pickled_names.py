"""The names under which our classes and functions are pickled.

A pickle names a public path, such as `tritongemm.TileConfig`, so modules can move freely. Files
of the first release name the modules of their time. `OLD_NAMES` keeps those loading.
"""

import pkgutil
import sys
import types

import torch

from tritongemm.core.packing import PackedDtype
from tritongemm.formats.tensor import PackedTensor, blank_packed_tensor, pack

# For each old module, its pickled names and where they are now. A dot means the public name.
OLD_NAMES = {
    "tritongemm": {"_blank_packed_tensor": "tritongemm.formats.tensor:blank_packed_tensor"},
    "tritongemm.packing": {"PackedDtype": "."},
    "tritongemm.tuning": {},
    "tritongemm.tuning.tile": {"TileConfig": "."},
    "tritongemm.ops.explain": dict.fromkeys(("Plan", "explain", "tile_configs"), "."),
    "tritongemm.ops.dense": dict.fromkeys(("matmul", "gemm"), "."),
    "tritongemm.ops.indexed": dict.fromkeys(
        ("gather_scatter_gemm", "gather_k_gemm", "sort_groups"), "."
    ),
    "tritongemm.ops.conv": {"conv2d": "."},
    "tritongemm.ops.binary": dict.fromkeys(("binary_scores", "binary_topk"), "."),
    "tritongemm.nn.linear": {"replace_linears": "tritongemm.nn:replace_linears"},
    "tritongemm.nn.quant_state": dict.fromkeys(
        ("_after_saving", "_before_loading", "_after_loading"),
        "tritongemm.nn.quant_state:format_1_hook",
    ),
}


def publish(*modules: types.ModuleType) -> None:
    """Names what these modules export after them, and restores the old names. It runs once."""
    for module in modules:
        for name in module.__all__:
            if callable(exported := getattr(module, name)):
                exported.__module__ = module.__name__
    for old, names in OLD_NAMES.items():
        module = sys.modules.setdefault(old, types.ModuleType(old))
        for name, now in names.items():
            setattr(module, name, pkgutil.resolve_name(f"tritongemm:{name}" if now == "." else now))
    blank = (blank_packed_tensor, "tritongemm._blank_packed_tensor")
    torch.serialization.add_safe_globals([PackedTensor, PackedDtype, pack, blank])
