"""What each GPU has, as data."""

import functools
from typing import NamedTuple

import numpy as np
import torch
import triton
from packaging.version import Version

INTERPRETED: bool = triton.knobs.runtime.interpret


class Rates(NamedTuple):
    """Multiply-adds per clock and SM. They only rank tiles, so rough figures do."""

    half: int
    int8: int
    tf32: int
    float32: int
    float64: int


class Gpu(NamedTuple):
    capability: int
    sm_count: int
    shared_bytes: int  # the most that one program may use
    l2_bytes: int
    memory_bytes_per_clock: int
    rates: Rates
    tma: bool = False
    wgmma: bool = False
    wide_fp64_mma: bool = False  # m16n8k8, twice as fast as m8n8k4
    dependent_launch: bool = False


_MIB = 2**20
_CONSUMER = Rates(half=512, int8=2048, tf32=256, float32=128, float64=2)

# A typical card of each architecture; `gpu_of` fills in the real one's sizes.
GPUS = {
    gpu.capability: gpu
    for gpu in (
        Gpu(80, 108, 166_912, 40 * _MIB, 1300, Rates(1024, 2048, 512, 64, 64)),
        Gpu(86, 82, 101_376, 6 * _MIB, 500, _CONSUMER),
        Gpu(89, 128, 101_376, 72 * _MIB, 400, _CONSUMER),
        Gpu(
            90, 132, 232_448, 50 * _MIB, 1700, Rates(2048, 4096, 1024, 128, 128),
            tma=True, wgmma=True, wide_fp64_mma=True, dependent_launch=True,
        ),
        Gpu(
            100, 148, 232_448, 126 * _MIB, 4000, Rates(4096, 8192, 2048, 128, 64),
            tma=True, dependent_launch=True,
        ),
        Gpu(120, 170, 101_376, 96 * _MIB, 700, _CONSUMER, tma=True, dependent_launch=True),
    )
}  # fmt: skip

# Few SMs, so that small products still split K and persistent programs take several tiles.
INTERPRETER = Gpu(0, 4, 2**30, _MIB, 100, _CONSUMER, tma=True)


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    if INTERPRETED:
        old_triton = Version(triton.__version__) < Version("3.7")
        if old_triton and Version(np.__version__) >= Version("2.4"):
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
    )
