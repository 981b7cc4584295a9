"""Loads and launches compiled kernels through the CUDA driver's own API.

A launch is one `struct` call that writes its parameters, and `cuLaunchKernelEx`. Triton's launcher
needs a C compiler, and knows nothing of the clusters, shared memory and TMA boxes that inline asm
sets up for itself.
"""

import ctypes
import enum
import functools
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

_INVALID_CONTEXT = 201
_MAX_THREADS, _STATIC_SHARED_BYTES, _MAX_DYNAMIC_SHARED_BYTES = 0, 1, 8  # `CUfunction_attribute`
_PREFER_SHARED = 1
_CLUSTER_DIMENSION, _CLUSTER_SCHEDULING, _PROGRAMMATIC_SERIALIZATION = 4, 5, 6  # of a launch
_SPREAD = 1
_L2_PROMOTION_128_BYTES = 2
_UNASKED_BYTES = 48 * 1024  # of shared memory, that a kernel gets without opting in
_SCRATCH_POINTERS = 2  # Triton ends every kernel's parameters with these. Ours use neither

_ATTRIBUTE = struct.Struct("<I4x3I52x")  # `CUlaunchAttribute`
_CONFIG_START, _CONFIG_END = "7I4x", struct.Struct("<QQI4x")  # `CUlaunchConfig`, cut at the stream
_MAP_BYTES, _MAP_ALIGNMENT = 128, 64
_SOME_ADDRESS = 0x7F12_3456_7000


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        _recover(status, name, *arguments)


def _recover(status: int, name: str, *arguments: Any) -> None:
    """Raises a failed call's error, unless it only lacked a context, as a new thread does."""
    if status == _INVALID_CONTEXT:
        torch.cuda.set_device(torch.cuda.current_device())
        status = getattr(_library(), name)(*arguments)
    if status:
        _library().cuGetErrorString(status, ctypes.byref(text := ctypes.c_char_p()))
        raise RuntimeError(f"CUDA error in {name}: {(text.value or b'unknown').decode()}")


class Function:
    """A kernel on one GPU. It stays loaded, since a CUDA graph may launch it at any time."""

    def __init__(self, cubin: bytes, name: str, shared_bytes: int) -> None:
        """`shared_bytes` is the most that the current GPU gives a program."""
        module, self.handle = ctypes.c_void_p(), ctypes.c_void_p()
        _call("cuModuleLoadData", ctypes.byref(module), cubin)
        _call("cuModuleGetFunction", ctypes.byref(self.handle), module, name.encode())
        self.max_threads = self._attribute(_MAX_THREADS)
        self.max_shared_bytes = shared_bytes - self._attribute(_STATIC_SHARED_BYTES)

    def _attribute(self, which: int) -> int:
        _call("cuFuncGetAttribute", ctypes.byref(value := ctypes.c_int()), which, self.handle)
        return value.value

    def allow_shared_bytes(self, shared_bytes: int) -> None:
        if shared_bytes > _UNASKED_BYTES:
            _call("cuFuncSetCacheConfig", self.handle, _PREFER_SHARED)
            _call(
                "cuFuncSetAttribute", self.handle, _MAX_DYNAMIC_SHARED_BYTES, self.max_shared_bytes
            )


class MapFormat(NamedTuple):
    """The part of a TMA tensor map that does not depend on sizes."""

    data_type: int  # a `CUtensorMapDataType`
    element_bytes: int
    swizzle: int  # a `CUtensorMapSwizzle`


@functools.cache
def _driver_version() -> int:
    _call("cuDriverGetVersion", ctypes.byref(version := ctypes.c_int()))
    return version.value


_MAP_FIELDS = struct.Struct("<3Q2Q3I3I")
_map_buffer = ctypes.create_string_buffer(_MAP_ALIGNMENT + _MAP_BYTES + _MAP_FIELDS.size)
_map_start = -ctypes.addressof(_map_buffer) % _MAP_ALIGNMENT
_map_at, *_fields_at = (
    ctypes.c_void_p(ctypes.addressof(_map_buffer) + _map_start + offset)
    for offset in (0, _MAP_BYTES, _MAP_BYTES + 24, _MAP_BYTES + 40, _MAP_BYTES + 52)
)
_map_lock = threading.Lock()


