"""Every use of Triton's private or undocumented interfaces, for releases 3.6 to 3.9.

Most of it is `Relaunch`, which calls a compiled kernel's C launcher. Triton's own path encodes
every TMA descriptor and asks the driver about every pointer on each call, which costs twice as much
as the launch itself.
"""

import copy
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import triton
from triton import JITFunction, knobs
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import make_tensordesc_arg, wrap_handle_tensordesc
from triton.compiler import CompiledKernel
from triton.compiler.compiler import max_shared_mem
from triton.runtime import Autotuner

from tritongemm.core.hardware import TRITON_RELEASE, WARP_THREADS

# Turns a tensor into a kernel argument: a TMA descriptor, None, or a tuple that starts with it.
Binder = Callable[[Any], Any]

_MAX_ADDRESSES = 512
_UNASKED_BYTES = 48 * 1024  # of shared memory, that a kernel gets without opting in
_TENSOR_MAP_TF32 = 11  # CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
_STREAM = 3  # its place among the launcher's arguments


class OfflineDriver(NamedTuple):
    """Lets Triton compile with no GPU. Each architecture is a device, with its own binaries."""

    capability: int

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, WARP_THREADS)

    def get_current_device(self) -> int:
        return self.capability

    def get_current_stream(self, device: int) -> int:
        return 0


def compile_for(capability: int) -> None:
    """From now on, this process compiles for that architecture and needs no GPU."""
    triton.runtime.driver.set_active(OfflineDriver(capability))


def forget_unfinished_compiles(kernel: Any) -> None:
    """From Triton 3.7 on, a failed compile's future stays cached and raises for ever."""
    for binaries, *_ in list(kernel.device_caches.values()):
        for key, binary in list(binaries.items()):
            if not isinstance(binary, CompiledKernel):
                binaries.pop(key, None)


@functools.cache
def hash_functions_in_order() -> None:
    """Before Triton 3.8, a kernel's key on disk depends on which functions were hashed earlier."""
    for function in jit_functions():
        source_hash(function)


def has_launch_hooks() -> bool:
    """Each hook is a chain of calls, unless a profiler has put a function or None in its place."""
    enter, leave = knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook
    return bool(getattr(enter, "calls", enter) or getattr(leave, "calls", leave))


def jit_functions() -> Iterator[JITFunction]:
    """All of this package's `@triton.jit` and `@gluon.jit` functions, in a fixed order."""
    for name in sorted(sys.modules):
        if name.startswith(("tritongemm.device.", "tritongemm.kernels.")):
            for found in vars(sys.modules[name]).values():
                if isinstance(function := under_autotuner(found), JITFunction):
                    yield function


def source_hash(function: JITFunction) -> str:
    return function.cache_key


def wrapped_by(autotuner: Autotuner) -> Any:
    """What `@triton.autotune` decorated."""
    return autotuner.fn


def under_autotuner(kernel: Any) -> Any:
    """The jitted function at the bottom of an autotuned kernel's decorators."""
    return wrapped_by(kernel).fn if isinstance(kernel, Autotuner) else kernel


def configs_of(autotuner: Autotuner) -> list[triton.Config]:
    return autotuner.configs


def pruned_configs(autotuner: Autotuner, **arguments: Any) -> list[triton.Config]:
    """What the pruning hook makes of the kernel's configs. Unlike `run`, this is thread-safe."""
    return autotuner.early_config_prune(autotuner.configs, {}, **arguments)


def time_configs(autotuner: Autotuner, key: str, **arguments: Any) -> dict[triton.Config, float]:
    """Has the autotuner time what its hook leaves, which must be at least two configs."""
    autotuner.cache_results = False  # Triton's files hold for one build only, so we keep our own
    autotuner.cache.clear()  # or it would time each key only once
    autotuner.run(key, **arguments)
    return {config: median for config, (median, *_) in autotuner.configs_timings.items()}


def is_descriptor(argument: Any) -> bool:
    return hasattr(argument, "block_shape")


def descriptor_binder(descriptor_type: type, *fields: Any, **encoding: Any) -> Binder:
    """Makes TMA descriptors that differ only in their tensor.

    `box` and `tf32` say how `Customized` encodes them, where that differs from their type.
    """
    known: dict[str, Any] = {}

    def bind(tensor: torch.Tensor) -> Any:
        # The constructor's checks cost more than a launch, so only the first call runs them.
        if not known:
            known.update(vars(descriptor_type(tensor, *fields)), base=None, **encoding)
        descriptor: Any = object.__new__(descriptor_type)
        descriptor.__dict__.update(known, base=tensor)
        return descriptor

    return bind


