"""Compiles a GEMM's kernels ahead of its first launch, in other processes."""

import collections
import contextlib
import functools
from collections.abc import Hashable, Iterable, Iterator
from concurrent.futures import Future, as_completed
from contextvars import ContextVar
from typing import Any

import torch

from tritongemm.core import environment
from tritongemm.core.hardware import INTERPRETED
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
from tritongemm.runtime import binaries, workers
from tritongemm.runtime.triton_internals import Specialization

Job = tuple[Problem, TileConfig]

_requested: dict[Hashable, Future[None]] = {}  # by the kernels that the job compiles
_collected: ContextVar[list[Job] | None] = ContextVar("collected", default=None)


def is_enabled() -> bool:
    """Whether calls may leave compiles to the background."""
    return environment.is_on("TRITONGEMM_BACKGROUND_COMPILE", default=True) and not INTERPRETED


def _blank(described: Layout | IndexLayout | None) -> Any:
    """Compiling needs only a tensor's dtype, and whether it is aligned."""
    if not described:
        return None
    blank = torch.empty(2, dtype=described.dtype, device="meta")
    return blank if getattr(described, "base_aligned", True) else blank[1:]


def _kernels(problem: Problem, tile: TileConfig) -> list[Specialization]:
    inputs = {name: _blank(layout) for name, layout in problem.inputs.items()}
    sums = torch.empty(0, dtype=torch.int32, device="meta")
    a, b = (
        OperandTensors(inputs[name], sums, inputs.get(f"{name}_scale"), inputs.get(f"{name}_zero"))
        for name in ("a", "b")
    )
    epilogue = EpilogueInputs._make(map(_blank, problem.epilogue))
    indices = IndexInputs._make(map(_blank, problem.indices))
    limit = sums if problem.limited else None
    arguments = Arguments(a, b, _blank(problem.out), epilogue, indices=indices, limit=limit)
    return binaries.kernels_of(functools.partial(whole_gemm.prepare(problem, tile), arguments))


def _compile(problem: Problem, tile: TileConfig) -> None:
    for kernel in _kernels(problem, tile):
        binaries.binary_of(kernel)


def missing_kernels(problem: Problem, tile: TileConfig) -> tuple[Hashable, ...]:
    """The keys of this GEMM's kernels that are neither in memory nor on disk."""
    return tuple(
        kernel.key
        for kernel in _kernels(problem, tile)
        if _is_on_its_way((kernel.key,)) or not binaries.binary_of(kernel, from_disk_only=True)
    )


def _is_on_its_way(keys: Hashable) -> bool:
    return keys in _requested and not _requested[keys].done()


def request(problem: Problem, tile: TileConfig) -> Future[None] | None:
    """Has the workers compile this GEMM. None if they need not, or have tried already."""
    if INTERPRETED or not (keys := missing_kernels(problem, tile)):
        return None
    if keys not in _requested:
        _requested[keys] = workers.submit(functools.partial(_compile, problem, tile))
    return None if _requested[keys].done() else _requested[keys]


def precompile(jobs: Iterable[Job]) -> Iterator[int]:
    """Yields how many jobs have just finished."""
    futures = collections.Counter(request(*job) for job in jobs)
    yield futures.pop(None, 0)
    for done in as_completed(filter(None, futures)):
        yield futures[done]


@contextlib.contextmanager
def collecting() -> Iterator[list[Job]]:
    """A dry run in which each GEMM adds to this list what its first launch would compile."""
    jobs: list[Job] = []
    token = _collected.set(jobs)
    try:
        with binaries.dry_run():
            yield jobs
    finally:
        _collected.reset(token)


def collected() -> list[Job] | None:
    return _collected.get()
