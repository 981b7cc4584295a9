import pytest

from tests.support import forget_tiles
from tritongemm.autotune import cost_model
from tritongemm.core import moduli
from tritongemm.kernels.emulation import recombine


@pytest.fixture
def emulated(monkeypatch):
    """For each panel that is recombined, its count of moduli."""
    counts, prepare = [], recombine.prepare

    def watched(problem, residues, count):
        run = prepare(problem, residues, count)
        return lambda *arguments: (run(*arguments), counts.append(count))

    monkeypatch.setattr(recombine, "prepare", watched)
    forget_tiles()
    yield counts
    forget_tiles()


@pytest.fixture
def forced(monkeypatch, emulated):
    """The same, and no product is too small. The guard still decides."""
    monkeypatch.setattr(cost_model, "most_moduli", lambda _: len(moduli.MODULI))
    return emulated
