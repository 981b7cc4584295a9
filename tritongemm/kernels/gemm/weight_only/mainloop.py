"""The stages of the two weights loops, which compute `b @ a.T`.

An MMA's left operand has 16 or 64 rows and may come from registers, while its right one may have as
few as 8 columns. So the weights go on the left. A team of warps decodes its own rows of them.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import ampere, hopper

from tritongemm.device.epilogue.apply import (
    Output,
    DescriptorOrView,
    finish,
    prefetch_vectors,
    split_columns,
    store,
)
from tritongemm.device.loaders import allocate
from tritongemm.device.scheduler import Tile, part_at
from tritongemm.device.subbyte.dequantize_half2 import CHUNK, decode_chunk
from tritongemm.device.views import as_matrix, with_plane


class Stages(NamedTuple):
    a: gl.shared_memory_descriptor  # a block for each stage
    b: gl.shared_memory_descriptor  # for each stage, team and plane
    terms: gl.tuple  # any scale, then any zero: for each stage and team, [groups, rows of b]
    count: gl.constexpr
    teams: gl.constexpr
    format: gl.constexpr
    mma: gl.constexpr  # the accumulator's layout, which picks the instruction


@gluon.jit
def allocate_stages(
    A: gl.constexpr, B: gl.constexpr, FIRST_TERM: gl.constexpr, SECOND_TERM: gl.constexpr,
    COUNT: gl.constexpr, TEAMS: gl.constexpr, FORMAT: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    TERMS: gl.constexpr = FORMAT.has_alpha + FORMAT.zeroed
    terms = [allocate(COUNT * TEAMS, each) for each in (FIRST_TERM, SECOND_TERM)[:TERMS]]
    return allocate(COUNT, A), allocate(COUNT * TEAMS * FORMAT.planes, B), terms


@gluon.jit
def fill_stage(
    stages: Stages, stage: gl.tensor, a: DescriptorOrView, b: DescriptorOrView, terms: gl.tuple, tile: Tile,
    step: gl.tensor, FETCH: gl.constexpr, context: gl.tensor,
) -> None:  # fmt: skip
    """`FETCH(source, batch, corner, ends, block, context)` starts the copy of one block."""
    FORMAT: gl.constexpr = stages.format
    PLANES: gl.constexpr = FORMAT.planes
    BLOCK_K: gl.constexpr = stages.a.shape[3]
    ROWS: gl.constexpr = stages.b.shape[2]
    reached = tile.k // BLOCK_K + step
    k, k_end = reached * BLOCK_K, gl.minimum(tile.k_end, tile.k + tile.k_tiles * BLOCK_K)
    element, elements = reached * stages.b.shape[3], gl.cdiv(k_end, FORMAT.per_element)
    group, groups = 0, 1
    if FORMAT.group_size:
        group, groups = k // FORMAT.group_size, gl.cdiv(k_end, FORMAT.group_size)
    for team in gl.static_range(stages.teams):
        column, slot = tile.column + team * ROWS, stage * stages.teams + team
        for plane in gl.static_range(PLANES):
            batch, block = with_plane(tile.batch, plane), stages.b.index(slot * PLANES + plane)
            FETCH(b, batch, (column, element), (tile.n, elements), block, context)
        for i in gl.static_range(len(terms)):
            block = stages.epilogue[i].index(slot)
            FETCH(terms[i], tile.batch, (group, column), (groups, tile.n), block, context)
    FETCH(a, tile.batch, (tile.row, k), (tile.m, k_end), stages.a.index(stage), context)


@gluon.jit
def begin_tile(stages: Stages, out: Output, tile: Tile, TEAM: gl.constexpr) -> gl.tensor:
    """Gives a team's accumulator, which is transposed."""
    acc = gl.full([stages.b.shape[2], stages.a.shape[2]], 0, gl.float32, stages.mma)
    WARPS: gl.constexpr = stages.mma.warps_per_cta[0]
    lanes = gl.arange(0, 32 * WARPS, gl.BlockedLayout([1], [32], [WARPS], [0]))
    rows = tile.row + lanes * acc.shape[1] // lanes.numel
    columns = tile.column + TEAM * acc.shape[0] + lanes * acc.shape[0] // lanes.numel
    prefetch_vectors(out.epilogue, tile, rows, columns)
    return acc


@gluon.jit
def multiply_stage(
    acc: gl.tensor, stages: Stages, stage: gl.tensor, TEAM: gl.constexpr
) -> gl.tensor:
    """On return, the warp has read the stage."""
    PLANES: gl.constexpr = stages.format.planes
    slot, a = stage * stages.teams + TEAM, as_matrix(stages.a.index(stage), False)
    blocks: gl.tuple = ()
    for plane in gl.static_range(PLANES):
        blocks += (as_matrix(stages.b.index(slot * PLANES + plane), False),)
    terms = [as_matrix(term.index(slot), False) for term in stages.epilogue]
    CHUNKS: gl.constexpr = a.shape[1] // CHUNK
    for i in gl.static_range(CHUNKS):
        left = decode_chunk(blocks, terms, i, stages.format, a.dtype, stages.mma)
        right = a.slice(i * CHUNK, CHUNK, 1).permute((1, 0))
        if stages.mma.version[0] == 3:  # each chunk is decoded while the last one is multiplied
            acc = hopper.warpgroup_mma(left, right, acc, is_async=True)
            acc = hopper.warpgroup_mma_wait(1 if i < CHUNKS - 1 else 0, deps=(acc,))
        else:
            acc = ampere.mma_v2(left, right.load(gl.DotOperandLayout(1, stages.mma, 2)), acc)
    return acc


@gluon.jit
def write_tile(
    acc: gl.tensor, out: Output, tile: Tile, TEAM: gl.constexpr, LANES: gl.constexpr
) -> None:
    """With LANES, values pass through shared memory, so that each lane stores whole vectors."""
    strips = split_columns(acc, out.strip)
    for i in gl.static_range(len(strips)):
        strip = part_at(tile, i * out.strip, TEAM * acc.shape[0])
        values = finish(strips[i].permute(1, 0), out.epilogue, out.scalars, strip)
        if LANES is not None:
            values = gl.convert_layout(values, LANES)
        store(values, out.target, out.epilogue, strip)