def _encoded(argument: Any, tensor_map: dict[str, Any] | None) -> Sequence[Any]:
    """The launcher's arguments for one operand. They keep no tensor alive."""
    if tensor_map:
        return make_tensordesc_arg(argument, tensor_map, *[None] * (TRITON_RELEASE >= (3, 8)))
    if argument is None:
        return [None]
    base, *rest = argument
    return [(base.data_ptr(), *rest)]


def _c_launcher(binary: CompiledKernel) -> Any:
    launcher = binary.run.launch
    if inspect.isfunction(launcher):  # the wrapper that encodes descriptors
        return inspect.getclosurevars(launcher).nonlocals["launcher"]
    return launcher


def _tensor_map(compiled: dict[str, Any], descriptor: Any) -> dict[str, Any]:
    """Triton 3.6 has no option for rounding to TF32, but every release takes it from here."""
    box = {"block_size": list(descriptor.box)} if descriptor.box else {}
    return compiled | box | ({"elem_type": _TENSOR_MAP_TF32} if descriptor.tf32 else {})


class Customized(CompiledKernel):
    """A compiled kernel, launched with what only its inline asm knows of.

    That is a cluster, shared memory past Triton's own, and TMA boxes of any size. Its grid counts
    clusters. Triton's own `num_ctas` does not serve, since it compiles one program for the cluster.
    """

    def __init__(
        self, binary: Any, operands: Sequence[Any], cluster: int, total_bytes: Callable[[int], int]
    ) -> None:
        """`total_bytes` gives the launch's shared memory from Triton's."""
        binary = binary if isinstance(binary, CompiledKernel) else binary.result()
        warps, _, own_bytes = binary.packed_metadata
        if (shared_bytes := total_bytes(own_bytes)) > (
            limit := max_shared_mem(torch.cuda.current_device())
        ):
            raise triton.OutOfResources(shared_bytes, limit, "shared memory")
        # This figure decides whether loading the kernel opts in to over 48 KiB.
        binary.metadata = binary.metadata._replace(shared=max(own_bytes, _UNASKED_BYTES + 1))
        launcher = _c_launcher(binary)
        self.__dict__.update(binary.__dict__, _original=binary, _run=copy.copy(binary.run))
        descriptors = filter(is_descriptor, operands)
        maps = [*map(_tensor_map, binary.metadata.tensordesc_meta or (), descriptors)]
        self.metadata = binary.metadata._replace(tensordesc_meta=maps)
        self.packed_metadata = warps, cluster, shared_bytes
        self._run.launch = wrap_handle_tensordesc(launcher, binary.src.signature, maps)

    def __del__(self) -> None:
        """The original unloads the kernel."""


class Relaunch:
    """Launches a compiled kernel again. It encodes each operand once for each address."""

    def __init__(
        self,
        binary: CompiledKernel,
        programs: int,
        binders: Sequence[Binder],
        operands: Sequence[Any],
        fixed: Sequence[Any],
    ) -> None:
        """`operands` are what the binders gave for that run."""
        # Threads that compile at once replace each other's binary, and from 3.8 on that unloads it.
        self._binary = binary
        maps = iter(binary.metadata.tensordesc_meta or ())
        self._operands: list[tuple[dict[int, Sequence[Any]], Binder, dict[str, Any] | None]] = [
            ({}, bind, next(maps) if is_descriptor(operand) else None)
            for bind, operand in zip(binders, operands, strict=True)
        ]
        self._fixed = fixed
        self._launcher = _c_launcher(binary)

        # The leading arguments differ between releases, so a copy of Triton's caller shows them.
        seen: list[Any] = []
        caller = copy.copy(binary.run)
        caller.launch = lambda *arguments: seen.extend(arguments)
        caller(programs, 1, 1, 0, binary.function, binary.packed_metadata, None, None, None, None)
        *self._leading, last = seen
        self._flat = last is None  # from 3.7 on, the kernel's arguments are one sequence

    @staticmethod
    def supports(binary: CompiledKernel) -> bool:
        """False under a sanitizer or a profiler, which must set up each launch."""
        found = binary.metadata
        scratch = found.global_scratch_size or found.profile_scratch_size
        return not scratch and not found.instrumentation_mode

    def __call__(self, stream: int, tensors: Sequence[torch.Tensor], rest: Sequence[Any]) -> None:
        leading = self._leading.copy()
        leading[_STREAM] = stream
        arguments = leading if self._flat else []
        for (known, bind, tensor_map), tensor in zip(self._operands, tensors):  # noqa: B905
            if (encoded := known.get(address := tensor.data_ptr())) is None:
                if len(known) >= _MAX_ADDRESSES:
                    known.clear()
                encoded = known[address] = _encoded(bind(tensor), tensor_map)
            arguments += encoded
        arguments += rest
        arguments += self._fixed
        if not self._flat:
            leading.append(arguments)
        self._launcher(*leading)
