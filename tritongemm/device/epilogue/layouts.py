"""Changes of a subtile's layout within each warp, by shuffles and with no shared memory."""

import triton
import triton.language as tl
from triton.experimental.gluon import language as gl

from tritongemm.device.views import has_layout


@triton.constexpr_function
def _exchanged(
    layout: gl.DistributedLinearLayout, wanted: list[int], given: list[int] | None
) -> gl.DistributedLinearLayout:
    registers, lanes = ([list(x) for x in each] for each in (layout.reg_bases, layout.lane_bases))
    wanted, given = list(wanted), list(given or registers[-1])
    if wanted in lanes and given in registers:
        lanes[lanes.index(wanted)] = given
        registers = sorted([wanted if x == given else x for x in registers])
    return gl.DistributedLinearLayout(registers, lanes, layout.warp_bases, [], layout.shape)


@triton.jit
def exchange(values: tl.tensor, WANTED: tl.constexpr, GIVEN: tl.constexpr) -> tl.tensor:
    """Moves the basis WANTED from the lanes into the registers, and GIVEN the other way.

    That takes a shuffle for every two registers. Without GIVEN, any will do. In plain Triton it
    does nothing, since the compiler picks the layouts there.
    """
    if has_layout(values.type):
        LINEAR: tl.constexpr = gl.to_linear_layout(values.type.layout, values.shape)
        return gl.convert_layout(values, _exchanged(LINEAR, WANTED, GIVEN))
    else:
        return values


@triton.jit
def in_whole_sectors(values: tl.tensor) -> tl.tensor:
    """An MMA's lane has two neighbouring columns, so in 16 bits four lanes fill half a sector.

    This gives it four.
    """
    return exchange(values, [0, 2], [0, 8])


@triton.jit
def in_layout_of(values: tl.tensor, like: tl.tensor) -> tl.tensor:
    """For layouts that are equal, but that Gluon has under two names."""
    if has_layout(values.type):
        return gl.convert_layout(values, like.type.layout)
    else:
        return values
