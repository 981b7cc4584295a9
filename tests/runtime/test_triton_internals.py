import weakref
from types import SimpleNamespace

import pytest
import triton

import tritongemm as tg
from tests.support import ones
from tritongemm.runtime.triton_internals import Relaunch


class Caller:
    launch = print

    def __call__(self, *arguments):
        self.launch(*arguments)


class Binary:
    function = packed_metadata = 0
    metadata = SimpleNamespace(tensordesc_meta=None)
    run = Caller()


def test_a_binary_that_triton_drops_stays_loaded():
    binary = Binary()
    alive, relaunch = weakref.ref(binary), Relaunch(binary, 1, [], [], [])
    del binary
    assert alive()
    del relaunch
    assert not alive()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["launch_enter_hook", "launch_exit_hook"])
def test_a_launch_hook_may_be_a_function_or_none(name, monkeypatch):
    a, seen = ones(3, 3), []
    tg.matmul(a, a)
    for hook in (seen.append, None):
        monkeypatch.setattr(triton.knobs.runtime, name, hook)
        assert (tg.matmul(a, a) == 3).all()
    assert len(seen) == 1
