"""Dequantizes weights into memory, for a GEMM that reuses each of them many times."""

import math
from collections.abc import Callable

import triton
import triton.language as tl

from tritongemm.core.hardware import Gpu
from tritongemm.core.layout import Layout
from tritongemm.core.problem import OperandTensors
from tritongemm.core.rounding import ceil_div
from tritongemm.device.indexing import Block
from tritongemm.device.loaders import load_strided, load_widened
from tritongemm.device.mainloop_inputs import OperandInputs
from tritongemm.device.ptx.pdl import pdl_launch_dependents, pdl_wait
from tritongemm.device.scheduler import locate_block
from tritongemm.device.subbyte.dequantize import dequantize_block
from tritongemm.device.subbyte.minifloats import values_of
from tritongemm.device.views import View, addresses, with_plane
from tritongemm.kernels.common.binding import bind_operand_inputs, bind_view, index_dtype
from tritongemm.runtime.launch import Launch
from tritongemm.runtime.recording import allocate

_BLOCK_N, _BLOCK_K = 64, 128


@triton.jit(do_not_specialize=("n", "k"))
def dequantize_weights(
    source: View, target: View, operand: OperandInputs, batch: tl.tuple, n: tl.tensor, k: tl.tensor,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, LOAD: tl.constexpr, INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """`target = (source - zero) * scale`, both `[N, K]`. A program takes one tile."""
    n, k = n.to(INDEX), k.to(INDEX)
    tile = locate_block(batch, n, k, BLOCK_N, BLOCK_K, tl.program_id(0))
    outer, depth = tile.row + tl.arange(0, BLOCK_N)[None, :], tl.arange(0, BLOCK_K)[:, None]
    block = Block(outer, depth, tile.column, n, k)
    pdl_wait(PDL)
    weights = values_of(LOAD(source, with_plane(tile.batch, 0), block), source)
    values = dequantize_block(weights, operand, tile.batch, block, target.base.dtype.element_ty)
    pdl_launch_dependents(PDL)
    pointers, mask = addresses(target, tile.batch, outer, tile.column + depth, n, k)
    tl.store(pointers, values, mask)


def prepare(
    gpu: Gpu, batch: tuple[int, ...], source: Layout, target: Layout
) -> Callable[[OperandTensors], OperandTensors]:
    batch, n, k = target.own_batch(batch), source.rows, source.columns
    programs = math.prod(batch) * ceil_div(n, _BLOCK_N) * ceil_div(k, _BLOCK_K)
    launch = Launch(
        dequantize_weights, gpu, programs, (bind_view(source), bind_view(target)),
        batch=batch, n=n, k=k, BLOCK_N=_BLOCK_N, BLOCK_K=_BLOCK_K,
        LOAD=load_widened if source.packing else load_strided,
        INDEX=index_dtype(n, k),
    )  # fmt: skip
    operand = bind_operand_inputs(source)
    lines = target if target.column_stride == 1 else target.transposed
    length = math.prod(batch) * lines.rows * lines.row_stride

    def run(b: OperandTensors) -> OperandTensors:
        copy = allocate(b.data, (length,), target.dtype)
        launch((b.data, copy), operand(b, None))
        return OperandTensors(copy)

    return run
