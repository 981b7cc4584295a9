"""Private names stay in their two modules, and torch's may go missing."""

import ast

import pytest
import torch

from tests.support import DEVICE, ROOT, run_python

pytestmark = pytest.mark.each_torch
FENCES = {"torch_internals.py", "triton_internals.py"}
SOURCES = [path for path in (ROOT / "tritongemm").rglob("*.py") if path.name not in FENCES]
NAMED_TUPLE = {"_replace", "_fields", "_make", "_asdict"}


# What its experts and its quantizers are given to call.
TRANSFORMERS = {"_apply_gate", "_apply_post_expert_norm", "_get_dtype_plan"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def our_names():
    """All that the package defines or assigns."""
    for path in SOURCES:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.FunctionDef):
                yield node.name
            elif isinstance(getattr(node, "ctx", None), ast.Store):
                yield getattr(node, "attr", None) or getattr(node, "id", None)


def foreign_private_names(source, ours):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names]
            yield from (path for path in paths if any(map(is_private, path.split("."))))
        elif isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr not in ours:
            yield node.attr


def test_no_other_module_uses_a_private_name():
    ours = (set(our_names()) - set(dir(torch.nn.Module()))) | NAMED_TUPLE | TRANSFORMERS
    sample = "from torch._C import x\nlayer._buffers, torch.cuda._sleep"
    assert len(list(foreign_private_names(sample, ours))) == 3
    found = {str(path): list(foreign_private_names(path.read_text(), ours)) for path in SOURCES}
    assert {path: names for path, names in found.items() if names} == {}


def test_results_and_gradients_without_torchs_private_functions():
    program = f"""
import pkgutil, torch
resolve = pkgutil.resolve_name
pkgutil.resolve_name = lambda name: resolve("torch:missing" if name.startswith("torch") else name)
import tritongemm as tg
from tritongemm.runtime import torch_internals
assert torch_internals.dispatch_modes()

a, rows = torch.ones(3, 3, device="{DEVICE}"), torch.tensor([2, 0], device="{DEVICE}")
leaf, bits = a.clone().requires_grad_(), tg.pack(a > 0, tg.uint1)
for _ in range(2):
    tg.gather_scatter_gemm(tg.matmul(leaf, a), a, a_rows=rows).sum().backward()
with torch.autocast("{DEVICE}", torch.float16):
    half = tg.matmul(a, a)
shared = tg.matmul(bits, bits.T)
print(leaf.grad[:, 0].tolist(), half.dtype, half.unique().tolist(), shared.unique().tolist())
"""
    finished = run_python("-c", program)
    assert finished.stdout == "[18.0, 0.0, 18.0] torch.float16 [3.0] [3]\n", finished.stderr
