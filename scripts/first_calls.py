"""Measure what first calls cost: each row in a new process, with every cache empty."""

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch
import triton

import tritongemm as tg
from tritongemm.bench.cases import Case
from tritongemm.bench.measurement import judge_rows
from tritongemm.kernels.dispatch.spaces import SELECTOR

# Each product, and the first M. From there M counts up to the product's own.
ROWS = [
    (Case("bf16", 4096, 14336, 4096, "nt"), 4096),
    (Case("int8", 200, 5120, 13824), 200),
    (Case("fp64", 6000, 6000, 6000), 6000),
    (Case("bf16", 512, 4096, 4096, "nt"), 1),
    (Case("int8", 512, 13824, 5120, "nt"), 1),
]


def first_calls(case: Case, first_m: int) -> str:
    compiled, turns, timer = [], [], SELECTOR.timer
    SELECTOR.timer = lambda *arguments: turns.append(1) or timer(*arguments)
    a, b = case.operands("cuda")
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(TRITON_CACHE_DIR=folder, TRITONGEMM_CACHE_DIR=folder)
        triton.knobs.compilation.listener = lambda src, **_: compiled.append(src.name)
        torch.cuda.synchronize()
        start = time.perf_counter()
        for m in range(first_m, case.m + 1):
            got = tg.matmul(a[:m], b)
        torch.cuda.synchronize()
        seconds, source = time.perf_counter() - start, tg.explain(a, b).source
    gemms = sum(name.endswith("_gemm") for name in compiled)
    check = "ok" if judge_rows(got.dtype, a, b)(got) <= 1 else "WRONG"
    return (
        f"{case}{f', M from {first_m}' * (first_m < case.m)}: {source}, {seconds:.1f} s, "
        f"{gemms} compiles and {len(compiled) - gemms} of copies and sums, "
        f"{len(turns)} timed turns, {check}"
    )


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("This needs an NVIDIA GPU.")
    print(f"{torch.cuda.get_device_name()}, Triton {triton.__version__}")
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for line in pool.map(first_calls, *zip(*ROWS, strict=True)):
            print(line, flush=True)
