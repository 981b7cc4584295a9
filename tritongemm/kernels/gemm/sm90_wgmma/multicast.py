"""TMA multicast: two programs of a thread-block cluster share each load of B.

Their tiles lie one above the other. They take turns to load a k-tile of B for both, so a stage is
free only when the consumers of both have read it.

Triton 3.6 has no multicast. So Triton compiles an ordinary program, `Launch` starts those in
clusters, and the pipeline's loads and barriers are inline asm.
"""

import dataclasses
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tritongemm.device.pipeline import Barriers, barrier_at
from tritongemm.device.ptx.async_copies import tma_load_multicast
from tritongemm.device.ptx.barriers import expect_bytes, shared_memory_base
from tritongemm.device.scheduler import Tile
from tritongemm.device.views import TmaView, coordinates, with_plane


class Box(NamedTuple):
    """What one TMA instruction loads."""

    descriptor: str  # the kernel's parameter, as PTX names it
    outer: int  # from the tile's corner
    depth: int
    start: int  # in shared memory, of the first stage
    pitch: int  # from stage to stage


@dataclasses.dataclass(frozen=True)
class Multicast:
    """All the boxes that fill one stage. `multicast_boxes.py` works them out."""

    a: tuple[Box, ...]
    b: tuple[Box, ...]
    total_bytes: int
    per_element: int  # values in an element of the descriptors


@gluon.constexpr_function
def _count(loads: Multicast, operand: str) -> int:
    return len(getattr(loads, operand))


@gluon.constexpr_function
def _field(loads: Multicast, operand: str, index: int, name: str) -> int | str:
    return getattr(getattr(loads, operand)[index], name)


@gluon.jit
def _load(
    view: TmaView, batch: gl.tuple, outer: gl.tensor, k: gl.tensor, stage: gl.tensor,
    full: gl.tensor, LOADS: gl.constexpr, OPERAND: gl.constexpr, PROGRAMS: gl.constexpr,
) -> None:  # fmt: skip
    for i in gl.static_range(_count(LOADS, OPERAND)):
        line = outer + _field(LOADS, OPERAND, i, "outer")
        depth = k // LOADS.per_element + _field(LOADS, OPERAND, i, "depth")
        offset = _field(LOADS, OPERAND, i, "start") + stage * _field(LOADS, OPERAND, i, "pitch")
        corner, target = (
            coordinates(view, batch, line, depth),
            shared_memory_base() + offset,
        )
        tma_load_multicast(_field(LOADS, OPERAND, i, "descriptor"), corner, target, full, PROGRAMS)


@gluon.jit
def load_stage_in_cluster(
    barriers: Barriers, stage: gl.tensor, a: TmaView, b: TmaView, tile: Tile, pair: gl.tuple,
    k: gl.tensor, TRAITS: gl.constexpr,
) -> None:  # fmt: skip
    LOADS: gl.constexpr = TRAITS.multicast
    SIZE: gl.constexpr = TRAITS.cluster
    full = barrier_at(barriers.full, stage)
    expect_bytes(full, LOADS.total_bytes)
    if k // TRAITS.block_k % SIZE == gl.program_id(0) % SIZE:
        _load(b, with_plane(tile.batch, pair[1]), tile.column, k, stage, full, LOADS, "b", SIZE)
    _load(a, with_plane(tile.batch, pair[0]), tile.row, k, stage, full, LOADS, "a", 1)
