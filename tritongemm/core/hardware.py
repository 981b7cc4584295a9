"""Each GPU architecture as data: its memory, its MMA instructions and their rates."""

import functools
import re
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from packaging.version import Version

INTERPRETED: bool = triton.knobs.runtime.interpret
TRITON_RELEASE = Version(triton.__version__).release[:2]
WARP_THREADS = 32
THREAD_REGISTERS = 256


class Rates(NamedTuple):
    """Multiply-adds per clock and SM. They are only used to rank tiles, so they can be rough."""

    half: int
    int8: int
    tf32: int
    float32: int
    float64: int
    int4: int = 0  # 0 where ptxas emulates the instruction
    bit: int = 0
    float8: int = 0  # 0 where its bytes are decoded to float16


class Instruction(NamedTuple):
    """An MMA instruction. A capital letter in its name is a size that the kernel chooses."""

    name: str
    m: int  # the smallest shape
    n: int
    k_bytes: int
    warps: int = 1  # how many issue it together

    def depth(self, bits: int) -> int:
        return 8 * self.k_bytes // bits

    def spell(self, bits: int) -> str:
        return self.name.format(k=self.depth(bits))


FMA = Instruction("fma", 1, 1, 0)
MMA_SYNC = Instruction("mma.sync.m16n8k{k}", 16, 8, 32)
NARROW_FP64 = Instruction("mma.sync.m8n8k{k}", 8, 8, 32)
WIDE_FP64 = MMA_SYNC._replace(k_bytes=64)  # twice as fast
WGMMA = Instruction("wgmma.m64nNk{k}", 64, 8, 32, warps=4)
TCGEN05 = Instruction("tcgen05.mma.mMnNk{k}", 64, 8, 32, warps=4)


class Gpu(NamedTuple):
    capability: int
    sm_count: int
    shared_bytes: int  # the most that one program may use
    l2_bytes: int
    memory_bytes: int
    memory_bytes_per_clock: int
    rates: Rates
    group_mma: Instruction | None = None  # a warpgroup's MMA; every GPU also has MMA_SYNC
    fp64_mma: Instruction | None = None
    int8_group_mma: bool = True  # whether `group_mma` takes int8
    tma: bool = False
    pdl: bool = False  # programmatic dependent launch
    registers: int = 2**16  # of an SM

    @property
    def name(self) -> str:
        return f"sm_{self.capability}" if self.capability else "interpreter"

    @property
    def wgmma(self) -> bool:
        return self.group_mma == WGMMA

    @property
    def wide_fp64_mma(self) -> bool:
        return self.fp64_mma == WIDE_FP64

    def sms_in_clusters(self, size: int) -> int:
        """The SMs that clusters of this size are sure to fill. Each must lie within one GPC."""
        if size <= 2:
            return max(size, self.sm_count // size * size)
        filled = sum(sms // size * size for sms in _H100_GPCS) * self.sm_count // GPUS[90].sm_count
        return max(size, filled // size * size)


# The SMs of each GPC, as clusters see them. Pairs can use 8 more.
_H100_GPCS = (8, 16, 16, 16, 16, 16, 18, 18)
_MIB, _GIB = 2**20, 2**30
_CONSUMER = Rates(half=512, int8=2048, tf32=256, float32=128, float64=2)
_NARROW_CONSUMER = _CONSUMER._replace(int4=4096, bit=16384)

# A typical card of each architecture; `gpu_of` fills in the real one's sizes.
GPUS = {
    gpu.capability: gpu
    for gpu in (
        Gpu(
            80, 108, 166_912, 40 * _MIB, 80 * _GIB, 1300,
            Rates(1024, 2048, 512, 64, 64, int4=4096, bit=16384), fp64_mma=NARROW_FP64,
        ),
        Gpu(86, 82, 101_376, 6 * _MIB, 24 * _GIB, 500, _NARROW_CONSUMER),
        Gpu(89, 128, 101_376, 72 * _MIB, 24 * _GIB, 400, _NARROW_CONSUMER._replace(float8=1024)),
        Gpu(
            90, 132, 232_448, 50 * _MIB, 80 * _GIB, 1700,
            Rates(2048, 4096, 1024, 128, 128, bit=32768, float8=4096),
            WGMMA, WIDE_FP64, tma=True, pdl=True,
        ),
        Gpu(
            100, 148, 232_448, 126 * _MIB, 180 * _GIB, 4000,
            Rates(4096, 8192, 2048, 128, 64, float8=8192),
            TCGEN05, NARROW_FP64, tma=True, pdl=True,
        ),
        Gpu(
            103, 148, 232_448, 126 * _MIB, 270 * _GIB, 4000,
            Rates(4096, 256, 2048, 128, 2, float8=8192),
            TCGEN05, NARROW_FP64, int8_group_mma=False, tma=True, pdl=True,
        ),
        Gpu(
            110, 20, 232_448, 32 * _MIB, 128 * _GIB, 200,
            Rates(4096, 2048, 2048, 128, 2, float8=8192),
            TCGEN05, NARROW_FP64, int8_group_mma=False, tma=True, pdl=True,
        ),
        Gpu(
            120, 170, 101_376, 96 * _MIB, 32 * _GIB, 700, _CONSUMER._replace(float8=1024),
            tma=True, pdl=True,
        ),
    )
}  # fmt: skip

# Few SMs, so that small GEMMs still split K and persistent programs take several tiles.
INTERPRETER = Gpu(0, 4, _GIB, _MIB, _GIB, 100, _CONSUMER, tma=True)


def _bandwidth(found: Any) -> int:
    """Bytes in a clock of the SMs. An H200 has an H100's SMs, and half as much again of this."""
    return max(1, 2 * found.memory_clock_rate * found.memory_bus_width // 8 // found.clock_rate)


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    """This device. An architecture that is not listed takes the row of the nearest older one."""
    if INTERPRETED:
        if TRITON_RELEASE < (3, 7) and Version(np.__version__) >= Version("2.4"):
            raise RuntimeError(
                f"Triton 3.6's interpreter fails with numpy {np.__version__}; install 'numpy<2.4' "
                "or a later Triton"
            )
        return INTERPRETER
    found = torch.cuda.get_device_properties(device)
    capability = 10 * found.major + found.minor
    if torch.version.hip or capability < min(GPUS):
        raise ValueError(
            f"{device} is a {found.name}; tritongemm needs an NVIDIA GPU of compute capability "
            "8.0 (Ampere) or later"
        )
    return GPUS[max(known for known in GPUS if known <= capability)]._replace(
        capability=capability,
        sm_count=found.multi_processor_count,
        shared_bytes=found.shared_memory_per_block_optin,  # type: ignore[attr-defined]
        l2_bytes=found.L2_cache_size,
        memory_bytes=found.total_memory,
        memory_bytes_per_clock=_bandwidth(found),
    )


def gpu_named(arch: str) -> Gpu:
    """A typical card of an architecture such as "sm_80", or for "native" the current GPU."""
    if not isinstance(arch, str):
        raise TypeError(f"arch must be a string such as 'sm_80', got {arch!r}")
    if arch == "native" and (INTERPRETED or torch.cuda.is_available()):
        return gpu_of(torch.device("cpu" if INTERPRETED else torch.cuda.current_device()))
    named = re.fullmatch(r"(?:sm_?)?(\d+)\.?(\d)[af]?", arch.lower())
    if named and (gpu := GPUS.get(int(named[1] + named[2]))):
        return gpu
    fault = "no GPU was found" if arch == "native" else f"arch is {arch!r}"
    raise ValueError(f"{fault}; arch can be {', '.join(gpu.name for gpu in GPUS.values())}")
