"""The barriers at which warps hand each other buffers in shared memory.

Gluon's own take one thread's arrival, in one program. Inline asm does the rest, and needs addresses
that Gluon does not give. So its barriers lie in static memory, ahead of Triton's.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tritongemm.device.ptx import scalar

STATIC_BYTES = gl.constexpr(1024)  # any fewer would misalign the swizzled stages behind them
_BARRIER = gl.constexpr(8)


class Barriers(NamedTuple):
    """Two for each buffer. A new one counts as having completed phase 1, so buffers start empty."""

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
    """As places for `locate_static`, after the barriers of FIRST other buffers."""
    full, empty = 2 * FIRST, 2 * FIRST + BUFFERS
    # Through `memory`, its only use: an unused declaration might be dropped.
    for i in gl.static_range(BUFFERS):
        scalar.init_barrier(barrier_at(memory, full + i), WRITERS)
        scalar.init_barrier(barrier_at(memory, empty + i), READERS)
    return Barriers(full, empty)


@gluon.jit
def locate_static(places: Barriers) -> Barriers:
    """Their addresses. Each role finds them itself, or Triton 3.6 passes them in shared memory."""
    memory = scalar.shared_memory_base() - STATIC_BYTES
    return Barriers(barrier_at(memory, places.full), barrier_at(memory, places.empty))


@gluon.jit
def await_static(barriers: gl.tensor, index: gl.tensor, phase: gl.tensor) -> None:
    scalar.await_barrier(barrier_at(barriers, index), phase)
