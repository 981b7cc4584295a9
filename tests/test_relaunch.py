import weakref
from types import SimpleNamespace

from tritongemm.relaunch import Relaunch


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
