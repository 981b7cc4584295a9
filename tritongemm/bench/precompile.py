"""Fills Triton's disk cache from every core. Threads would share one interpreter lock."""

import collections
import contextlib
import multiprocessing
import os
import signal
from collections.abc import Iterable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed
from typing import Any

import torch

from tritongemm.core.layout import Layout
from tritongemm.core.problem import (
    Arguments,
    EpilogueInputs,
    IndexInputs,
    IndexLayout,
    OperandTensors,
    Problem,
)
from tritongemm.core.tile_config import TileConfig
from tritongemm.kernels.dispatch import whole_gemm
from tritongemm.runtime.launch import compile_only
from tritongemm.runtime.triton_internals import compile_for

Job = tuple[Problem, TileConfig]


def _blank(described: Layout | IndexLayout | None) -> Any:
    return described and torch.empty(0, dtype=described.dtype, device="meta")


def _blank_arguments(problem: Problem) -> Arguments:
    """Compiling needs only each tensor's dtype."""
    inputs = {name: _blank(layout) for name, layout in problem.inputs.items()}
    sums = torch.empty(0, dtype=torch.int32, device="meta")
    a, b = (
        OperandTensors(inputs[name], sums, inputs.get(f"{name}_scale"), inputs.get(f"{name}_zero"))
        for name in ("a", "b")
    )
    epilogue = EpilogueInputs._make(map(_blank, problem.epilogue))
    indices = IndexInputs._make(map(_blank, problem.indices))
    return Arguments(a, b, _blank(problem.out), epilogue, indices=indices)


def _compile(jobs: list[Job]) -> int:
    for problem, tile in jobs:
        compile_for(problem.gpu.capability)
        # A failure comes again when the tile is run, and is reported there.
        with compile_only(), contextlib.suppress(Exception):
            whole_gemm.prepare(problem, tile)(_blank_arguments(problem))
    return len(jobs)


def precompile(jobs: Iterable[Job]) -> Iterator[int]:
    """Yields how many jobs have just finished."""
    alike = collections.defaultdict(list)  # one worker compiles each kernel, once
    for problem, tile in jobs:
        alike[whole_gemm.binary(problem, tile), problem.precision].append((problem, tile))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    cores = len(os.sched_getaffinity(0))
    pool = ProcessPoolExecutor(cores, context, signal.signal, (signal.SIGINT, signal.SIG_DFL))
    try:
        for done in as_completed([pool.submit(_compile, group) for group in alike.values()]):
            yield done.result()
    except BrokenExecutor:
        pass  # a worker was killed; what is left compiles when it is first run
    finally:
        pool.shutdown(cancel_futures=True)
