"""Launches a kernel through Triton once, and from then on straight through its binary."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._C._dynamo.guards import _empty_strided_cuda  # type: ignore[attr-defined]
from torch.utils._pytree import tree_leaves, tree_map_only
from triton import AsyncCompileMode, JITFunction, knobs
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from tritongemm.core.hardware import INTERPRETED, WARP_THREADS, Gpu
from tritongemm.runtime.triton_internals import Binder, Relaunch, round_to_tf32, with_asm_resources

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


@functools.cache
def _hash_in_order() -> None:
    """Before Triton 3.8, a kernel's key on disk depends on which functions were hashed earlier."""
    for name in sorted(sys.modules):
        if name.startswith(("tritongemm.device.", "tritongemm.kernels.")):
            for function in vars(sys.modules[name]).values():
                if isinstance(function, JITFunction):
                    _ = function.cache_key


class _ThreadContexts(threading.local):
    def __init__(self) -> None:
        self.devices: set[int] = set()


_contexts = _ThreadContexts()


def _current_stream(device: int) -> int:
    if device not in _contexts.devices:
        # A new thread has no CUDA context, and Triton makes none before it encodes a descriptor.
        torch.cuda.set_device(device)
        _contexts.devices.add(device)
    return torch._C._cuda_getCurrentRawStream(device)


def _has_launch_hooks() -> bool:
    """Each hook is a chain of calls, unless a profiler has put a function or None in its place."""
    enter, leave = knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook
    return bool(getattr(enter, "calls", enter) or getattr(leave, "calls", leave))


def is_current(device: torch.device) -> bool:
    """Whether kernels launch on this GPU now. torch.cuda's own query takes ten times as long."""
    return (index := device.index) is not None and index == torch._C._cuda_getDevice()


def allocate(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """As `torch.compile`'s own code does: around the dispatcher, at a third of the cost."""
    if is_current(device):
        return _empty_strided_cuda(shape, strides, dtype)
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _with_one_storage_an_address(arguments: Any) -> Any:
    """The interpreter tells storages apart by address, which views of one numpy array share."""
    tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
    storages = sorted((tensor.untyped_storage() for tensor in tensors), key=len)
    longest = {storage.data_ptr(): storage for storage in storages}

    def rebased(x: torch.Tensor) -> torch.Tensor:
        storage = longest[x.untyped_storage().data_ptr()]
        return x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())

    is_distinct = all(len(longest[each.data_ptr()]) == len(each) for each in storages)
    return arguments if is_distinct else tree_map_only(torch.Tensor, rebased, arguments)


class Launch:
    """A kernel bound to a grid and to its last arguments, which hold all that never changes.

    Its first parameters are what `binders` make of a call's tensors. Its final one is `PDL`:
    whether it may start before the previous kernel has ended. Every call must specialise alike:
    the same device, types, alignments and strides.
    """

    def __init__(
        self,
        kernel: Any,
        gpu: Gpu,
        programs: int,
        binders: Sequence[Binder],
        *fixed: Any,
        cluster: int = 1,
        static_bytes: int = 0,  # of shared memory that inline asm declares
        tf32: bool = False,  # TMA rounds every operand but the last, which is the result
        **options: Any,
    ) -> None:
        self._kernel, self._binders, self._cluster = kernel, binders, cluster
        self._clusters, self._static_bytes = programs // cluster, static_bytes
        self._tf32 = tf32
        self._fixed = (*fixed, gpu.pdl)
        self._options = {**options, "enable_fp_fusion": True, "launch_pdl": gpu.pdl}
        self._options["sanitize_overflow"] = False  # packed arithmetic wraps on purpose
        self._relaunch: Relaunch | None = None

    def __call__(self, tensors: Sequence[torch.Tensor], *rest: Any) -> None:
        if self._relaunch is None or _has_launch_hooks():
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
        _hash_in_order()
        if (compiled := _compiled.get()) is not None:
            binary = self._kernel.warmup(*arguments, grid=grid, **self._options)
            compiled.append((self._kernel, binary))
            return
        self._device = torch.cuda.current_device()
        _current_stream(self._device)
        if self._cluster == 1 and not self._static_bytes and not self._tf32:
            binary = self._kernel[grid](*arguments, **self._options)
        else:
            binary = self._kernel.warmup(*arguments, grid=grid, **self._options)
            binary = with_asm_resources(binary, self._cluster, self._static_bytes)
            if self._tf32:
                round_to_tf32(binary, sum(hasattr(x, "block_shape") for x in operands[:-1]))
            binary[*grid, 1, 1](*arguments)
        if self._relaunch is None and Relaunch.takes(binary):
            self._relaunch = Relaunch(binary, *grid, self._binders, operands, self._fixed)
