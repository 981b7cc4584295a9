"""The epilogue's packing by itself, at the widths that only the Gluon loops ask for."""

import pytest
import torch
import triton
import triton.language as tl

import tritongemm as tg
from tests.integers import draw
from tritongemm.core.layout import Layout
from tritongemm.core.packing import Packing
from tritongemm.device.epilogue.packed_io import store_packed
from tritongemm.device.scheduler import Tile
from tritongemm.formats.tensor import content_of
from tritongemm.kernels.common.binding import bind_view

ROWS, COLUMNS = tl.constexpr(16), tl.constexpr(256)


@triton.jit
def store_strip(values, out, column, m, n, WIDTH: tl.constexpr):
    rows, columns = tl.arange(0, ROWS)[:, None], column + tl.arange(0, WIDTH)[None, :]
    zero = tl.program_id(0)
    strip = tl.load(values + rows * COLUMNS + columns)
    store_packed(strip, out, Tile((zero,), zero, column, zero, m, n, zero, zero))


@pytest.mark.parametrize("dtype", [tg.int1, tg.uint2, tg.int5], ids=str)
@pytest.mark.parametrize(("column", "width"), [(32, 32), (0, 64), (64, 64), (128, 128)])
def test_a_subtile_fills_its_own_words_and_no_others(dtype, column, width):
    sizes = ROWS.value, COLUMNS.value
    values = draw(dtype, *sizes)
    whole = content_of(tg.pack(values, dtype))[0].view(ROWS.value, dtype.bits, -1)
    got, expected = torch.full_like(whole, 12345), torch.full_like(whole, 12345)
    own = slice(column // 32, (column + width) // 32)
    expected[..., own] = whole[..., own]

    out = bind_view(Layout.packed(Packing.of(dtype), (1,), *sizes))(got)
    store_strip[(1,)](values.int(), out, column, *sizes, width)
    assert torch.equal(got, expected)
