"""The full and empty mbarriers by which a producer and its consumers share buffers.

Inline asm needs a barrier's address, which Gluon does not give. So the barriers that asm uses lie
in static shared memory, ahead of Triton's allocations.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tritongemm.device.ptx.barriers import init_barrier, shared_memory_base, wait_barrier

STATIC_BYTES = gl.constexpr(1024)  # any less would misalign the swizzled stages that follow
_BARRIER = gl.constexpr(8)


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
def barrier_at(barriers: gl.tensor, index: gl.tensor) -> gl.tensor:
    return barriers + index * _BARRIER


@gluon.jit
def make_static_barriers(
    memory: gl.tensor, FIRST: gl.constexpr, BUFFERS: gl.constexpr, WRITERS: gl.constexpr,
    READERS: gl.constexpr,
) -> Barriers:  # fmt: skip
    """Initialises barriers after those of FIRST other buffers, and gives their indices."""
    full, empty = 2 * FIRST, 2 * FIRST + BUFFERS
    # This is the only use of `memory`. Without one, its declaration might be dropped.
    for i in gl.static_range(BUFFERS):
        init_barrier(barrier_at(memory, full + i), WRITERS)
        init_barrier(barrier_at(memory, empty + i), READERS)
    return Barriers(full, empty)


@gluon.jit
def locate_static(places: Barriers) -> Barriers:
    """Turns indices into addresses.

    Each warp role calls this itself. Triton 3.6 would pass an address that asm computed earlier
    through shared memory.
    """
    memory = shared_memory_base() - STATIC_BYTES
    return Barriers(barrier_at(memory, places.full), barrier_at(memory, places.empty))


@gluon.jit
def wait_static(barriers: gl.tensor, index: gl.tensor, phase: gl.tensor) -> None:
    wait_barrier(barrier_at(barriers, index), phase)


@gluon.jit
def advance(stage: gl.tensor, phase: gl.tensor, STAGES: gl.constexpr) -> gl.tuple:
    """The next stage of a pipeline. The phase flips each time that the stages wrap around."""
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)
