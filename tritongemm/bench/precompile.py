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
import triton

from tritongemm.core.layout import Layout
from tritongemm.core.problem import Arguments, IndexLayout, Problem
from tritongemm.core.tile_config import TileConfig
from tritongemm.kernels.dispatch import whole_gemm
from tritongemm.runtime.launch import OfflineDriver, compile_only

Job = tuple[Problem, TileConfig]


def _blank_arguments(problem: Problem) -> Arguments:
    def blanks(described: Iterable[Layout | IndexLayout | None]) -> Any:
        return tuple(x and torch.empty(0, dtype=x.dtype, device="meta") for x in described)

    out, a, b, *decoding = blanks((problem.out, *problem.read))
    sums = torch.empty(0, dtype=torch.int32, device="meta")
    terms, indices = blanks(problem.epilogue), blanks(problem.indices)
    return Arguments(a, b, out, terms, sums=(sums, sums), indices=indices, decoding=tuple(decoding))


def _compile(jobs: list[Job]) -> int:
    triton.runtime.driver.set_active(OfflineDriver(jobs[0][0].gpu.capability))
    for problem, tile in jobs:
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
