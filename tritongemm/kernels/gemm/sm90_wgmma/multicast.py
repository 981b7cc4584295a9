"""Two programs of the Hopper loop that share each load of B.

Their tiles lie one above the other. They take turns to fetch a step of B, which TMA multicasts to
both, so a stage is free only when the warps of both have read it.

Triton 3.6 has no multicast. So Triton compiles an ordinary program, `Launch` starts those in
clusters, and the ring's loads and barriers are inline asm.
"""

import dataclasses
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tritongemm.device.pipeline import Barriers, barrier_at
from tritongemm.device.ptx import scalar
from tritongemm.device.scheduler import Schedule, Tile
from tritongemm.device.views import TmaView, coordinates, with_plane


class Box(NamedTuple):
    """What one TMA instruction fetches."""

    descriptor: str  # the kernel's parameter, as PTX names it
    outer: int  # from the tile's corner
    depth: int
    start: int  # in shared memory, of the first stage
    pitch: int  # from stage to stage


@dataclasses.dataclass(frozen=True)
class Loads:
    """All that fill a stage."""

    a: tuple[Box, ...]
    b: tuple[Box, ...]
    total_bytes: int
    per_element: int  # values in an element of the descriptors


@gluon.constexpr_function
def _count(loads: Loads, operand: str) -> int:
    return len(getattr(loads, operand))


@gluon.constexpr_function
def _field(loads: Loads, operand: str, index: int, name: str) -> int | str:
    return getattr(getattr(loads, operand)[index], name)


@gluon.jit
def release(empty: gl.tensor, stage: gl.tensor, pred: gl.tensor, SIZE: gl.constexpr) -> None:
    """Each warp tells every program of the cluster."""
    scalar.arrive_in_cluster(barrier_at(empty, stage), gl.where(pred, SIZE, 0))


@gluon.jit
def _fetch(
    tiled: TmaView, batch: gl.tuple, outer: gl.tensor, k: gl.tensor, stage: gl.tensor,
    full: gl.tensor, LOADS: gl.constexpr, OPERAND: gl.constexpr, PROGRAMS: gl.constexpr,
) -> None:  # fmt: skip
    for i in gl.static_range(_count(LOADS, OPERAND)):
        line = outer + _field(LOADS, OPERAND, i, "outer")
        depth = k // LOADS.per_element + _field(LOADS, OPERAND, i, "depth")
        offset = _field(LOADS, OPERAND, i, "start") + stage * _field(LOADS, OPERAND, i, "pitch")
        corner, target = (
            coordinates(tiled, batch, line, depth),
            scalar.shared_memory_base() + offset,
        )
        scalar.tma_load(_field(LOADS, OPERAND, i, "descriptor"), corner, target, full, PROGRAMS)


@gluon.jit
def fill(
    barriers: Barriers, stage: gl.tensor, a: TmaView, b: TmaView, schedule: Schedule, tile: Tile,
    pair: gl.tuple, k: gl.tensor, LOADS: gl.constexpr,
) -> None:  # fmt: skip
    full = barrier_at(barriers.full, stage)
    scalar.expect_bytes(full, LOADS.total_bytes)
    SIZE: gl.constexpr = schedule.cluster
    if k // schedule.block_k % SIZE == gl.program_id(0) % SIZE:
        _fetch(b, with_plane(tile.batch, pair[1]), tile.column, k, stage, full, LOADS, "b", SIZE)
    _fetch(a, with_plane(tile.batch, pair[0]), tile.row, k, stage, full, LOADS, "a", 1)
