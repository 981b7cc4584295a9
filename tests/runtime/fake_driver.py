"""A CUDA driver that runs nothing, and notes what each launch would have given the GPU."""

import ctypes
import re
import struct
from typing import NamedTuple

from tritongemm.runtime import binaries


class Launched(NamedTuple):
    name: str
    config: tuple  # the grid, the block, shared memory and the stream
    attributes: dict
    parameters: list  # the bytes of each, as many as the PTX declares


def _parameter_sizes(ptx):
    declared = ptx[ptx.index(".entry") :].partition(")")[0]
    found = re.findall(r"\.param[^\n]*? \.[usbf](\d+)[^\n\[]*(?:\[(\d+)])?", declared)
    return [int(bits) // 8 * int(count or 1) for bits, count in found]


class FakeDriver:
    def __init__(self):
        self.launched, self._kernels = [], [None]

    def __getattr__(self, name):
        return lambda *_: 0

    def cuModuleLoadData(self, module, cubin):
        binary = next(each for each in binaries.compiled.values() if each.asm["cubin"] == cubin)
        module._obj.value = len(self._kernels)
        self._kernels.append((binary.name, _parameter_sizes(binary.asm.get("ptx", ".entry"))))

    def cuModuleGetFunction(self, function, module, name):
        function._obj.value = module.value

    def cuFuncGetAttribute(self, value, which, function):
        value._obj.value = 1024 if which == 0 else 0

    def cuDriverGetVersion(self, version):
        version._obj.value = 13020

    def cuTensorMapEncodeTiled(
        self, out, dtype, rank, address, shape, strides, box, _, __, swizzle, *___
    ):
        sizes = (
            ctypes.string_at(shape, 24) + ctypes.string_at(strides, 16) + ctypes.string_at(box, 12)
        )
        ctypes.memmove(out, struct.pack("<3Q104s", address.value, dtype, swizzle, sizes), 128)

    def cuLaunchKernelEx(self, config, function, parameters, extra):
        name, sizes = self._kernels[function.value]
        *launch, first, count = struct.unpack("<7I4xQQI", ctypes.string_at(config, 52))
        listed = struct.iter_unpack("<I4xI60x", ctypes.string_at(first, 72 * count))
        assert not sizes or len(sizes) == len(parameters), name
        values = [ctypes.string_at(at, size) for at, size in zip(parameters, sizes, strict=False)]
        self.launched.append(Launched(name, tuple(launch), dict(listed), values))
