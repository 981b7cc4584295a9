"""The kernels of emulation build, on int8 tensor cores and with whole constants."""

import struct

import pytest
import torch

from tests.kernels import offline
from tritongemm.core import moduli

pytestmark = [pytest.mark.offline, pytest.mark.sweep]


def low_word(value):
    """It would be lost, had the constant passed through float32."""
    return struct.unpack("<ii", struct.pack("<d", value))[0]


@pytest.mark.parametrize(
    ("capability", "dtype", "layout", "k", "instruction"),
    [
        (90, torch.float64, "nn", 2**14 + 2, "IGMMA"),
        (90, torch.float32, "nt", 4096, "IGMMA"),
        (80, torch.float64, "tt", 1001, "IMMA.16832"),
    ],
)
@pytest.mark.each_triton
def test_each_kernel_reduces_by_the_moduli(build, capability, dtype, layout, k, instruction):
    found = build(capability, dtype, layout, k, using=offline.emulated_binaries)
    loops = [binary for binary in found if instruction in binary.sass]
    assert len(loops) == 2 + (k > moduli.MAX_PANEL_K)
    if capability == 90:
        (decide,) = (binary for binary in found if binary.name == "decide")
        words = map(low_word, moduli.basis(moduli.FORMATS[dtype].fewest).weights[2])
        assert all(hex(x) in decide.sass or hex(x % 2**32) in decide.sass for x in words)
        spilled = {binary.name: binary.stack_bytes for binary in found if binary.stack_bytes}
        if dtype == torch.float64:  # whose native 128x128 tile spills a few registers
            assert spilled.pop("mma_sync_gemm", 0) <= 32
        assert not spilled
