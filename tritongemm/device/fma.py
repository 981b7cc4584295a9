"""IEEE float32 on the FMA units, as an outer product for each step along K.

A thread's part of the accumulator is blocks of 4x4. Both operands are MN-major in shared memory, so
each side of a block is one 16-byte load, and a warp's loads have no bank conflicts.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

WARP_SHAPE = (16, 32)  # of the accumulator, with one block in each lane


def accumulator_layout(warps_m: int, warps_n: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([4, 4], [4, 8], [warps_m, warps_n], [1, 0])


@gluon.constexpr_function
def _transposed(layout: gl.BlockedLayout) -> gl.BlockedLayout:
    fields = layout.size_per_thread, layout.threads_per_warp, layout.warps_per_cta, layout.order
    return gl.BlockedLayout(*(field[::-1] for field in fields))


@gluon.jit
def load_columns(
    a_tile: gl.shared_memory_descriptor, b_tile: gl.shared_memory_descriptor, INDEX: gl.constexpr,
    TRAITS: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Both operands at this step along K, ready to broadcast to the accumulator."""
    a = a_tile.slice(INDEX, 1, 1).load(TRAITS.layout)
    b = b_tile.slice(INDEX, 1, 1).load(_transposed(TRAITS.layout)).permute(1, 0)
    return a, gl.convert_layout(b, TRAITS.layout, assert_trivial=True)


@gluon.jit
def outer_product(a: gl.tensor, b: gl.tensor, acc: gl.tensor, TYPES: gl.constexpr) -> gl.tensor:
    return gl.fma(a, b, acc)
