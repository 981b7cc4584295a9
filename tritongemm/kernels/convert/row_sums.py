"""Sums each packed row, and clears whatever an epilogue left past the row's end."""

import math
from collections.abc import Callable

import torch
import triton
import triton.language as tl

from tritongemm.core.hardware import Gpu
from tritongemm.core.layout import Layout
from tritongemm.core.rounding import ceil_div, next_power_of_2
from tritongemm.device.ptx.pdl import pdl_launch_dependents, pdl_wait
from tritongemm.device.ptx.scalar import count_ones
from tritongemm.device.scheduler import locate_block
from tritongemm.device.subbyte.bits import low_bits
from tritongemm.device.views import View, addresses, with_plane
from tritongemm.kernels.common.binding import bind_view, index_dtype
from tritongemm.runtime.launch import Launch


@triton.jit
def _present(words: tl.tensor, n: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    """The bits of each word that stand for values."""
    if PACKING.order == "planes":
        return low_bits(n - 32 * words)
    else:
        rest = tl.minimum(tl.maximum(n - words // 4 * 32 - words % 4 * 4, 0), 32)
        return low_bits(8 * rest) & 0x0F0F0F0F | (low_bits(8 * (rest - 16)) & 0x0F0F0F0F) << 4


@triton.jit
def _sum_nibbles(words: tl.tensor, SIGNED: tl.constexpr) -> tl.tensor:
    total = ((words & 0x0F0F0F0F) + (words >> 4 & 0x0F0F0F0F)) * 0x01010101 >> 24 & 0xFF
    if SIGNED:
        total -= 16 * count_ones(words >> 3 & 0x11111111)
    return total


@triton.jit(do_not_specialize=("m", "n"))
def row_sums(
    packed: View, sums: View, batch: tl.tuple, m: tl.tensor, n: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_WORDS: tl.constexpr, INDEX: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes whole rows of bit planes or nibbles, and stores their sums as int32."""
    PACKING: tl.constexpr = packed.packing
    PLANES: tl.constexpr = PACKING.planes
    m, n = m.to(INDEX), n.to(INDEX)
    tile = locate_block(batch, m, 1, BLOCK_M, 1, tl.program_id(0))
    rows = tile.row + tl.arange(0, BLOCK_M)[:, None]
    count = tl.cdiv(n, PACKING.per_word)

    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    totals = tl.zeros((BLOCK_M, BLOCK_WORDS), tl.int32)
    for start in range(0, count, BLOCK_WORDS):
        columns = start + tl.arange(0, BLOCK_WORDS)[None, :]
        present = _present(columns, n, PACKING)
        for plane in tl.static_range(PLANES):
            pointers, mask = addresses(
                packed, with_plane(tile.batch, plane), rows, columns, m, count
            )
            words = tl.load(pointers, mask, other=0) & present
            tl.store(pointers, words, mask & (present != -1))
            if PACKING.order == "planes":
                totals += count_ones(words) << plane
            else:
                totals += _sum_nibbles(words, PACKING.dtype.signed)

    total = tl.sum(totals, 1, keep_dims=True)
    if PACKING.order == "planes":
        total = PACKING.dtype.min * n.to(tl.int32) + PACKING.dtype.step * total
    pointers, mask = addresses(sums, tile.batch, rows, rows, m, m)
    tl.store(pointers, total, mask)


def prepare(
    gpu: Gpu, batch: tuple[int, ...], packed: Layout
) -> Callable[[tuple[torch.Tensor, torch.Tensor]], None]:
    """Gives a function of the packed rows and their sums."""
    block_words = max(4, min(1024, next_power_of_2(packed.stored.columns)))
    block_m = min(1024 // block_words, 128)
    binders = bind_view(packed), bind_view(packed.sums(batch), broadcast=True)
    return Launch(
        row_sums, gpu, math.prod(batch) * ceil_div(packed.rows, block_m), binders,
        batch=batch, m=packed.rows, n=packed.columns, BLOCK_M=block_m, BLOCK_WORDS=block_words,
        INDEX=index_dtype(packed.rows, packed.columns),
    )  # fmt: skip
