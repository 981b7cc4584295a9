import pytest

from tests.support import forget_plans
from tritongemm.ops.dense.plan import DensePlan
from tritongemm.runtime.recording import in_torch


@pytest.fixture
def launches(monkeypatch):
    """One entry for each dense product that runs."""
    launched, launch = [], DensePlan.launch

    def counted(*arguments):
        result = launch(*arguments)
        in_torch(lambda out: launched.append(out.shape), result)
        return result

    monkeypatch.setattr(DensePlan, "launch", counted)
    forget_plans()
    yield launched
    forget_plans()
