"""The compiled kernels of this process, and the modes in which a launch only compiles."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

import torch

from tritongemm.runtime.driver import Function
from tritongemm.runtime.recording import on_device
from tritongemm.runtime.triton_internals import Specialization

compiled: dict[Hashable, Any] = {}  # by `Specialization.key`
_noted: ContextVar[list[Specialization] | None] = ContextVar("noted", default=None)


def binary_of(kernel: Specialization, from_disk_only: bool = False) -> Any:
    """Triton's `CompiledKernel`. With `from_disk_only`, None if that would take a compile."""
    if (binary := compiled.get(kernel.key)) is None and (binary := kernel.compile(from_disk_only)):
        binary = compiled.setdefault(kernel.key, binary)
    return binary


@functools.cache
def loaded(binary: Any, device: torch.device, shared_bytes: int) -> Function:
    with on_device(device):
        return Function(binary.asm["cubin"], binary.name, shared_bytes)


@contextlib.contextmanager
def dry_run() -> Iterator[list[Specialization]]:
    """Within this block launches run nothing, and only add their kernels to this list."""
    noted: list[Specialization] = []
    token = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(token)


def dry_run_list() -> list[Specialization] | None:
    return _noted.get()


def kernels_of(call: Callable[[], object]) -> list[Specialization]:
    """What this call would launch."""
    with dry_run() as noted:
        call()
    return noted


def compile_in_parallel(calls: Iterable[Callable[[], object]]) -> None:
    """Compiles all that the calls would launch."""
    kernels = {kernel.key: kernel for call in calls for kernel in kernels_of(call)}
    with ThreadPoolExecutor() as pool:
        list(pool.map(binary_of, kernels.values()))
