"""`Launch`, which compiles a kernel and then runs it, or records it for later."""

import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import triton

from tritongemm.core import symbolic
from tritongemm.core.hardware import INTERPRETED, WARP_THREADS, Gpu
from tritongemm.runtime import binaries, driver, recording, torch_internals
from tritongemm.runtime.driver import Kind, Launcher, MapFormat
from tritongemm.runtime.parameters import Binder, Descriptor, flatten, for_triton, tensor_of
from tritongemm.runtime.recording import Frame, Placeholder, Recording, Scalar
from tritongemm.runtime.trees import leaves, map_leaves
from tritongemm.runtime.triton_internals import Specialization, tensor_map_formats

_TENSOR_MAP_TF32 = 11  # a `CUtensorMapDataType`
_TENSOR_MEMORY_COLUMNS = 512
_interpreter_lock = threading.Lock()  # the interpreter keeps its program id in a global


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


def _integer_class(value: int) -> tuple[bool, bool, bool]:
    """All that Triton sees of an integer when it compiles."""
    return _is_int32(value), value == 1, value % 16 == 0


def _is_int32(value: int) -> bool:
    return -(2**31) <= value < 2**31


def _guard_specialization(kernel: Any, arguments: Sequence[Any]) -> None:
    """Limits a plan to the sizes for which Triton would compile the same kernel."""

    def guard(classify: Callable[[int], Any], x: Any) -> None:
        if type(x) is symbolic.Size:
            x.tape.guard(x.tape.record(classify, x))

    for parameter, argument in zip(kernel.params, arguments, strict=True):
        if parameter.is_constexpr:
            symbolic.specialized(argument)
        else:
            classify = _is_int32 if parameter.do_not_specialize else _integer_class
            symbolic.map_tuples(functools.partial(guard, classify), argument)


def _example(x: Any) -> Any:
    return x.value if type(x) is symbolic.Size else 1.0 if type(x) is Scalar else x


def _map_arguments(descriptor: Descriptor, compiled: tuple[Any, ...]) -> tuple[Any, ...]:
    """Those of `driver.tensor_map`."""
    data_type, size, swizzle, box = compiled
    form = MapFormat(_TENSOR_MAP_TF32 if descriptor.tf32 else data_type, size, swizzle)
    return form, *descriptor.shape, *descriptor.strides[:-1], *(descriptor.box or box)


