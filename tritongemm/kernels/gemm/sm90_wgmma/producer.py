"""The Hopper loop's ring of stages in shared memory: how one is filled, and how it is multiplied.

Gluon issues the instructions that it knows. Triton's shapes are powers of two, so a tile of another
width is two panels side by side, each with its own blocks of B and its own accumulator.

Inline asm issues the rest, and needs addresses that Gluon does not give. So then the ring is a
single allocation, the largest, which Triton places first. Each stage is a stack of equal blocks:
B's rows, then A's.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tritongemm.core.rounding import floor_power_of_2
from tritongemm.device.epilogue.apply import DescriptorOrView
from tritongemm.device.gluon_compat import barrier
from tritongemm.device.indexing import Block, Index, block_at, first_block
from tritongemm.device.pipeline import Barriers, await_static, locate_static
from tritongemm.device.ptx import scalar
from tritongemm.device.scheduler import Schedule, Tile
from tritongemm.device.views import TmaView, as_matrix, positions, with_plane
from tritongemm.kernels.gemm.sm90_wgmma import multicast


class Ring(NamedTuple):
    a: gl.shared_memory_descriptor  # a block for each warpgroup and stage; for asm, the whole ring
    b: gl.tuple  # for each panel, a block for each stage
    barriers: Barriers
    turns: gl.tuple  # with two teams, the `Barriers` at which they hand the ring over; or empty
    a_rows: gl.constexpr  # of each block of `a`
    depth: gl.constexpr  # of a stage, in the ring's elements: for planes, words
    stages: gl.constexpr
    warpgroups: gl.constexpr  # that share a tile
    lag: gl.constexpr  # steps that a warpgroup leaves in flight
    accumulator: gl.constexpr
    widest: gl.constexpr  # columns of one instruction
    asm_types: gl.constexpr  # such as "b1.b1"; None where Gluon issues the instruction
    a_lanes: gl.constexpr  # the layout in which warps copy a; None where TMA does
    b_lanes: gl.constexpr
    loads: gl.constexpr  # in a cluster, `cluster.Loads`; otherwise None


class Copied(NamedTuple):
    """An operand that TMA cannot fetch: gathered, under a window, or cut along K by offsets."""

    view: DescriptorOrView
    picks: Index | None
    transposed: gl.constexpr  # its blocks' last axis runs along the rows


_first_panel = gluon.constexpr_function(floor_power_of_2)


@gluon.constexpr_function
def _accumulator_layout(block_n: int, operand_bits: int, widest: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout(
        [3, 0], [4, 1], [16, min(block_n, widest), 256 // operand_bits]
    )


@gluon.jit
def advance(stage: gl.tensor, phase: gl.tensor, STAGES: gl.constexpr) -> gl.tuple:
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def barriers_of(ring: Ring) -> Barriers:
    """Call this ahead of a loop: ptxas does not hoist a cluster's addresses out of one."""
    if ring.loads is None:
        return ring.barriers
    else:
        return locate_static(ring.barriers)


@gluon.jit
def await_stage(ring: Ring, barriers: gl.tensor, stage: gl.tensor, phase: gl.tensor) -> None:
    if ring.loads is None:
        mbarrier.wait(barriers.index(stage), phase)
    else:
        await_static(barriers, stage, phase)


@gluon.jit
def release_stage(
    ring: Ring, schedule: Schedule, empty: gl.tensor, stage: gl.tensor, pred: gl.tensor
) -> None:
    if ring.loads is None:
        mbarrier.arrive(empty.index(stage), pred=pred)
    else:
        multicast.release(empty, stage, pred, schedule.cluster)


