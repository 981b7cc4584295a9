"""Compiles what a call would launch on any GPU, with none present. Runs in a process of its own."""

import re
import subprocess
import tempfile
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

import tritongemm as tg
from tritongemm.hardware import GPUS
from tritongemm.launch import compile_only
from tritongemm.ops import checks, plan


class Binary(NamedTuple):
    name: str
    shared_bytes: int
    stack_bytes: int
    sass: str


class Driver(NamedTuple):
    """Each architecture is its own device, so each has its own cache of binaries."""

    capability: int

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0


def _inspect(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", file.name]
        dump = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    stack = int(re.search(r"STACK:(\d+)", dump)[1])
    return Binary(kernel.name, kernel.metadata.shared, stack, dump)


def binaries(capability, case, config=None, terms=(), **options):
    triton.runtime.driver.set_active(Driver(capability))
    checks.INTERPRETED = True  # admits CPU tensors, whose memory is never touched
    plan.gpu_of = lambda device: GPUS[capability]
    plan.plan_for.cache_clear()
    plan.torch.are_deterministic_algorithms_enabled = lambda: True  # nothing is timed

    def empty(rows, columns, letter):
        strides = (1, rows) if letter == "t" else (columns, 1)
        return torch.empty_strided((rows, columns), strides, dtype=case.dtype)

    a, b = empty(case.m, case.k, case.layout[0]), empty(case.k, case.n, case.layout[1])
    shapes = {"a_scale": [case.m], "b_scale": [case.n], "bias": [case.n], "c": [case.m, case.n]}
    options.update({name: torch.empty(shapes[name]) for name in terms})
    with compile_only() as kernels:
        tg.gemm(a, b, config=config, precision=case.precision, **options)
    return [_inspect(kernel) for kernel in kernels]
