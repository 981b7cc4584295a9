"""Compiles and launches kernels.

A kernel's first launch goes through Triton. Later ones call its compiled launcher directly.
"""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, ContextVar
from typing import Any

import numpy as np
import torch
from triton import AsyncCompileMode

from tritongemm.core.hardware import INTERPRETED, Gpu
from tritongemm.runtime import torch_internals
from tritongemm.runtime.trees import leaves, map_leaves
from tritongemm.runtime.triton_internals import (
    Binder,
    Customized,
    Relaunch,
    forget_unfinished_compiles,
    has_launch_hooks,
    hash_functions_in_order,
    is_descriptor,
)

_compiled: ContextVar[list[tuple[Any, Any]] | None] = ContextVar("compiled", default=None)
_interpreter_lock = threading.Lock()  # the interpreter keeps its program id in a global


@contextlib.contextmanager
def compile_only() -> Iterator[list[tuple[Any, Any]]]:
    """Makes first launches compile without running. Yields a list of (kernel, binary) pairs."""
    compiled: list[tuple[Any, Any]] = []
    token = _compiled.set(compiled)
    try:
        yield compiled
    finally:
        _compiled.reset(token)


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
                    forget_unfinished_compiles(kernel)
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
    return torch_internals.current_raw_stream(device)


def is_current(device: torch.device) -> bool:
    """Whether kernels launch on this GPU now."""
    return (index := device.index) is not None and index == torch_internals.current_device()


def run_on(device: torch.device, run: Callable[[Any], None], arguments: Any) -> None:
    """Calls `run(arguments)` with `device` as the current GPU."""
    if is_current(device) or device.index is None:
        run(arguments)
    else:
        with torch.cuda.device(device):
            run(arguments)


def allocate(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """`torch.empty_strided`, at a third of its cost on the current GPU."""
    if is_current(device):
        return torch_internals.empty_strided_cuda(shape, strides, dtype)
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _with_one_storage_an_address(arguments: Any) -> Any:
    """Gives tensors that start at one address the same storage, the longest.

    The interpreter tells storages apart by address, and views of one numpy array can share one.
    """
    tensors = [leaf for leaf in leaves(arguments) if isinstance(leaf, torch.Tensor)]
    storages = sorted((tensor.untyped_storage() for tensor in tensors), key=len)
    longest = {storage.data_ptr(): storage for storage in storages}

    def rebased(x: torch.Tensor) -> torch.Tensor:
        storage = longest[x.untyped_storage().data_ptr()]
        return x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())

    is_distinct = all(len(longest[each.data_ptr()]) == len(each) for each in storages)
    return arguments if is_distinct else map_leaves(torch.Tensor, rebased, arguments)


class Launch:
    """A kernel, bound to its grid and to the arguments that never change.

    The kernel's parameters come in three runs:

    1. One for each of `binders`, which turn a call's tensors into views or TMA descriptors.
    2. Those that each call passes as they are.
    3. The fixed ones, given here by name. `PDL` is filled in if the kernel has it.

    Other keywords are Triton's launch options. Every call must specialise the kernel alike, with
    the same device, types, alignments and strides.
    """

    def __init__(
        self,
        kernel: Any,
        gpu: Gpu,
        programs: int,
        binders: Sequence[Binder],
        /,
        *,
        cluster: int = 1,
        # If inline asm has shared memory of its own, this gives the total from Triton's share.
        shared_bytes: Callable[[int], int] | None = None,
        **named: Any,
    ) -> None:
        self._kernel, self._binders, self._cluster = kernel, binders, cluster
        self._clusters, self._shared_bytes = programs // cluster, shared_bytes
        if "PDL" in kernel.arg_names:
            named["PDL"] = gpu.pdl
        fixed = itertools.dropwhile(lambda name: name not in named, kernel.arg_names)
        self._fixed = tuple(named.pop(name) for name in fixed)
        self._options = {**named, "enable_fp_fusion": True, "launch_pdl": gpu.pdl}
        self._options["sanitize_overflow"] = False  # packed arithmetic wraps on purpose
        self._relaunch: Relaunch | None = None

    def __call__(self, tensors: Sequence[torch.Tensor], *rest: Any) -> None:
        if self._relaunch is None or has_launch_hooks():
            self._through_triton(tensors, rest)
        else:
            self._relaunch(_current_stream(self._device), tensors, rest)

    def _through_triton(self, tensors: Sequence[torch.Tensor], rest: Sequence[Any]) -> None:
        if INTERPRETED:
            tensors, rest = _with_one_storage_an_address((tensors, rest))
        operands = [bind(tensor) for bind, tensor in zip(self._binders, tensors, strict=True)]
        arguments, grid = (*operands, *rest, *self._fixed), (self._clusters,)
        if INTERPRETED:
            with _interpreter_lock, np.errstate(all="ignore"):  # a GPU overflows silently too
                self._kernel[grid](*arguments)
            return
        hash_functions_in_order()
        if (compiled := _compiled.get()) is not None:
            binary = self._kernel.warmup(*arguments, grid=grid, **self._options)
            compiled.append((self._kernel, binary))
            return
        self._device = torch.cuda.current_device()
        _current_stream(self._device)
        if self._shared_bytes is None and not any(map(is_descriptor, operands)):
            binary = self._kernel[grid](*arguments, **self._options)
        else:
            binary = self._kernel.warmup(*arguments, grid=grid, **self._options)
            binary = Customized(binary, operands, self._cluster, self._shared_bytes or int)
            binary[*grid, 1, 1](*arguments)
        if self._relaunch is None and Relaunch.supports(binary):
            self._relaunch = Relaunch(binary, *grid, self._binders, operands, self._fixed)
