"""Copies the block scales of float8 operands into each stage, by `cp.async`.

TMA would need them contiguous along M and N. These copies take any strides, and follow a gather.
Two spare warps issue them, or else the producer that gathers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tritongemm.device.epilogue.gating import rows_of_b
from tritongemm.device.indexing import gather_index
from tritongemm.device.mainloop_inputs import MainloopInputs, OperandInputs
from tritongemm.device.pipeline import advance
from tritongemm.device.ptx.async_copies import copy_words
from tritongemm.device.ptx.barriers import arrive_after_copies, wait_barrier
from tritongemm.device.ptx.pdl import pdl_wait
from tritongemm.device.scheduler import Schedule, Tile, first_work, next_work, tile_at
from tritongemm.device.views import batch_offset
from tritongemm.kernels.gemm.sm90_wgmma.pipeline import Pipeline, scales_address, stage_barriers

_NO_ROW = gl.constexpr(-1)


@gluon.jit
def _slots(SCALES: gl.constexpr) -> gl.tensor:
    WARPS: gl.constexpr = gl.num_warps()
    return gl.arange(0, max(32 * WARPS, SCALES.slots), gl.BlockedLayout([1], [32], [WARPS], [0]))


@gluon.jit
def _rows(operand: OperandInputs, rows: gl.tensor, count: gl.tensor) -> gl.tensor:
    rows, count = gather_index(operand.gather, rows, count)
    return gl.where(rows < count, (rows // operand.block_rows).to(gl.int32), _NO_ROW)


@gluon.jit
def scale_rows(inputs: MainloopInputs, tile: Tile, TRAITS: gl.constexpr) -> gl.tuple:
    """The row of a's scales, and of b's, for each of a stage's slots."""
    a, b = 0, 0
    if TRAITS.a_scales is not None:
        a = _rows(inputs.a, tile.row + _slots(TRAITS.a_scales) * TRAITS.a_scales.run, tile.m)
    if TRAITS.b_scales is not None:
        places = _slots(TRAITS.b_scales) * TRAITS.b_scales.run
        b = _rows(inputs.b, rows_of_b(tile, places, TRAITS.b.gate_run), tile.n)
    return a, b


@gluon.jit
def _copy(
    operand: OperandInputs, rows: gl.tensor, tile: Tile, k: gl.tensor, line: gl.tensor,
    SCALES: gl.constexpr,
) -> None:  # fmt: skip
    if operand.scale is not None:
        view, slots = operand.scale, _slots(SCALES)
        group = (k // operand.group_size).to(gl.int64)
        first = (
            view.base + batch_offset(tile.batch, view.batch_strides) + group * view.column_stride
        )
        targets, is_present = line + SCALES.offset + 4 * slots, (rows >= 0) & (k < tile.k_end)
        copy_words(targets, first, rows, 4 * view.row_stride, is_present, slots < SCALES.count)


@gluon.jit
def copy_scales(
    pipeline: Pipeline, stage: gl.tensor, inputs: MainloopInputs, rows: gl.tuple, tile: Tile,
    k: gl.tensor, TRAITS: gl.constexpr,
) -> None:  # fmt: skip
    """Starts the copies for the k-tile at `k`: one line for each of its promotions."""
    DEPTH: gl.constexpr = TRAITS.mma.promotion.depth
    for i in gl.static_range(TRAITS.block_k // DEPTH):
        line = scales_address(pipeline, stage, TRAITS) + i * TRAITS.mma.promotion.line_bytes
        _copy(inputs.a, rows[0], tile, k + i * DEPTH, line, TRAITS.a_scales)
        _copy(inputs.b, rows[1], tile, k + i * DEPTH, line, TRAITS.b_scales)


@gluon.jit
def run_scale_producer(
    pipeline: Pipeline, inputs: MainloopInputs, schedule: Schedule, TRAITS: gl.constexpr
) -> None:
    stage = 0
    phase = 1
    cursor = first_work(schedule, TRAITS.pdl)
    pdl_wait(TRAITS.pdl)
    while cursor.work < cursor.end_work:
        tile = tile_at(schedule, cursor)
        rows = scale_rows(inputs, tile, TRAITS)
        for k_tile in range(tile.k_tiles):
            wait_barrier(stage_barriers(pipeline, stage).empty, phase)
            k = tile.k + k_tile * TRAITS.block_k
            copy_scales(pipeline, stage, inputs, rows, tile, k, TRAITS)
            arrive_after_copies(stage_barriers(pipeline, stage).full)
            stage, phase = advance(stage, phase, pipeline.stages)
        cursor = next_work(schedule, cursor)
