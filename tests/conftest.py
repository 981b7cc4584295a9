import multiprocessing
import os
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

pytest.register_assert_rewrite(
    "tests.support",
    "tests.quantized",
    "tests.layers",
    "tests.ops.binary_calls",
    "tests.ops.syrk.calls",
)

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # before anything imports Triton

# A test must run the tile that it means to, and not one that stands in for it.
os.environ["TRITONGEMM_BACKGROUND_COMPILE"] = "0"


def pytest_configure():
    from tests.interpreter import speed_up_interpreter

    speed_up_interpreter()


def pytest_addoption(parser):
    text = "I/N: of each sweep test's cases, run every Nth, starting with number I"
    parser.addoption("--share", default="0/1", help=text)


def keep_a_share(config, items):
    first, step = map(int, config.option.share.split("/"))
    seen, kept, left_out = Counter(), [], []
    for item in items:
        test = item.nodeid.partition("[")[0]
        is_left_out = item.get_closest_marker("sweep") and seen[test] % step != first
        (left_out if is_left_out else kept).append(item)
        seen[test] += 1
    config.hook.pytest_deselected(items=left_out)
    items[:] = kept


def pytest_collection_modifyitems(config, items):
    from tritongemm.core.hardware import INTERPRETED

    keep_a_share(config, items)
    for item in items:
        if INTERPRETED and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def allocator(monkeypatch):
    """scripts/sanitize turns off torch's, which graphs and counts of memory need."""
    from tests.support import SANITIZED

    class Skips:  # a class, since annotations join `CUDAGraph` to other types
        def __init__(self):
            pytest.skip("needs torch's allocator")

    if SANITIZED:
        for name in ("CUDAGraph", "reset_peak_memory_stats"):
            monkeypatch.setattr(torch.cuda, name, Skips)


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    """No test reads or writes the user's own tune cache."""
    monkeypatch.setenv("TRITONGEMM_CACHE_DIR", str(tmp_path / "tiles"))
    monkeypatch.delenv("TRITONGEMM_TUNE", raising=False)
    return tmp_path / "tiles"


@pytest.fixture
def cold_cache(tmp_path, monkeypatch):
    """No call and no tuned tile is known, and the shipped table is empty."""
    from tests.support import forget_tiles
    from tritongemm.autotune import cache

    monkeypatch.setattr(cache, "SHIPPED_FOLDER", tmp_path / "shipped")
    forget_tiles()
    yield
    forget_tiles()


@pytest.fixture
def timings(monkeypatch, cold_cache):
    """One entry for each turn that a tile is timed. Without a GPU, all tiles are equally fast."""

    from tritongemm.kernels.dispatch.spaces import SELECTOR

    seen, real = [], SELECTOR.timer

    def counted(call, hopeless_ms):
        seen.append(call)
        return real(call, hopeless_ms) if real else 1.0

    monkeypatch.setattr(SELECTOR, "timer", counted)
    return seen


@pytest.fixture(scope="session")
def compiler(tmp_path_factory):
    """A process without the interpreter, for the tests that compile offline."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("TRITON_INTERPRET", raising=False)
            # The worker outlives each test's own tune cache, and must not read the user's.
            patch.setenv("TRITONGEMM_CACHE_DIR", str(tmp_path_factory.mktemp("tiles")))
            patch.delenv("TRITONGEMM_TUNE", raising=False)
            pool.submit(int).result()  # starts the worker
        yield pool
