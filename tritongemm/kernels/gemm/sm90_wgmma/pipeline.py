"""The Hopper kernel's compile-time parameters, and the pipeline that its warps share.

Gluon issues the MMAs that it knows. Its shapes are powers of two, so a tile of another width is
two panels side by side, each with its own buffers of B and its own accumulator.

Inline asm issues the 1-bit and uint8 MMAs, and needs addresses that Gluon does not give. So there
the pipeline is a single allocation, the largest, which Triton places first. Each stage is then a
stack of equal blocks: B's rows, then A's.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tritongemm.core.rounding import floor_power_of_2
from tritongemm.device.indexing import Index
from tritongemm.device.pipeline import Barriers, barrier_at, locate_static, wait_static
from tritongemm.device.ptx.barriers import arrive_in_cluster, shared_memory_base
from tritongemm.device.traits import GemmTraits, Traits
from tritongemm.device.views import DescriptorOrView
from tritongemm.kernels.common.tensor_map import Buffer
from tritongemm.kernels.gemm.sm90_wgmma.multicast import Multicast


class OperandTraits(Traits):
    copy: Any  # a function of `device/loaders.py`
    buffer: Buffer
    transposed: bool  # it is MN-major
    copy_layout: gl.BlockedLayout | None  # of the producer's `cp.async`; None where TMA loads it


class StoreTraits(Traits):
    """How results leave. `epilogue_store.py` describes the four ways."""

    subtile_n: int
    buffer_shape: tuple[int, ...] = ()  # of a consumer's epilogue buffers, with their count first
    buffer_layout: Any = None  # None if results go straight from registers
    scatter_layout: gl.BlockedLayout | None = None  # if the consumers scatter the buffers


class WgmmaTraits(GemmTraits):
    a: OperandTraits
    b: OperandTraits
    extra_buffer: Buffer  # of B's second panel
    store: StoreTraits
    deferred_subtiles: int  # of each tile, which are stored during the next tile's main loop

    stages: int
    a_rows: int  # of each block of A
    stage_k: int  # `block_k` in the buffers' elements, which for bit planes are words
    producer_arrivals: int  # that complete a stage's full barrier

    accumulator: gl.dtype
    max_mma_n: int
    mmas_in_flight: int  # the k-tiles that a consumer leaves running when it moves on: 0 or 1
    asm_types: str | None  # such as "b1.b1"; None where Gluon issues the MMA

    warpgroups: int  # the consumers that share one tile
    ping_pong: int  # 2 if two consumers take tiles in turn, else 1
    cluster: int
    multicast: Multicast | None
    roles: int  # the partitions of `warp_specialize`
    producer_role: int
    worker_warps: tuple[int, ...]  # of each role but the first, as `warp_specialize` takes them
    worker_registers: tuple[int, ...]


class Pipeline(NamedTuple):
    a: gl.shared_memory_descriptor  # a block for each stage and consumer; with asm, every block
    b: gl.tuple  # for each panel, a block for each stage
    barriers: Barriers
    order: gl.tuple  # with ping-pong, the barrier by which each consumer lets the other start


class GatheredOperand(NamedTuple):
    """An operand that TMA cannot load: gathered, under im2col, or cut along K by offsets."""

    view: DescriptorOrView
    gather: Index | None
    transposed: gl.constexpr


first_panel = gluon.constexpr_function(floor_power_of_2)


@gluon.jit
def barriers_of(pipeline: Pipeline, TRAITS: gl.constexpr) -> Barriers:
    """Call this ahead of a loop: ptxas does not hoist a cluster's addresses out of one."""
    if TRAITS.multicast is None:
        return pipeline.barriers
    else:
        return locate_static(pipeline.barriers)


@gluon.jit
def wait_stage(
    barriers: gl.tensor, stage: gl.tensor, phase: gl.tensor, TRAITS: gl.constexpr
) -> None:
    if TRAITS.multicast is None:
        mbarrier.wait(barriers.index(stage), phase)
    else:
        wait_static(barriers, stage, phase)


@gluon.jit
def release_stage(
    empty: gl.tensor, stage: gl.tensor, pred: gl.tensor, TRAITS: gl.constexpr
) -> None:
    """In a cluster, each warp tells both programs, since either may refill the stage."""
    if TRAITS.multicast is None:
        mbarrier.arrive(empty.index(stage), pred=pred)
    else:
        arrive_in_cluster(barrier_at(empty, stage), gl.where(pred, TRAITS.cluster, 0))


@gluon.jit
def row_address(
    pipeline: Pipeline, stage: gl.tensor, row: gl.tensor, TRAITS: gl.constexpr
) -> gl.tensor:
    """The address of this row of a stage, in the stacked pipeline that inline asm uses."""
    ROW_BYTES: gl.constexpr = TRAITS.stage_k * pipeline.a.dtype.primitive_bitwidth // 8
    return shared_memory_base() + (stage * (TRAITS.block_m + TRAITS.block_n) + row) * ROW_BYTES