class Launch:
    """A kernel, bound to its grid and to the arguments that never change.

    The kernel's parameters come in three runs:

    1. One for each of `binders`, which turn a call's tensors into views or TMA descriptors.
    2. Those that each call passes as they are.
    3. The fixed ones, given here by name. `PDL` is filled in if the kernel has it.

    Other keywords are Triton's options. Every call must specialise the kernel alike, with the same
    device, types, alignments and strides.
    """

    def __init__(
        self,
        kernel: Any,
        gpu: Gpu,
        programs: int,
        binders: Sequence[Binder],
        /,
        *,
        # Triton's own `num_ctas` does not serve, since it compiles one program for the cluster.
        cluster: int = 1,
        # If inline asm has shared memory of its own, this gives the total from Triton's share.
        shared_bytes: Callable[[int], int] = int,
        **named: Any,
    ) -> None:
        self._kernel, self._gpu, self._programs, self._binders = kernel, gpu, programs, binders
        self._cluster, self._shared_bytes = cluster, shared_bytes
        if "PDL" in kernel.arg_names:
            named["PDL"] = gpu.pdl
        fixed = itertools.dropwhile(lambda name: name not in named, kernel.arg_names)
        self._fixed = tuple(named.pop(name) for name in fixed)
        self._options = {name: symbolic.specialized(value) for name, value in named.items()}
        # Packed arithmetic wraps on purpose.
        self._options |= {
            "enable_fp_fusion": True,
            "sanitize_overflow": False,
            "launch_pdl": gpu.pdl,
        }
        self._loaded: tuple[Sequence[Any], Sequence[Any], Launcher] | None = None

    def __call__(self, tensors: Sequence[Any], *rest: Any) -> None:
        if type(tensors[0]) is Placeholder:
            active = recording.active()
            assert active
            (self._record_interpreted if INTERPRETED else self._record)(active, tensors, rest)
        elif INTERPRETED:
            tensors, rest = _with_one_storage_an_address((tensors, rest))
            self._interpret(self._programs, for_triton(self._bind(tensors, rest), _example))
        elif (noted := binaries.dry_run_list()) is not None:
            noted.append(self._specialize(self._bind(tensors, rest)))
        else:
            self._run(tensors[0].device, self._bind(tensors, rest))

    def _bind(self, tensors: Sequence[Any], rest: Sequence[Any]) -> tuple[Any, ...]:
        operands = [bind(tensor) for bind, tensor in zip(self._binders, tensors, strict=True)]
        return *operands, *rest, *self._fixed

    def _specialize(self, arguments: tuple[Any, ...]) -> Specialization:
        examples = for_triton(arguments, _example)
        return Specialization(self._kernel, self._gpu.capability, examples, self._options)

    def _load(
        self, device: torch.device, arguments: tuple[Any, ...]
    ) -> tuple[Sequence[Any], Sequence[Any], Launcher]:
        """Compiles the kernel. Gives its parameters' types, its tensor maps' formats, and more."""
        kernel = self._specialize(arguments)
        binary, limit = binaries.binary_of(kernel), self._gpu.shared_bytes
        shared_bytes = self._shared_bytes(binary.metadata.shared)
        if shared_bytes > limit:
            raise triton.OutOfResources(shared_bytes, limit, "shared memory")
        if (columns := binary.metadata.tmem_size or 0) > _TENSOR_MEMORY_COLUMNS:
            raise triton.OutOfResources(columns, _TENSOR_MEMORY_COLUMNS, "tensor memory")
        function = binaries.loaded(binary, device, limit)
        if (threads := binary.metadata.num_warps * WARP_THREADS) > function.max_threads:
            raise triton.OutOfResources(threads, function.max_threads, "threads")
        launcher = Launcher(
            function, flatten(kernel.types, arguments).kinds, threads=threads,
            shared_bytes=shared_bytes, cluster=self._cluster, pdl=self._gpu.pdl,
        )  # fmt: skip
        return kernel.types, tensor_map_formats(binary), launcher

    def _run(self, device: torch.device, arguments: tuple[Any, ...]) -> None:
        if not self._programs:
            return
        self._loaded = types, formats, launcher = self._loaded or self._load(device, arguments)
        flat, compiled, values = flatten(types, arguments), iter(formats), list[Any]()
        for kind, x in flat.others:
            if kind is Kind.TENSOR_MAP:
                encoded = driver.tensor_map(*_map_arguments(x, next(compiled)))
                values += tensor_of(x.base).data_ptr(), encoded
            else:
                values.append(x.data_ptr() if kind is Kind.POINTER else x)
        stream = 0 if device.index is None else torch_internals.current_raw_stream(device.index)
        launcher.step(tuple)((*values, launcher.sizes(*flat.integers, self._programs), stream))

    def _record(self, active: Recording, tensors: Sequence[Any], rest: Sequence[Any]) -> None:
        if not self._programs:
            return
        arguments = self._bind(tensors, rest)
        _guard_specialization(self._kernel, arguments)
        types, formats, launcher = self._load(active.device, arguments)
        flat = flatten(types, arguments)
        compiled, places = iter(formats), list[int]()
        for kind, x in flat.others:
            if kind is Kind.TENSOR_MAP:
                form, *sizes = _map_arguments(x, next(compiled))
                encoded = active.from_sizes(functools.partial(driver.tensor_map, form), sizes)
                places += tensor_of(x.base).address_at, encoded
            else:
                places.append(x.address_at if kind is Kind.POINTER else active.place_of(x))
        places.append(active.from_sizes(launcher.sizes, [*flat.integers, self._programs]))
        active.steps.append(launcher.step(symbolic.picker([*places, recording.STREAM])))

    def _interpret(self, programs: int, arguments: Sequence[Any]) -> None:
        with _interpreter_lock, np.errstate(all="ignore"):  # a GPU overflows silently too
            self._kernel[programs,](*arguments)

    def _record_interpreted(
        self, active: Recording, tensors: Sequence[Any], rest: Sequence[Any]
    ) -> None:
        arguments, places = (self._programs, *self._bind(tensors, rest)), {}

        def note(x: Any) -> None:
            if type(x) is Descriptor:
                symbolic.map_tuples(note, (x.base, x.shape, x.strides))
            elif type(x := tensor_of(x)) in (Placeholder, Scalar, symbolic.Size):
                places[id(x)] = active.place_of(x)

        def step(frame: Frame) -> None:
            values = _with_one_storage_an_address({key: frame[at] for key, at in places.items()})
            programs, *converted = for_triton(arguments, lambda x: values.get(id(x), x))
            self._interpret(programs, converted)

        symbolic.map_tuples(note, arguments)
        active.steps.append(step)
