"""The producers' TMA loads, with multicast between the programs of a cluster.

The programs in a column of the cluster share b, and those in a row share a. They take turns to load
a k-tile for all of them.

TMA is much slower to fill rows past a matrix's edge with zeros than to load them, and one slow
program delays the whole GEMM. So a tile at the edge loads only the rows that exist. The others keep
old values, which reach only results that are never stored.

Triton 3.6 has no multicast. So Triton compiles an ordinary program, `Launch` starts those in
clusters, and the loads are inline asm.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tritongemm.device.ptx.async_copies import EVICT_FIRST, EVICT_NORMAL, tma_load
from tritongemm.device.ptx.barriers import expect_bytes
from tritongemm.device.scheduler import Schedule, Tile, place_in_cluster
from tritongemm.device.views import MatrixStrides, batch_offset, with_plane
from tritongemm.kernels.gemm.sm90_wgmma.pipeline import (
    Pipeline,
    Stages,
    TileSizes,
    cluster_of,
    stage_address,
    stage_barriers,
)


class Source(NamedTuple):
    """The rows of one operand that a tile needs, and the programs that need them too."""

    stages: Stages
    matrix: gl.tensor
    first_row: gl.tensor
    half: gl.tensor  # of b's rows
    rows: gl.tensor
    side: gl.tensor  # of the tile, which is more than `rows` at the edge
    sharers: gl.tensor  # their count
    mask: gl.tensor  # and their ranks in the cluster
    turn: gl.tensor  # this program's place among them
    policy: gl.tensor  # for L2


@gluon.jit
def _matrix(strides: gl.tuple, tile: Tile, plane: gl.tensor) -> gl.tensor:
    return batch_offset(with_plane(tile.batch, plane), strides).to(gl.int32)


@gluon.jit
def _count_rows(remaining: gl.tensor, side: gl.tensor, OPERAND: gl.constexpr) -> gl.tensor:
    if not OPERAND.stops_at_edge:
        return side
    else:
        STEP: gl.constexpr = max(2 * OPERAND.gate_run, OPERAND.line_length * OPERAND.transposed, 1)
        return gl.minimum(side, (gl.maximum(remaining, 0) + (STEP - 1)) & -STEP)


@gluon.jit
def source_of(
    pipeline: Pipeline, schedule: Schedule, strides: MatrixStrides, sizes: TileSizes, tile: Tile,
    pair: gl.tuple, IS_B: gl.constexpr, TRAITS: gl.constexpr,
) -> Source:  # fmt: skip
    """The source of a, or of b, for this pair of bit planes."""
    height, width = 1 << sizes.log_cluster_m, 1 << sizes.log_cluster_n
    down, across, _ = place_in_cluster(cluster_of(sizes))
    if IS_B:
        return Source(
            stages=pipeline.b, matrix=_matrix(strides.b, tile, pair[1]), first_row=tile.column,
            half=tile.n // 2, rows=_count_rows(tile.n - tile.column, schedule.block_n, TRAITS.b),
            side=schedule.block_n, sharers=height,
            mask=((1 << height) - 1) << (pipeline.first_program + across * height), turn=down,
            policy=gl.where(sizes.streams_b != 0, EVICT_FIRST, EVICT_NORMAL),
        )  # fmt: skip
    else:
        return Source(
            stages=pipeline.a, matrix=_matrix(strides.a, tile, pair[0]), first_row=tile.row,
            half=0, rows=_count_rows(tile.m - tile.row, schedule.block_m, TRAITS.a),
            side=schedule.block_m, sharers=width,
            mask=sizes.first_row << (pipeline.first_program + down), turn=across,
            policy=EVICT_NORMAL,
        )  # fmt: skip


@gluon.jit
def _load_boxes(
    source: Source, stage: gl.tensor, full: gl.tensor, k: gl.tensor, MULTICAST: gl.constexpr,
    OPERAND: gl.constexpr, TRAITS: gl.constexpr,
) -> None:  # fmt: skip
    for index in gl.static_range(TRAITS.slices):
        depth = k // TRAITS.per_element + index * TRAITS.slice_k
        start = stage_address(source.stages, stage, TRAITS) + index * source.stages.pitch
        if OPERAND.gate_run:
            for row in range(0, source.rows, 2 * OPERAND.gate_run):
                for side in gl.static_range(2):
                    line = (source.first_row + row) // 2 + side * source.half
                    place = (depth, line) if OPERAND.transposed else (line, depth)
                    tma_load(
                        OPERAND.descriptors, 0, (source.matrix, place[0], place[1]),
                        start + (row + side * OPERAND.gate_run) * TRAITS.slice_bytes, full,
                        source.policy, source.mask, MULTICAST,
                    )  # fmt: skip
        elif OPERAND.transposed:  # a box is one swizzle wide
            for row in range(0, source.rows, OPERAND.line_length):
                tma_load(
                    OPERAND.descriptors, 0, (source.matrix, depth, source.first_row + row),
                    start + row * TRAITS.slice_bytes, full, source.policy, source.mask, MULTICAST,
                )  # fmt: skip
        else:
            for box in gl.static_range(OPERAND.boxes):
                first = box * source.side // OPERAND.boxes
                if first < source.rows:
                    tma_load(
                        OPERAND.descriptors, source.rows - first < source.side // OPERAND.boxes,
                        (source.matrix, source.first_row + first, depth),
                        start + first * TRAITS.slice_bytes, full, source.policy, source.mask,
                        MULTICAST,
                    )  # fmt: skip


@gluon.jit
def load_stage(
    pipeline: Pipeline, stage: gl.tensor, source: Source, k: gl.tensor, OPERAND: gl.constexpr,
    TRAITS: gl.constexpr,
) -> None:  # fmt: skip
    """One warp starts the loads of one operand's k-tile, if it is this program's turn."""
    full = stage_barriers(pipeline, stage).full
    expect_bytes(full, source.rows * (TRAITS.slices * TRAITS.slice_bytes))
    if source.sharers == 1:
        _load_boxes(source, stage, full, k, False, OPERAND, TRAITS)
    elif (k // TRAITS.block_k) & (source.sharers - 1) == source.turn:
        _load_boxes(source, stage, full, k, True, OPERAND, TRAITS)
