"""The main loop and the epilogue that both weight-only kernels share.

They swap A and B, and compute `b @ a.T`. An MMA's left operand has 16 or 64 rows and may come from
registers, while its right one may have as few as 8 columns. So the weights go on the left, where
they are dequantized in registers, and a few rows of activations waste little.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import ampere, hopper

from tritongemm.device.epilogue.apply import (
    Output,
    apply_epilogue,
    prefetch_epilogue,
    split_subtiles,
)
from tritongemm.device.epilogue.store import store_subtile
from tritongemm.device.loaders import allocate_buffers
from tritongemm.device.scheduler import Tile, part_at
from tritongemm.device.subbyte.dequantize_half2 import CHUNK, WeightFormat, dequantize_chunk
from tritongemm.device.traits import GemmTraits
from tritongemm.device.views import DescriptorOrView, as_matrix, with_plane
from tritongemm.kernels.common.tensor_map import Buffer


class WeightOnlyTraits(GemmTraits):
    format: WeightFormat
    a_buffer: Buffer
    b_buffer: Buffer  # for one consumer and one bit plane
    scale_buffer: Buffer | None
    zero_buffer: Buffer | None
    stages: int
    consumers: int  # sets of warps, each of which dequantizes its own rows of the weights
    mma_layout: gl.NVMMADistributedLayout  # the accumulator's, which picks the instruction
    subtile_m: int
    store_layout: gl.BlockedLayout | None  # if results change layout, to be stored in vectors
    sums_splits: bool = False  # a cluster sums the K splits
    # These are for the warp-specialised kernel.
    roles: int = 0
    stage_bytes: int = 0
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


@gluon.jit
def fill_stage(
    stages: Stages, stage: gl.tensor, a: DescriptorOrView, b: DescriptorOrView,
    scale_and_zero: gl.tuple, tile: Tile, k_tile: gl.tensor, COPY: gl.constexpr,
    context: gl.tensor, TRAITS: gl.constexpr,
) -> None:  # fmt: skip
    """Starts the copies of one k-tile: activations, weights, and their scales and zero points.

    `COPY(source, batch, corner, ends, block, context)` starts the copy of one block.
    """
    FORMAT: gl.constexpr = TRAITS.format
    PLANES: gl.constexpr = FORMAT.planes
    BLOCK_K: gl.constexpr = TRAITS.block_k
    ROWS: gl.constexpr = stages.b.shape[2]
    reached = tile.k // BLOCK_K + k_tile
    k, k_end = reached * BLOCK_K, gl.minimum(tile.k_end, tile.k + tile.k_tiles * BLOCK_K)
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
    COPY(a, tile.batch, (tile.row, k), (tile.m, k_end), stages.a.index(stage), context)


@gluon.jit
def begin_tile(out: Output, tile: Tile, CONSUMER: gl.constexpr, TRAITS: gl.constexpr) -> gl.tensor:
    """Prefetches the epilogue's inputs, and gives a consumer's accumulator, which is `[N, M]`."""
    ROWS: gl.constexpr = TRAITS.block_n // TRAITS.consumers
    acc = gl.full([ROWS, TRAITS.block_m], 0, gl.float32, TRAITS.mma_layout)
    WARPS: gl.constexpr = TRAITS.mma_layout.warps_per_cta[0]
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
    MMA: gl.constexpr = TRAITS.mma_layout
    slot, a = stage * TRAITS.consumers + CONSUMER, as_matrix(stages.a.index(stage), False)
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
