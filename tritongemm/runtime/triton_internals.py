"""Every use of Triton's private or undocumented interfaces, for releases 3.6 to 3.9."""

import functools
import sys
from collections.abc import Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import triton
from triton import JITFunction, knobs
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel, make_backend
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime import Autotuner
from triton.runtime.cache import triton_key
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import create_function_from_signature

from tritongemm.core.hardware import WARP_THREADS

# Triton numbers these three as the GPU does, and the driver has another order.
_DRIVER_TYPES = {8: 10, 9: 8, 10: 9}


@functools.cache
def _binder(kernel: JITFunction, capability: int) -> tuple[Any, Any]:
    backend = make_backend(GPUTarget("cuda", capability, WARP_THREADS))
    return backend, create_function_from_signature(kernel.signature, kernel.params, backend)


class _NotOnDisk(Exception):
    pass


def _refuse_to_compile(*_: Any) -> None:
    raise _NotOnDisk


class Specialization:
    """A kernel with the types, constants and alignments that Triton sees in some arguments.

    It is what a launch through Triton would compile, but needs neither a GPU nor Triton's driver.
    """

    def __init__(
        self, kernel: Any, capability: int, arguments: Sequence[Any], options: Mapping[str, Any]
    ) -> None:
        hash_sources()
        self.kernel, (self._backend, bind) = kernel, _binder(kernel, capability)
        self._options = {**options, "debug": knobs.runtime.debug}
        self._bound, self._found, _ = bind(*arguments)
        self.key: Hashable = kernel, capability, tuple(self._found), *self._options.items()

    @property
    def types(self) -> list[Any]:
        """For each parameter a name such as "i32", "*fp16" or "constexpr", or a tuple of those."""
        return [kind for kind, _ in self._found]

    def compile(self, from_disk_only: bool = False) -> CompiledKernel | None:
        kernel = self.kernel
        options, *described = kernel._pack_args(
            self._backend, self._options, self._bound, self._found, {}
        )
        source = (GluonASTSource if kernel.is_gluon() else ASTSource)(kernel, *described)
        if from_disk_only:
            source.make_ir = _refuse_to_compile  # the first step after a miss in Triton's cache
        try:
            return triton.compile(source, self._backend.target, vars(options))
        except _NotOnDisk:
            return None


def tensor_map_formats(binary: CompiledKernel) -> list[tuple[int, int, int, Sequence[int]]]:
    """Each TMA descriptor's data type, element size, swizzle and box, as the driver takes them."""
    return [
        (
            _DRIVER_TYPES.get(x["elem_type"], x["elem_type"]),
            x["elem_size"],
            x["swizzle"],
            x["block_size"],
        )
        for x in binary.metadata.tensordesc_meta or ()
    ]


@functools.cache
def hash_sources() -> None:
    """Works out what every key in Triton's cache is made of: Triton's own hash, and ours."""
    with ThreadPoolExecutor(1) as beside:
        beside.submit(triton_key)  # which reads hundreds of megabytes
        # Before Triton 3.8, a kernel's key depends on which functions were hashed earlier.
        for function in jit_functions():
            source_hash(function)


def jit_functions() -> Iterator[JITFunction]:
    """All of this package's `@triton.jit` and `@gluon.jit` functions, in a fixed order."""
    for name in sorted(sys.modules):
        if name.startswith(("tritongemm.device.", "tritongemm.kernels.")):
            for found in vars(sys.modules[name]).values():
                if isinstance(function := under_autotuner(found), JITFunction):
                    yield function


def is_jit_function(function: Any) -> bool:
    return isinstance(function, JITFunction | InterpretedFunction)


def source_hash(function: Any) -> str:
    """It covers all that the function calls. The interpreter has none, and gets an identity."""
    return function.cache_key if isinstance(function, JITFunction) else str(id(function))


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
