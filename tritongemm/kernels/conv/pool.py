"""Pooling that the epilogue cannot fuse, because its windows overlap or span tiles."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from tritongemm.core.conv_geometry import ConvGeometry
from tritongemm.core.hardware import Gpu
from tritongemm.core.layout import Layout
from tritongemm.core.problem import Problem
from tritongemm.core.rounding import ceil_div
from tritongemm.device.epilogue.apply import Epilogue, make_scalars
from tritongemm.device.epilogue.casts import divide
from tritongemm.device.epilogue.packed_io import PACKED_SUBTILE_N, load_values
from tritongemm.device.epilogue.store import apply_epilogue_and_store
from tritongemm.device.im2col import Im2col, larger, pixel_at
from tritongemm.device.ptx.pdl import pdl_launch_dependents, pdl_wait
from tritongemm.device.scheduler import locate_block, resized
from tritongemm.device.views import View
from tritongemm.kernels.common.binding import NO_TENSORS, bind_im2col, bind_view
from tritongemm.kernels.common.epilogue import bind_epilogue
from tritongemm.runtime.launch import Launch


@triton.jit(do_not_specialize=("m", "n"))
def pool(
    source: View, out: View, epilogue: Epilogue, im2col: Im2col, m: tl.tensor, n: tl.tensor,
    KIND: tl.constexpr, BLOCK_M: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Max or average pooling of `[pixels, channels]`, which may be packed. A program takes one
    tile.
    """
    TAPS: tl.constexpr = im2col.filter_height * im2col.filter_width
    DTYPE: tl.constexpr = epilogue.traits.dtype
    LEAST: tl.constexpr = float("-inf") if DTYPE.is_floating() else DTYPE.get_int_min_value()
    START: tl.constexpr = 0 if KIND == "avg" else LEAST
    tile = locate_block((1,), m, n, BLOCK_M, PACKED_SUBTILE_N, tl.program_id(0))
    rows = tile.row + tl.arange(0, BLOCK_M)[:, None]
    total = tl.full((BLOCK_M, PACKED_SUBTILE_N), START, DTYPE)

    pdl_wait(PDL)
    for tap in range(TAPS):
        pixel, count = pixel_at(im2col, rows, tap)
        values = load_values(source, resized(tile, 0, tile.column, count, n), pixel, total)
        values = tl.where(pixel < count, values.to(DTYPE), START)
        total = total + values if KIND == "avg" else larger(total, values)
    pdl_launch_dependents(PDL)
    if KIND == "avg":
        total = divide(total, tl.full((), TAPS, DTYPE))
    apply_epilogue_and_store(total, out, epilogue, make_scalars(1.0, 1.0), tile, PACKED_SUBTILE_N)


def prepare(
    gpu: Gpu, conv: ConvGeometry, kind: str, source: Layout, out: Layout
) -> Callable[[torch.Tensor, torch.Tensor], None]:
    """Gives a function of the images and the result."""
    wide = torch.float32 if source.dtype.is_floating_point else torch.int32
    cast = Problem(gpu, (1,), out, out, out, "ieee", torch.promote_types(source.dtype, wide))
    block_m = 128 if source.packing else 16  # a thread takes a packed row, or a vector
    programs = ceil_div(out.rows, block_m) * ceil_div(out.columns, PACKED_SUBTILE_N.value)
    launch = Launch(
        pool, gpu, programs, (bind_view(source), bind_view(out)),
        epilogue=bind_epilogue(cast)(NO_TENSORS), im2col=bind_im2col(conv),
        m=out.rows, n=out.columns, KIND=kind, BLOCK_M=block_m,
    )  # fmt: skip
    return lambda images, result: launch((images, result))
