"""Launches a kernel through Triton once, and from then on straight through its binary."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

from tritongemm.hardware import INTERPRETED, Gpu

_compiled: ContextVar[list[Any] | None] = ContextVar("compiled", default=None)
_interpreter_lock = threading.Lock()  # the interpreter keeps its program id in a global


@contextlib.contextmanager
def compile_only() -> Iterator[list[Any]]:
    """Within this, first launches only compile. Yields the list that their binaries join."""
    binaries: list[Any] = []
    token = _compiled.set(binaries)
    try:
        yield binaries
    finally:
        _compiled.reset(token)


class Launch:
    """A kernel bound to a grid and to its last arguments, which hold all that never changes.

    Every call must specialise alike: the same types, alignments and strides. The kernel's
    final parameter is `OVERLAP`: whether it may start before the previous kernel has ended.
    """

    def __init__(self, kernel: Any, gpu: Gpu, programs: int, *fixed: Any, **options: Any) -> None:
        self._kernel = kernel
        self._grid = (programs, 1, 1)
        self._fixed = (*fixed, gpu.dependent_launch)
        self._options = {**options, "enable_fp_fusion": True, "launch_pdl": gpu.dependent_launch}
        self._relaunch: Callable[..., None] | None = None

    def __call__(self, *data: Any) -> None:
        if self._relaunch is not None:
            self._relaunch(*data, *self._fixed)
            return
        arguments = (*data, *self._fixed)
        if INTERPRETED:
            with _interpreter_lock, np.errstate(all="ignore"):  # a GPU overflows silently too
                self._kernel[self._grid](*arguments)
        elif (binaries := _compiled.get()) is not None:
            binaries.append(self._kernel.warmup(*arguments, grid=self._grid, **self._options))
        else:
            self._relaunch = self._kernel[self._grid](*arguments, **self._options)[self._grid]
