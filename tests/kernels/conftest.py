import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.kernels import offline
from tritongemm.core.hardware import GPUS


@pytest.fixture(scope="session")
def compiler(tmp_path_factory):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("TRITON_INTERPRET", raising=False)
            # The worker outlives each test's own tune cache, and must not read the user's.
            patch.setenv("TRITONGEMM_CACHE_DIR", str(tmp_path_factory.mktemp("tiles")))
            patch.delenv("TRITONGEMM_TUNE", raising=False)
            pool.submit(int).result()  # starts the worker
        yield pool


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