@gluon.jit
def _stacked(
    ring: Ring, schedule: Schedule, stage: gl.tensor, LINE: gl.constexpr
) -> gl.shared_memory_descriptor:
    """The block of an asm ring that starts at this line of a stage."""
    BLOCKS: gl.constexpr = (schedule.block_m + schedule.block_n) // ring.a_rows
    return ring.a.index(stage * BLOCKS + LINE // ring.a_rows)


@gluon.jit
def _address(ring: Ring, schedule: Schedule, stage: gl.tensor, line: gl.tensor) -> gl.tensor:
    """Of this line of an asm ring's stage."""
    LINE: gl.constexpr = ring.depth * ring.a.dtype.primitive_bitwidth // 8
    return (
        scalar.shared_memory_base() + (stage * (schedule.block_m + schedule.block_n) + line) * LINE
    )


@gluon.jit
def fill_stage(
    ring: Ring,
    stage: gl.tensor,
    a: TmaView,
    b: gl.tuple,
    schedule: Schedule,
    tile: Tile,
    pair: gl.tuple,
    k: gl.tensor,
    FETCH_A: gl.constexpr,
    FETCH_B: gl.constexpr,
) -> None:
    """TMA's part."""
    full = ring.barriers.full.index(stage)
    a_batch, b_batch = with_plane(tile.batch, pair[0]), with_plane(tile.batch, pair[1])
    BY_TMA: gl.constexpr = schedule.block_m * (ring.a_lanes is None) + schedule.block_n * (
        ring.b_lanes is None
    )
    if BY_TMA:
        BITS: gl.constexpr = ring.a.dtype.primitive_bitwidth
        mbarrier.expect(full, BY_TMA * ring.depth * BITS // 8)
    if ring.asm_types is None:
        for i in gl.static_range(len(ring.b) * (ring.b_lanes is None)):
            column = tile.column + i * _first_panel(schedule.block_n)
            FETCH_B(b[i], b_batch, column, k, full, ring.b[i].index(stage))
        for group in gl.static_range(ring.warpgroups * (ring.a_lanes is None)):
            row = tile.row + group * (schedule.block_m // ring.warpgroups)
            FETCH_A(a, a_batch, row, k, full, ring.a.index(stage * ring.warpgroups + group))
    else:
        for line in gl.static_range(0, BY_TMA, ring.a_rows):
            block = _stacked(ring, schedule, stage, line)
            if line < schedule.block_n:
                FETCH_B(b[0], b_batch, tile.column + line, k, full, block)
            else:
                FETCH_A(a, a_batch, tile.row + (line - schedule.block_n), k, full, block)


@gluon.jit
def _first_block(
    operand: Copied, corner: gl.tensor, size: gl.tensor, tile: Tile,
    OUTER: gl.constexpr, DEPTH: gl.constexpr, LANES: gl.constexpr,
) -> Block:  # fmt: skip
    outer = (corner + gl.arange(0, OUTER, gl.SliceLayout(1, LANES)))[:, None]
    depth = gl.arange(0, DEPTH, gl.SliceLayout(0, LANES))[None, :]
    return first_block(operand.picks, outer, depth, size, tile.k_end)


@gluon.jit
def first_blocks(ring: Ring, a: Copied, b: gl.tuple, schedule: Schedule, tile: Tile) -> gl.tuple:
    """One for each buffer of a stage that warps copy: those of a, then b's."""
    ROWS: gl.constexpr = ring.a_rows
    DEPTH: gl.constexpr = ring.depth
    blocks: gl.tuple = ()
    for i in gl.static_range(schedule.block_m // ROWS * (ring.a_lanes is not None)):
        row = tile.row + i * ROWS
        blocks += (_first_block(a, row, tile.m, tile, ROWS, DEPTH, ring.a_lanes),)
    if ring.b_lanes is not None:
        WIDTH: gl.constexpr = schedule.block_n
        blocks += (_first_block(b[0], tile.column, tile.n, tile, WIDTH, DEPTH, ring.b_lanes),)
    return blocks


@gluon.jit
def blocks_at(ring: Ring, a: Copied, b: gl.tuple, firsts: gl.tuple, k: gl.tensor) -> gl.tuple:
    """`k` counts the ring's elements."""
    blocks: gl.tuple = ()
    for i in gl.static_range(len(firsts)):
        first = Block(*firsts[i])  # inside a tuple, Triton 3.6 forgets the fields' names
        if ring.b_lanes is not None and i == len(firsts) - 1:
            blocks += (block_at(b[0].picks, first, k),)
        else:
            blocks += (block_at(a.picks, first, k),)
    return blocks


@gluon.jit
def copy_stage(
    ring: Ring,
    stage: gl.tensor,
    a: Copied,
    b: gl.tuple,
    schedule: Schedule,
    tile: Tile,
    pair: gl.tuple,
    blocks: gl.tuple,
    FETCH_A: gl.constexpr,
    FETCH_B: gl.constexpr,
) -> None:
    """The warps' part. Each thread arrives at the stage's barrier when its copies have.

    For TF32 that is left to `round_stage`.
    """
    for i in gl.static_range(len(blocks) - (ring.b_lanes is not None)):
        if ring.asm_types is None:
            rows = as_matrix(ring.a.index(stage * ring.warpgroups + i), a.transposed)
        else:
            rows = _address(ring, schedule, stage, schedule.block_n + i * ring.a_rows)
        FETCH_A(a.view, with_plane(tile.batch, pair[0]), blocks[i], rows)
    if ring.b_lanes is not None:
        columns = as_matrix(ring.b[0].index(stage), b[0].transposed)
        FETCH_B(b[0].view, tile.batch, blocks[len(blocks) - 1], columns)
    if ring.a.dtype == gl.float32:
        async_copy.commit_group()
    else:
        async_copy.mbarrier_arrive(ring.barriers.full.index(stage), increment_count=False)


@gluon.jit
def _round_block(block: gl.shared_memory_descriptor, LANES: gl.constexpr) -> None:
    """A few rows at a time, since the warps that copy have few registers."""
    HEIGHT: gl.constexpr = block.shape[0]
    ROWS: gl.constexpr = min(HEIGHT, max(16, 2048 // block.shape[1]))
    for row in gl.static_range(0, HEIGHT, ROWS):
        rows = block.slice(row, ROWS)
        rows.store(scalar.nearest_tf32(rows.load(LANES)))


@gluon.jit
def round_stage(ring: Ring, stage: gl.tensor, LATER_STAGES: gl.constexpr) -> None:
    """TMA rounds to TF32 as it loads, and `cp.async` cannot. So warps round what they copied."""
    async_copy.wait_group(LATER_STAGES)
    barrier()
    for i in gl.static_range(ring.warpgroups * (ring.a_lanes is not None)):
        _round_block(as_matrix(ring.a.index(stage * ring.warpgroups + i), False), ring.a_lanes)
    if ring.b_lanes is not None:
        _round_block(as_matrix(ring.b[0].index(stage), False), ring.b_lanes)
    barrier()
    mbarrier.arrive(ring.barriers.full.index(stage), count=32 * gl.num_warps())


@gluon.jit
def zeros(ring: Ring, ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tuple:
    """An accumulator for each panel."""
    WIDTH: gl.constexpr = _first_panel(COLUMNS)
    BITS: gl.constexpr = ring.a.dtype.primitive_bitwidth if ring.asm_types is None else 8
    acc = (
        gl.zeros([ROWS, WIDTH], ring.accumulator, _accumulator_layout(WIDTH, BITS, ring.widest)),
    )
    return acc if WIDTH == COLUMNS else acc + zeros(ring, ROWS, COLUMNS - WIDTH)


@gluon.jit
def begin(acc: gl.tuple, ring: Ring) -> gl.tuple:
    """The accumulators as `multiply_stage` takes and gives them."""
    if ring.asm_types is None:
        return [hopper.warpgroup_mma_init(panel) for panel in acc]
    else:
        return acc


@gluon.jit
def _await(pending: gl.tuple, LAG: gl.constexpr) -> gl.tuple:
    acc = hopper.warpgroup_mma_wait(LAG * len(pending), deps=pending)
    return (acc,) if len(pending) == 1 else acc


@gluon.jit
def _issue_asm(
    acc: gl.tuple, ring: Ring, schedule: Schedule, stage: gl.tensor, GROUP: gl.constexpr
) -> gl.tuple:
    LINE: gl.constexpr = ring.a.shape[3] * ring.a.dtype.primitive_bitwidth // 8
    b_start = _address(ring, schedule, stage, 0)
    a_start = b_start + (schedule.block_n + GROUP * acc[0].shape[0]) * LINE
    issued: gl.tuple = ()
    scalar.wgmma_fence()
    for i in gl.static_range(len(acc)):
        rows, columns = positions(0, 0, acc[i])
        a = a_start + rows // 64 * 64 * LINE
        b = b_start + (i * acc[0].shape[1] + columns // ring.widest * ring.widest) * LINE
        issued += (scalar.wgmma(a, b, acc[i], ring.asm_types, ring.widest, LINE),)
    scalar.wgmma_commit()
    return issued


@gluon.jit
def multiply_stage(
    pending: gl.tuple,
    ring: Ring,
    stage: gl.tensor,
    a: TmaView,
    b: gl.tuple,
    schedule: Schedule,
    GROUP: gl.constexpr,
) -> gl.tuple:
    """On return, the warpgroup has read all but its last `ring.lag` stages."""
    if ring.a.dtype == gl.float32 and (ring.a_lanes is not None or ring.b_lanes is not None):
        # For `round_stage`'s stores. There it would wait for the next stage's copies as well.
        hopper.fence_async_shared()
    if ring.asm_types is None:
        a_block = as_matrix(ring.a.index(stage * ring.warpgroups + GROUP), a.transposed)
        issued: gl.tuple = ()
        for i in gl.static_range(len(ring.b)):
            b_block = as_matrix(ring.b[i].index(stage), not b[i].transposed)
            issued += (hopper.warpgroup_mma(a_block, b_block, pending[i], is_async=True),)
        return begin(_await(issued, ring.lag), ring)
    else:
        issued = _issue_asm(pending, ring, schedule, stage, GROUP)
        scalar.wgmma_wait(ring.lag)
        if ring.loads is None:
            barrier()  # one thread frees the stage for all four warps
        return issued


@gluon.jit
def complete(pending: gl.tuple, ring: Ring) -> gl.tuple:
    if ring.asm_types is None:
        return _await(pending, 0)
    else:
        acc = [scalar.wgmma_result(panel) for panel in pending]
        if ring.lag and ring.loads is None:
            barrier()
        return acc
