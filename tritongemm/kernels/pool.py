"""Pools that no epilogue can hold, since their windows overlap or span tiles."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from tritongemm.device.casts import divide
from tritongemm.device.epilogue import Epilogue, finish_and_store, make_scalars
from tritongemm.device.ptx import admit_next_kernel, await_previous_kernel
from tritongemm.device.scheduler import locate_block, resized
from tritongemm.device.views import View
from tritongemm.device.windows import Window, larger, pixel_at
from tritongemm.device.words import PACKED_STRIP, load_values
from tritongemm.hardware import Gpu
from tritongemm.kernels.binding import bind_epilogue, bind_view, window_of
from tritongemm.launch import Launch
from tritongemm.layout import Layout
from tritongemm.problem import Arguments, Problem
from tritongemm.rounding import ceil_div
from tritongemm.sliding import Sliding


@triton.jit(do_not_specialize=("m", "n"))
def pool(
    source: View, out: View, epilogue: Epilogue, window: Window, m: tl.tensor, n: tl.tensor,
    KIND: tl.constexpr, BLOCK_M: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    TAPS: tl.constexpr = window.filter_height * window.filter_width
    DTYPE: tl.constexpr = epilogue.dtype
    LEAST: tl.constexpr = float("-inf") if DTYPE.is_floating() else DTYPE.get_int_min_value()
    START: tl.constexpr = 0 if KIND == "avg" else LEAST
    tile = locate_block((1,), m, n, BLOCK_M, PACKED_STRIP, tl.program_id(0))
    rows = tile.row + tl.arange(0, BLOCK_M)[:, None]
    total = tl.full((BLOCK_M, PACKED_STRIP), START, DTYPE)

    await_previous_kernel(OVERLAP)
    for tap in range(TAPS):
        pixel, count = pixel_at(window, rows, tap)
        values = load_values(source, resized(tile, 0, tile.column, count, n), pixel, total)
        values = tl.where(pixel < count, values.to(DTYPE), START)
        total = total + values if KIND == "avg" else larger(total, values)
    admit_next_kernel(OVERLAP)
    if KIND == "avg":
        total = divide(total, tl.full((), TAPS, DTYPE))
    finish_and_store(total, out, epilogue, make_scalars(1.0, 1.0), tile, PACKED_STRIP)


def prepare(
    gpu: Gpu, sliding: Sliding, kind: str, source: Layout, out: Layout
) -> Callable[[torch.Tensor, torch.Tensor], None]:
    """Gives a function of the images and the result."""
    wide = torch.float32 if source.dtype.is_floating_point else torch.int32
    cast = Problem(gpu, (1,), out, out, out, "ieee", torch.promote_types(source.dtype, wide))
    block_m = 128 if source.packing else 16  # a thread takes a packed row, or a vector
    programs = ceil_div(out.rows, block_m) * ceil_div(out.columns, PACKED_STRIP.value)
    fixed = (window_of(sliding), out.rows, out.columns, kind, block_m)
    launch = Launch(pool, gpu, programs, (bind_view(source), bind_view(out)), *fixed, num_warps=4)
    epilogue = bind_epilogue(cast)
    return lambda images, result: launch(
        (images, result), epilogue(Arguments(images, images, result))
    )
