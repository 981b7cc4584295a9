"""The full and empty mbarriers by which a producer and its consumers share buffers."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier


class Barriers(NamedTuple):
    """A full and an empty barrier for each buffer.

    A new barrier counts as having completed phase 1, so a producer that starts at that phase finds
    every buffer empty.
    """

    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


@gluon.jit
def make_barriers(BUFFERS: gl.constexpr, WRITERS: gl.constexpr, READERS: gl.constexpr) -> Barriers:
    full = gl.allocate_shared_memory(gl.int64, [BUFFERS, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [BUFFERS, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(BUFFERS):
        mbarrier.init(full.index(i), count=WRITERS)
        mbarrier.init(empty.index(i), count=READERS)
    return Barriers(full, empty)


@gluon.jit
def advance(stage: gl.tensor, phase: gl.tensor, stages: gl.tensor) -> gl.tuple:
    """The next stage of a pipeline. The phase flips each time that the stages wrap around."""
    wraps = stage == stages - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)
