"""The main loop and the epilogue that both weight-only kernels share.

They swap A and B, and compute `b @ a.T`. An MMA's left operand has 16 or 64 rows and may come from
registers, while its right one may have as few as 8 columns. So the weights go on the left, where
they are dequantized in registers, and a few rows of activations waste little.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import ampere, hopper

from tritongemm.core.hardware import WARP_THREADS
from tritongemm.core.layout import VECTOR_BYTES
from tritongemm.device.epilogue.apply import (
    Output,
    apply_epilogue,
    prefetch_epilogue,
    split_subtiles,
)
from tritongemm.device.epilogue.store import store_subtile
from tritongemm.device.indexing import Block, Index, block_at, first_block
from tritongemm.device.loaders import allocate_buffers, copy_strided
from tritongemm.device.scheduler import Tile, part_at
from tritongemm.device.subbyte.dequantize_half2 import CHUNK, WeightFormat, dequantize_chunk
from tritongemm.device.traits import GemmTraits
from tritongemm.device.views import DescriptorOrView, View, as_matrix, with_plane
from tritongemm.kernels.common.tensor_map import Buffer


class WeightOnlyTraits(GemmTraits):
    format: WeightFormat
    a_buffer: Buffer
    b_buffer: Buffer  # for one consumer and one bit plane
    scale_buffer: Buffer | None
    zero_buffer: Buffer | None
    stages: int
    consumers: int  # sets of warps, each of which dequantizes its own rows of the weights
    warps: int  # of each
    uses_wgmma: bool
    lanes_in_a_row: int  # of a, where threads copy it
    subtile_m: int
    store_layout: gl.BlockedLayout | None  # if results change layout, to be stored in vectors
    sums_splits: bool = False  # a cluster sums the K splits
    # These are for the warp-specialised kernel.
    roles: int = 0
    halvings: int = 0  # that a group's last tile may have
    producer_arrivals: int = 0
    gathers: bool = False  # the producer copies a by `cp.async`
    tma_bytes: int = 0  # of a stage
    worker_warps: tuple[int, ...] = ()
    worker_registers: tuple[int, ...] = ()


class Stages(NamedTuple):
    a: gl.shared_memory_descriptor  # a block for each stage
    b: gl.shared_memory_descriptor  # for each stage, consumer and plane
    scale_and_zero: gl.tuple  # those that exist: for each stage and consumer, [groups, rows of b]


@gluon.jit
def allocate_stages(TRAITS: gl.constexpr) -> Stages:
    COUNT: gl.constexpr = TRAITS.stages * TRAITS.consumers
    FIRST: gl.constexpr = 1 - TRAITS.format.has_scale
    END: gl.constexpr = 1 + TRAITS.format.has_zero
    scale_and_zero = [
        allocate_buffers(COUNT, buffer)
        for buffer in (TRAITS.scale_buffer, TRAITS.zero_buffer)[FIRST:END]
    ]
    a = allocate_buffers(TRAITS.stages, TRAITS.a_buffer)
    return Stages(
        a, allocate_buffers(COUNT * TRAITS.format.planes, TRAITS.b_buffer), scale_and_zero
    )


@gluon.constexpr_function
def copy_layout(length: int, bits: int, warps: int, most_lanes: int) -> gl.BlockedLayout:
    run = 8 * VECTOR_BYTES // bits
    lanes = min(most_lanes, length // run)
    return gl.BlockedLayout([1, run], [WARP_THREADS // lanes, lanes], [warps, 1], [1, 0])


@gluon.jit
def _end_of_split(tile: Tile, TRAITS: gl.constexpr) -> gl.tensor:
    return gl.minimum(tile.k_end, tile.k + tile.k_tiles * TRAITS.block_k)


@gluon.jit
def rows_of_a(gather: Index | None, tile: Tile, ROWS: gl.constexpr, TRAITS: gl.constexpr) -> Block:
    """The coordinates for `copy_activations`. Each index is read once, for all k-tiles."""
    LANES: gl.constexpr = copy_layout(TRAITS.block_k, 16, gl.num_warps(), TRAITS.lanes_in_a_row)
    rows = tile.row + gl.arange(0, ROWS, gl.SliceLayout(1, LANES))[:, None]
    depth = gl.arange(0, TRAITS.block_k, gl.SliceLayout(0, LANES))[None, :]
    return first_block(gather, rows, depth, tile.m, _end_of_split(tile, TRAITS))


@gluon.jit
def _rows_in_stage(
    stages: Stages, stage: gl.tensor, ROWS: gl.constexpr
) -> gl.shared_memory_descriptor:
    a = as_matrix(stages.a.index(stage), False)
    return a if a.shape[0] == ROWS else a.slice(0, ROWS, 0)


@gluon.jit
def copy_activations(
    stages: Stages, stage: gl.tensor, a: View, gather: Index | None, rows: Block, tile: Tile,
    k_tile: gl.tensor, TRAITS: gl.constexpr,
) -> None:  # fmt: skip
    block = block_at(gather, rows, (tile.k // TRAITS.block_k + k_tile) * TRAITS.block_k)
    copy_strided(a, tile.batch, block, _rows_in_stage(stages, stage, rows.outer.shape[0]))


@gluon.jit
def copy_weights(
    stages: Stages, stage: gl.tensor, b: DescriptorOrView, scale_and_zero: gl.tuple, tile: Tile,
    k_tile: gl.tensor, COPY: gl.constexpr, context: gl.tensor, TRAITS: gl.constexpr,
) -> None:  # fmt: skip
    """Starts the copies of one k-tile of the weights, and of their scales and zero points.

    `COPY(source, batch, corner, ends, block, context)` starts the copy of one block.
    """
    FORMAT: gl.constexpr = TRAITS.format
    PLANES: gl.constexpr = FORMAT.planes
    BLOCK_K: gl.constexpr = TRAITS.block_k
    ROWS: gl.constexpr = stages.b.shape[2]
    reached = tile.k // BLOCK_K + k_tile
    k, k_end = reached * BLOCK_K, _end_of_split(tile, TRAITS)
    element, elements = reached * stages.b.shape[3], gl.cdiv(k_end, FORMAT.per_element)
    group, groups = 0, 1
    if FORMAT.group_size:
        group, groups = k // FORMAT.group_size, gl.cdiv(k_end, FORMAT.group_size)
    for consumer in gl.static_range(TRAITS.consumers):
        column, slot = tile.column + consumer * ROWS, stage * TRAITS.consumers + consumer
        for plane in gl.static_range(PLANES):
            batch, block = with_plane(tile.batch, plane), stages.b.index(slot * PLANES + plane)
            COPY(b, batch, (column, element), (tile.n, elements), block, context)
        for i in gl.static_range(len(scale_and_zero)):
            block = stages.scale_and_zero[i].index(slot)
            COPY(scale_and_zero[i], tile.batch, (group, column), (groups, tile.n), block, context)


@gluon.constexpr_function
def _mma_layout(uses_wgmma: bool, warps: int, rows: int) -> gl.NVMMADistributedLayout:
    """The accumulator's, which picks the instruction."""
    version, shape = ([3, 0], [16, rows, 16]) if uses_wgmma else ([2, 0], [16, 8])
    return gl.NVMMADistributedLayout(version, [warps, 1], shape)