@functools.lru_cache(maxsize=4096)
def tensor_map(
    form: MapFormat, matrices: int, lines: int, length: int, matrix_stride: int, pitch: int,
    box_matrices: int, box_lines: int, box_length: int,
) -> bytes:  # fmt: skip
    """A tensor map of three axes, without its first field, which is the tensor's address."""
    data_type, size, swizzle = form
    with _map_lock:
        _MAP_FIELDS.pack_into(
            _map_buffer, _map_start + _MAP_BYTES, length, lines, matrices,
            pitch * size, matrix_stride * size, box_length, box_lines, box_matrices, 1, 1, 1,
        )  # fmt: skip
        _call(
            "cuTensorMapEncodeTiled", _map_at, data_type, 3, ctypes.c_void_p(_SOME_ADDRESS),
            *_fields_at, 0, swizzle, _L2_PROMOTION_128_BYTES, 0,
        )  # fmt: skip
        address, flags, rest = struct.unpack_from("<QQ112s", _map_buffer, _map_start)
    if address != _SOME_ADDRESS:
        raise RuntimeError("this CUDA driver lays out tensor maps in a way that tritongemm lacks")
    # Up to CUDA 13.1, the driver sets a flag with which TMA can fault on a tensor under 128 KiB.
    span = (matrices - 1) * matrix_stride + (lines - 1) * pitch + length
    if span * size <= 2**17 and _driver_version() <= 13010:
        flags &= ~(1 << 21)
    return flags.to_bytes(8, "little") + rest


class Kind(enum.Enum):
    """Of a kernel's parameter. Each value is the format of its part of the parameter block."""

    TENSOR_MAP = "Q120s"  # the address, and then what `tensor_map` gives
    POINTER = "Q"
    FLOAT64 = "d"
    INTEGER = "q"  # the driver reads only the low bytes of a narrower one


class Launcher:
    """A kernel's parameter block, in which each launch writes only what may have changed.

    The block has the integers last, next to the grid, so that `sizes` packs them once for many
    launches.
    """

    def __init__(
        self, function: Function, kinds: Sequence[Kind], *, threads: int, shared_bytes: int,
        cluster: int, pdl: bool,
    ) -> None:  # fmt: skip
        function.allow_shared_bytes(shared_bytes)
        self._rest_of_config = 1, 1, threads, 1, 1, shared_bytes
        integers = kinds.count(Kind.INTEGER)
        self._sizes = struct.Struct(f"<{integers}q{_CONFIG_START}")
        others = "".join(kind.value for kind in kinds if kind is not Kind.INTEGER)
        written = struct.Struct(f"<{others}{self._sizes.size}sQ")

        attributes = [_ATTRIBUTE.pack(_PROGRAMMATIC_SERIALIZATION, 1, 0, 0)] * pdl
        if cluster > 1:
            attributes.append(_ATTRIBUTE.pack(_CLUSTER_DIMENSION, cluster, 1, 1))
            attributes.append(_ATTRIBUTE.pack(_CLUSTER_SCHEDULING, _SPREAD, 0, 0))
        stream_at = written.size - 8
        attributes_at, listed = stream_at + _CONFIG_END.size, b"".join(attributes)
        block = ctypes.create_string_buffer(
            bytes(attributes_at) + listed, attributes_at + len(listed) + 8
        )
        start, addresses = ctypes.addressof(block), []
        _CONFIG_END.pack_into(block, stream_at, 0, start + attributes_at, len(attributes))

        other_at, integer_at = start, start + stream_at - self._sizes.size
        for kind in kinds:
            if kind is Kind.INTEGER:
                addresses.append(integer_at)
                integer_at += 8
            else:
                addresses.append(other_at)
                other_at += _MAP_BYTES if kind is Kind.TENSOR_MAP else 8
        addresses += [start + len(block) - 8] * _SCRATCH_POINTERS  # which are null
        parameters = (ctypes.c_uint64 * len(addresses))(*addresses)
        self._arguments = ctypes.c_void_p(integer_at), function.handle, parameters, None
        self._write = functools.partial(written.pack_into, block, 0)
        self._lock = threading.Lock()

    def sizes(self, *integers_and_programs: int) -> bytes:
        """Packs the integer parameters, and then the count of programs."""
        return self._sizes.pack(*integers_and_programs, *self._rest_of_config)

    def step(self, pick: Callable[[Any], Sequence[Any]]) -> Callable[[Any], None]:
        """Gives a function that launches with what `pick` takes from its argument.

        That is the other parameters in their order, and then `sizes` and the stream.
        """
        write, arguments, lock = self._write, self._arguments, self._lock
        launch_kernel = _library().cuLaunchKernelEx

        def launch(source: Any) -> None:
            with lock:
                write(*pick(source))
                if status := launch_kernel(*arguments):
                    _recover(status, "cuLaunchKernelEx", *arguments)

        return launch
