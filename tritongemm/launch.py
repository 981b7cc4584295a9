"""Launches a kernel through Triton once, and from then on straight through its binary."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
from triton import AsyncCompileMode, knobs
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime import driver

from tritongemm.hardware import INTERPRETED, WARP_THREADS, Gpu

_compiled: ContextVar[list[tuple[Any, Any]] | None] = ContextVar("compiled", default=None)
_interpreter_lock = threading.Lock()  # the interpreter keeps its program id in a global


@contextlib.contextmanager
def compile_only() -> Iterator[list[tuple[Any, Any]]]:
    """Within this, first launches only compile. Yields a list of each one's kernel and binary."""
    compiled: list[tuple[Any, Any]] = []
    token = _compiled.set(compiled)
    try:
        yield compiled
    finally:
        _compiled.reset(token)


class OfflineDriver(NamedTuple):
    """Lets Triton compile with no GPU. Each architecture is a device, with its own binaries."""

    capability: int

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, WARP_THREADS)

    def get_current_device(self) -> int:
        return self.capability

    def get_current_stream(self, device: int) -> int:
        return 0


def _forget_unfinished(kernel: Any) -> None:
    """From Triton 3.7 on, a compile's future stays cached, and would raise its error for ever."""
    for binaries, *_ in list(kernel.device_caches.values()):
        for key, binary in list(binaries.items()):
            if not isinstance(binary, CompiledKernel):
                binaries.pop(key, None)


def compile_in_parallel(calls: Iterable[Callable[[], object]]) -> None:
    """Compile all that the calls would launch. A failure or an interrupt leaves no trace."""

    def compile_all() -> None:
        with compile_only() as compiled:
            try:
                with ThreadPoolExecutor() as pool, AsyncCompileMode(pool):
                    for call in calls:
                        call()
            except BaseException:
                for kernel, _ in compiled:
                    _forget_unfinished(kernel)
                raise

    Context().run(compile_all)  # before 3.8, Triton stays in its asynchronous mode after an error


class _ThreadContexts(threading.local):
    def __init__(self) -> None:
        self.devices: set[int] = set()


_contexts = _ThreadContexts()


def _current_stream(device: int) -> int:
    if device not in _contexts.devices:
        # A new thread has no CUDA context, and Triton makes none before it encodes a descriptor.
        torch.cuda.set_device(device)
        _contexts.devices.add(device)
    return driver.active.get_current_stream(device)


class Launch:
    """A kernel bound to a grid and to its last arguments, which hold all that never changes.

    Every call must specialise alike: the same device, types, alignments and strides. The kernel's
    final parameter is `OVERLAP`: whether it may start before the previous kernel has ended.
    """

    def __init__(self, kernel: Any, gpu: Gpu, programs: int, *fixed: Any, **options: Any) -> None:
        self._kernel = kernel
        self._grid = (programs, 1, 1)
        self._fixed = (*fixed, gpu.dependent_launch)
        self._options = {**options, "enable_fp_fusion": True, "launch_pdl": gpu.dependent_launch}
        self._binary: Any = None

    def __call__(self, *data: Any) -> None:
        binary = self._binary
        if binary is None or knobs.runtime.launch_enter_hook.calls:  # a profiler is listening
            self._through_triton(*data, *self._fixed)
            return
        setup = (_current_stream(self._device), binary.function, binary.packed_metadata)
        binary.run(*self._grid, *setup, None, None, None, *data, *self._fixed)

    def _through_triton(self, *arguments: Any) -> None:
        if INTERPRETED:
            with _interpreter_lock, np.errstate(all="ignore"):  # a GPU overflows silently too
                self._kernel[self._grid](*arguments)
        elif (compiled := _compiled.get()) is not None:
            binary = self._kernel.warmup(*arguments, grid=self._grid, **self._options)
            compiled.append((self._kernel, binary))
        else:
            self._device = torch.cuda.current_device()
            _current_stream(self._device)
            self._binary = self._kernel[self._grid](*arguments, **self._options)