@gluon.jit
def begin_tile(
    out: Output, tile: Tile, ROWS: gl.constexpr, CONSUMER: gl.constexpr, TRAITS: gl.constexpr
) -> gl.tensor:
    """Prefetches the epilogue's inputs, and gives a consumer's accumulator, which is `[N, M]`."""
    WARPS: gl.constexpr = TRAITS.warps
    MMA: gl.constexpr = _mma_layout(TRAITS.uses_wgmma, WARPS, ROWS)
    acc = gl.full([TRAITS.block_n // TRAITS.consumers, ROWS], 0, gl.float32, MMA)
    lanes = gl.arange(0, 32 * WARPS, gl.BlockedLayout([1], [32], [WARPS], [0]))
    rows = tile.row + lanes * acc.shape[1] // lanes.numel
    columns = tile.column + CONSUMER * acc.shape[0] + lanes * acc.shape[0] // lanes.numel
    prefetch_epilogue(out.epilogue, tile, rows, columns)
    return acc


@gluon.jit
def multiply_stage(
    acc: gl.tensor, stages: Stages, stage: gl.tensor, CONSUMER: gl.constexpr, TRAITS: gl.constexpr
) -> gl.tensor:
    """Dequantizes and multiplies one k-tile. On return, the warp has read the stage."""
    PLANES: gl.constexpr = TRAITS.format.planes
    MMA: gl.constexpr = acc.type.layout
    slot, a = stage * TRAITS.consumers + CONSUMER, _rows_in_stage(stages, stage, acc.shape[1])
    blocks: gl.tuple = ()
    for plane in gl.static_range(PLANES):
        blocks += (as_matrix(stages.b.index(slot * PLANES + plane), False),)
    scale_and_zero = [as_matrix(each.index(slot), False) for each in stages.scale_and_zero]
    CHUNKS: gl.constexpr = a.shape[1] // CHUNK
    for i in gl.static_range(CHUNKS):
        left = dequantize_chunk(blocks, scale_and_zero, i, TRAITS.format, a.dtype, MMA)
        right = a.slice(i * CHUNK, CHUNK, 1).permute((1, 0))
        if MMA.version[0] == 3:  # each chunk is dequantized while the last one is multiplied
            acc = hopper.warpgroup_mma(left, right, acc, is_async=True)
            acc = hopper.warpgroup_mma_wait(1 if i < CHUNKS - 1 else 0, deps=(acc,))
        else:
            acc = ampere.mma_v2(left, right.load(gl.DotOperandLayout(1, MMA, 2)), acc)
    return acc


@gluon.jit
def store_tile(
    acc: gl.tensor, out: Output, tile: Tile, CONSUMER: gl.constexpr, TRAITS: gl.constexpr
) -> None:
    """Transposes each subtile back, runs the epilogue on it, and stores it."""
    subtiles = split_subtiles(acc, TRAITS.subtile_m)
    for i in gl.static_range(len(subtiles)):
        part = part_at(tile, i * TRAITS.subtile_m, CONSUMER * acc.shape[0])
        values = apply_epilogue(subtiles[i].permute(1, 0), out.epilogue, out.scalars, part)
        if TRAITS.store_layout is not None:
            values = gl.convert_layout(values, TRAITS.store_layout)
        store_subtile(values, out.target, out.epilogue, part)
