"""The kernels of emulated float64 build, on int8 tensor cores and with whole constants."""

import struct

import pytest

from tests.kernels import offline
from tritongemm.core import moduli

pytestmark = [pytest.mark.offline, pytest.mark.sweep]


def low_word(value):
    """It would be lost, had the constant passed through float32."""
    return hex(struct.unpack("<II", struct.pack("<d", value))[0])


@pytest.mark.parametrize(
    ("capability", "layout", "k", "count", "instruction"),
    [
        (90, "nn", 2**14 + 2, 14, "IGMMA"),
        pytest.param(80, "tt", 1001, 18, "IMMA.16832", marks=pytest.mark.sweep),
    ],
)
@pytest.mark.each_triton
def test_each_kernel_reduces_by_the_moduli(build, capability, layout, k, count, instruction):
    found = build(capability, layout, k, count, using=offline.emulated_binaries)
    loops = [binary for binary in found if binary.name.endswith("_gemm")]
    assert len(loops) == 2 + (k > moduli.MAX_PANEL_K)
    assert all(instruction in loop.sass for loop in loops)
    if capability == 90:  # whose SASS shows its constants
        assert all(low_word(part) in found[-1].sass for part in moduli.basis(count).weights[2])
        assert not any(binary.stack_bytes for binary in found)
