import os

import pytest
import torch

pytest.register_assert_rewrite("tests.support")

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # before anything imports Triton


def pytest_collection_modifyitems(items):
    from tritongemm.hardware import INTERPRETED

    for item in items:
        if INTERPRETED and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def cold_cache():
    """No plan and no tuned tile is known."""
    from tritongemm.ops.dispatch import tuned_product
    from tritongemm.ops.plan import plan_for

    plan_for.cache_clear()
    tuned_product.forget()
