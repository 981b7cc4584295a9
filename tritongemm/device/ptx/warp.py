"""Scans across a warp, on scalars that differ from lane to lane.

Triton takes a scalar to be the same in all threads, but keeps one in each. With these, a scheduler
can use a warp's lanes under any layout and in any warp role. They take int32 and all 32 lanes.
"""

import triton
import triton.language as tl


@triton.jit
def lane_id() -> tl.tensor:
    return tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], tl.int32, True, 1)


@triton.jit
def load_in_each_lane(pointer: tl.tensor) -> tl.tensor:
    """An int32 or int64, as int64."""
    BITS: tl.constexpr = pointer.dtype.element_ty.primitive_bitwidth
    TEXT: tl.constexpr = f"ld.global.s{BITS} $0, [$1];"
    return tl.inline_asm_elementwise(TEXT, "=l,l", [pointer], tl.int64, False, 1)


@triton.jit
def _shuffle(
    KIND: tl.constexpr, value: tl.tensor, lane: tl.tensor, LAST: tl.constexpr
) -> tl.tensor:
    TEXT: tl.constexpr = f"shfl.sync.{KIND}.b32 $0, $1, $2, {LAST}, 0xffffffff;"
    return tl.inline_asm_elementwise(
        TEXT, "=r,r,r", [value, tl.cast(lane, tl.int32)], tl.int32, False, 1
    )


@triton.jit
def from_lane(value: tl.tensor, lane: tl.tensor) -> tl.tensor:
    return _shuffle("idx", value, lane, 31)


@triton.jit
def from_below(value: tl.tensor, DISTANCE: tl.constexpr, otherwise: tl.tensor) -> tl.tensor:
    return tl.where(lane_id() >= DISTANCE, _shuffle("up", value, DISTANCE, 0), otherwise)


@triton.jit
def running_maximum(value: tl.tensor) -> tl.tensor:
    for step in tl.static_range(5):
        value = tl.maximum(value, _shuffle("up", value, 1 << step, 0))
    return value


@triton.jit
def running_sum(value: tl.tensor) -> tl.tensor:
    for step in tl.static_range(5):
        value += from_below(value, 1 << step, 0)
    return value


@triton.jit
def first_lane(holds: tl.tensor) -> tl.tensor:
    """The lowest in which this holds, or 32."""
    return tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.u32 p, $1, 0; vote.sync.ballot.b32 $0, p, 0xffffffff; "
        "brev.b32 $0, $0; clz.b32 $0, $0; }",
        "=r,r", [holds.to(tl.int32)], tl.int32, False, 1,
    )  # fmt: skip
