import pytest

from tritongemm.ops.dense import plan as dense


@pytest.fixture
def launches(monkeypatch):
    """One entry for each dense product that runs."""
    launched, run_on = [], dense.run_on
    monkeypatch.setattr(dense, "run_on", lambda *each: launched.append(run_on(*each)))
    return launched
