"""Test data, and outputs that show every stray or missing write."""

import contextlib
import mmap
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tritongemm as tg
from tritongemm.core.hardware import INTERPRETED, gpu_of
from tritongemm.kernels.dispatch.spaces import SELECTOR
from tritongemm.ops.common import plan_cache
from tritongemm.ops.explain.lookup import problem_of
from tritongemm.testing import accuracy, reference

ROOT = Path(__file__).parents[1]
DEVICE = "cpu" if INTERPRETED else "cuda"
GPU = gpu_of(torch.device(DEVICE))
SANITIZED = bool(os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING"))  # as scripts/sanitize sets
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int8]
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def random(*shape, dtype=torch.float32):
    """Full-range integers, or full-mantissa floats."""
    if dtype.is_floating_point:
        return torch.randn(shape, dtype=torch.float64, device=DEVICE).to(dtype)
    low, high = {torch.bool: (0, 2), torch.uint8: (0, 256)}.get(dtype, (-128, 128))
    return torch.randint(low, high, shape, device=DEVICE).to(dtype)


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device=DEVICE)


def tensor(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def sparse_zeros(count, dtype):
    """On a CPU, only the pages that get touched take memory."""
    if DEVICE == "cuda":
        return torch.zeros(count, dtype=dtype, device=DEVICE)
    return torch.frombuffer(mmap.mmap(-1, count * dtype.itemsize, mmap.MAP_PRIVATE), dtype=dtype)


def result_dtype(dtype):
    return dtype if dtype.is_floating_point else torch.int32


def poison(dtype):
    return torch.nan if dtype.is_floating_point or dtype.is_complex else 77


def embed(values, strides, offset=0):
    """The same values at these strides, inside a buffer of poison."""
    span = sum(
        max(0, size - 1) * stride for size, stride in zip(values.shape, strides, strict=True)
    )
    buffer = values.new_full((256 + offset + span + 256,), poison(values.dtype))
    return buffer.as_strided(values.shape, strides, 256 + offset).copy_(values)


def relaid(values, order=None, step=1, pitch_multiple=1, offset=0):
    """`embed`, with the axes nested in `order`, outermost first."""
    strides, stride = [0] * values.ndim, step
    for axis in reversed(range(values.ndim) if order is None else order):
        strides[axis] = stride
        stride = -(-stride * max(1, values.shape[axis]) // pitch_multiple) * pitch_multiple
    return embed(values, strides, offset)


def any_layout(rng, ndim):
    order = list(range(ndim))
    if rng.random() < 0.5:
        rng.shuffle(order)
    if rng.random() < 0.6:
        return {"order": order, "pitch_multiple": 16}
    odd = {
        "step": rng.choice([1, 1, 2]),
        "pitch_multiple": rng.choice([1, 7]),
        "offset": rng.randrange(3),
    }
    return {"order": order, **odd}


def draw(rng, shape, dtype):
    return relaid(random(*shape, dtype=dtype), **any_layout(rng, len(shape)))


def poisoned(shape, dtype, **layout):
    return relaid(torch.full(shape, poison(dtype), dtype=dtype, device=DEVICE), **layout)


def assert_surroundings_intact(out):
    buffer = out._base.clone()
    buffer.as_strided(out.shape, out.stride(), out.storage_offset()).fill_(poison(out.dtype))
    untouched = buffer == 77 if poison(out.dtype) == 77 else buffer.isnan()
    assert untouched.all(), "memory outside out was written"


def check_gemm(a, b, c=None, *, out=None, out_dtype=None, config=None, **options):
    """Run `gemm` into a guarded output, and hold each element to the reference."""
    if out is None:
        shape = reference.gemm(a, b).shape
        out = poisoned(shape, out_dtype or result_dtype(a.dtype))
    old_c = None if c is None else c.clone()
    assert tg.gemm(a, b, c, out=out, config=config, **options) is out
    assert accuracy.error_ratio(out, a, b, old_c, **options) <= 1
    assert_surroundings_intact(out)
    return out


def check_chain(x, config):
    """Each product permutes the rows of the last, back to back in a graph."""
    order = torch.randperm(len(x), device=DEVICE)
    permutation = torch.eye(len(x), dtype=x.dtype, device=DEVICE)[order]
    y = expected = x
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(50):
            y = tg.matmul(permutation, y, config=config)
    graph.replay()
    for _ in range(50):
        expected = expected[order]
    assert torch.equal(y, expected)


def bytes_beside_result(call):
    call()  # tunes
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    result = call()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - result.nbytes


def problem_on(arch, case):
    return problem_of(*case.operands("meta"), arch=arch, **case.options)


def forget_plans():
    for cache in plan_cache.caches:
        cache.clear()


def forget_tiles():
    """As in a new process."""
    forget_plans()
    SELECTOR.forget()


@contextlib.contextmanager
def deterministic_algorithms():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def run_python(*arguments, **environment):
    """A fresh interpreter. A variable set to None is removed."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    merged = {**os.environ, "PYTHONPATH": path, **environment}
    merged["PYTORCH_NO_CUDA_MEMORY_CACHING"] = None  # the child may capture a graph
    env = {name: value for name, value in merged.items() if value is not None}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=env, capture_output=True, text=True, check=False)


def skip_if_the_interpreter_cannot_run(finished):
    if "interpreter fails with numpy" in finished.stderr:
        pytest.skip("this Triton's interpreter cannot run with this numpy")
