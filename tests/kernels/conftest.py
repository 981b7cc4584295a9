import pytest

from tests.kernels import offline
from tritongemm.core.hardware import GPUS


@pytest.fixture
def build(compiler):
    def build(capability, *arguments, using=offline.binaries, **options):
        found = compiler.submit(using, capability, *arguments, **options).result()
        assert all(b.shared_bytes <= GPUS[capability].shared_bytes for b in found)
        assert all(b.tmem <= 512 for b in found)
        assert not any(b.negated_extremes for b in found)
        assert not any(b.serialises_mmas for b in found if b.name.endswith("wgmma_gemm"))
        return found

    return build
