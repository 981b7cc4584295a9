import pytest

from tests.support import forget_tiles
from tritongemm.autotune import cost_model
from tritongemm.autotune.selector import is_capturing
from tritongemm.core import moduli
from tritongemm.kernels.emulation import recombine
from tritongemm.runtime.recording import in_torch


@pytest.fixture
def emulated(monkeypatch):
    """For each panel that is recombined outside a graph, its count of moduli."""
    counts, prepare = [], recombine.prepare

    def note(count):
        if not is_capturing() and count.item():
            counts.append(count.item())

    def watched(problem, residues):
        def run(call, tensors, verdict, *corner):
            finish(call, tensors, verdict, *corner)
            in_torch(note, verdict.moduli)

        finish = prepare(problem, residues)
        return run

    monkeypatch.setattr(recombine, "prepare", watched)
    forget_tiles()
    yield counts
    forget_tiles()


@pytest.fixture
def forced(monkeypatch, emulated):
    """The same, and no product is too small. The guard still decides."""
    monkeypatch.setattr(cost_model, "most_moduli", lambda x: moduli.FORMATS[x.a.dtype].most)
    return emulated


@pytest.fixture
def unguarded(monkeypatch, forced):
    """A function that makes every product of a type take this many moduli."""

    def take(dtype, count):
        monkeypatch.setitem(moduli.FORMATS, dtype, moduli.FORMATS[dtype]._replace(fewest=count))
        monkeypatch.setattr(moduli, "threshold", lambda *_: 0.0)

    return take
