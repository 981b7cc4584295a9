"""The Hopper kernel's parameters, and the pipeline that its warps share.

The MMA's N, the count of stages and the cluster's shape are run-time values, so one compiled kernel
serves many tiles. Triton knows nothing of the pipeline, which only inline asm touches. Each launch
asks for as much more shared memory as its stages need:

    | Triton's allocations | block scales | barriers | stages of the MMA's A | stages of its B |

A stage holds one k-tile of an operand, as one or more slices of up to 128 bytes of K.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tritongemm.autotune.rules import MAX_STAGES
from tritongemm.device.pipeline import Barriers
from tritongemm.device.ptx.barriers import init_barrier, shared_memory_end, warp_in_warpgroup
from tritongemm.device.ptx.scalar import pin
from tritongemm.device.ptx.wgmma import Wgmma
from tritongemm.device.scheduler import Cluster, place_in_cluster
from tritongemm.device.traits import Traits
from tritongemm.device.views import decode_size, round_down

STAGE_ALIGNMENT = gl.constexpr(1024)  # the period of the widest swizzle
MAX_EPILOGUE_BUFFERS = gl.constexpr(4)  # of one consumer
# The barriers by their index: the stages' full and empty ones, ping-pong's, the store warps'
# and those of split-K. Each kind is padded to a multiple of four.
_STAGES = gl.constexpr(MAX_STAGES)
_ORDER = gl.constexpr(2 * MAX_STAGES)
_EPILOGUE_FULL = gl.constexpr(_ORDER.value + 4)
_EPILOGUE_EMPTY = gl.constexpr(_EPILOGUE_FULL.value + 2 * MAX_EPILOGUE_BUFFERS.value)
_DRAINED = gl.constexpr(_EPILOGUE_EMPTY.value + 2 * MAX_EPILOGUE_BUFFERS.value)
_RECEIVED = gl.constexpr(_DRAINED.value + 4)
BARRIER_BYTES = gl.constexpr(8 * (_RECEIVED.value + 4))


class OperandTraits(Traits):
    transposed: bool  # it is MN-major
    line_bytes: int  # in shared memory, which is also the swizzle's width
    line_length: int  # the same in elements
    # If TMA loads it: the kernel's parameters, as PTX names them. A second one has the shorter box
    # for the matrix's edge.
    descriptors: tuple[str, ...] | None = None
    boxes: int = 1  # for each slice, if it is K-major
    gate_run: int = 0  # for b in halves: the rows that come from each in turn, and make a box
    stops_at_edge: bool = False  # rows past the matrix are left undefined, and not zeroed
    # If the producer gathers it, or copies the k-tile in which a group ends:
    copy: Any = None  # a function of `device/loaders.py`
    copy_layout: gl.BlockedLayout | None = None
    rows: int = 0


class ScaleTraits(Traits):
    """One operand's part of a stage's line of block scales."""

    run: int  # the tile's rows that share a slot
    count: int  # of the slots
    slots: int  # that count, rounded up to a power of two
    offset: int  # of the first, in bytes


class StoreTraits(Traits):
    """How results leave. `epilogue_store.py` describes the ways."""

    subtile: int  # its length along the MMA's N
    buffer_shape: tuple[int, ...] = ()  # of a consumer's epilogue buffers, with their count first
    buffer_layout: Any = None  # None if results go straight from registers
    scatter_layout: gl.BlockedLayout | None = None  # if the consumers may scatter the buffers
    grouped: bool = False  # they do that only at a group's end, and TMA stores the rest
    warps: int = 0  # each consumer's store warps
    # If those run the epilogue: their layout, and the rows that they take at once.
    epilogue_layout: gl.BlockedLayout | None = None
    epilogue_rows: int = 0
    reduces: bool = False  # the epilogue combines elements, so it needs whole subtiles
    halves_differ: bool = False  # a triangle's mirror needs an epilogue of its own


class WgmmaTraits(Traits):
    a: OperandTraits
    b: OperandTraits
    a_scales: ScaleTraits | None
    b_scales: ScaleTraits | None
    scale_bytes: int  # in a stage
    store: StoreTraits
    deferred_subtiles: int  # of each tile, which are stored during the next tile's main loop

    swap: bool  # the problem's b is the MMA's A
    mma: Wgmma
    mma_m: int  # the tile's side along the MMA's M, which the consumers divide
    consumer_rows: int
    n_step: int  # the tile's other side is a multiple of this
    max_n: int  # and at most this
    accumulator: gl.dtype
    mmas_in_flight: int  # the k-tiles that a consumer leaves running when it moves on: 0 or 1

    block_k: int
    slices: int
    slice_bytes: int
    slice_k: int  # in the operands' elements, which for bit planes are words
    per_element: int

    gathers: bool  # four producer warps use `cp.async`, and there is no cluster
    rounds_to_tf32: bool  # they also round what they gather
    producer_arrivals: int  # that complete a stage's full barrier
    warpgroups: int  # the consumers that share one tile
    ping_pong: int  # 2 if two consumers take tiles in turn, else 1
    roles: int  # the partitions of `warp_specialize`
    producer_role: int
    worker_warps: tuple[int, ...]  # of each role but the first, as `warp_specialize` takes them
    worker_registers: tuple[int, ...]
    pdl: bool
    sums_splits: bool  # a cluster splits K, and sums the parts itself
    descriptors: tuple[str, ...]  # to prefetch, as PTX names them


class TileSizes(NamedTuple):
    """The parts of a tile configuration that are run-time values, and what follows from them."""

    mma_n: gl.tensor
    stages: gl.tensor
    log_cluster_m: gl.tensor
    log_cluster_n: gl.tensor
    splits: gl.tensor  # of K, within the cluster
    clusters_down: gl.tensor  # these three are `Cluster.grid`
    clusters_across: gl.tensor
    raster_group: gl.tensor
    first_row: gl.tensor  # a mask of the ranks in the cluster's first row
    streams_b: gl.tensor  # 1 if L2 should evict b first


class Stages(NamedTuple):
    """Where one operand's stages lie."""

    start: gl.tensor
    pitch: gl.tensor  # from one slice to the next


class Pipeline(NamedTuple):
    a: Stages
    b: Stages
    barriers: gl.tensor  # the first one's address
    stages: gl.tensor
    # The programs of the cluster that have this one's K split. Any of them may fill a stage.
    first_program: gl.tensor
    programs: gl.tensor


@gluon.jit
def decode_sizes(encoded: TileSizes, TRAITS: gl.constexpr) -> TileSizes:
    """Each warp role decodes for itself. `pin` keeps the roles from sharing results, which would
    spill.

    Triton is told what it can know: that tiles start on whole vectors, and any lack of clusters.
    """
    sizes = TileSizes(*[decode_size(pin(size)) for size in encoded])
    IS_FIXED: gl.constexpr = TRAITS.n_step == TRAITS.max_n
    return TileSizes(
        mma_n=TRAITS.max_n if IS_FIXED else round_down(sizes.mma_n, TRAITS.n_step),
        stages=sizes.stages,
        log_cluster_m=0 if TRAITS.gathers else sizes.log_cluster_m,
        log_cluster_n=0 if TRAITS.gathers else sizes.log_cluster_n,
        splits=sizes.splits if TRAITS.sums_splits else 1,
        clusters_down=sizes.clusters_down, clusters_across=sizes.clusters_across,
        raster_group=sizes.raster_group, first_row=sizes.first_row, streams_b=sizes.streams_b,
    )  # fmt: skip


@gluon.jit
def cluster_of(sizes: TileSizes) -> Cluster:
    return Cluster(
        sizes.log_cluster_m,
        sizes.log_cluster_n,
        sizes.splits,
        (sizes.clusters_down, sizes.clusters_across, sizes.raster_group),
    )


@gluon.jit
def locate_pipeline(sizes: TileSizes, TRAITS: gl.constexpr) -> Pipeline:
    """Each warp role calls this itself, or Triton 3.6 would pass the result through memory."""
    slices = sizes.stages * TRAITS.slices
    a_pitch, b_pitch = TRAITS.mma_m * TRAITS.slice_bytes, sizes.mma_n * TRAITS.slice_bytes
    start = (shared_memory_end() - slices * (a_pitch + b_pitch)) & -STAGE_ALIGNMENT
    mma_a, mma_b = Stages(start, a_pitch), Stages(start + slices * a_pitch, b_pitch)
    log_programs = sizes.log_cluster_m + sizes.log_cluster_n
    split = place_in_cluster(cluster_of(sizes))[2]
    return Pipeline(
        a=mma_b if TRAITS.swap else mma_a,
        b=mma_a if TRAITS.swap else mma_b,
        barriers=start - BARRIER_BYTES,
        stages=sizes.stages,
        first_program=split << log_programs,
        programs=1 << log_programs,
    )


@gluon.jit
def stage_address(stages: Stages, stage: gl.tensor, TRAITS: gl.constexpr) -> gl.tensor:
    return stages.start + stage * (TRAITS.slices * stages.pitch)


@gluon.jit
def scales_address(pipeline: Pipeline, stage: gl.tensor, TRAITS: gl.constexpr) -> gl.tensor:
    return pipeline.barriers - (stage + 1) * TRAITS.scale_bytes


@gluon.jit
def _barrier(pipeline: Pipeline, index: gl.tensor) -> gl.tensor:
    return pipeline.barriers + 8 * index


@gluon.jit
def stage_barriers(pipeline: Pipeline, stage: gl.tensor) -> Barriers:
    return Barriers(_barrier(pipeline, stage), _barrier(pipeline, _STAGES + stage))


@gluon.jit
def order_barrier(pipeline: Pipeline, CONSUMER: gl.constexpr) -> gl.tensor:
    """In the ping-pong schedule, the barrier by which this consumer lets the other start."""
    return _barrier(pipeline, _ORDER + CONSUMER)


@gluon.jit
def buffer_barriers(pipeline: Pipeline, CONSUMER: gl.constexpr, slot: gl.tensor) -> Barriers:
    """Those between a consumer and its store warps, for one epilogue buffer."""
    index = CONSUMER * MAX_EPILOGUE_BUFFERS + slot
    return Barriers(
        _barrier(pipeline, _EPILOGUE_FULL + index), _barrier(pipeline, _EPILOGUE_EMPTY + index)
    )


@gluon.jit
def partials_barriers(pipeline: Pipeline, CONSUMER: gl.constexpr) -> Barriers:
    """For split-K: this consumer has all its partial sums; the whole cluster has room for them."""
    return Barriers(_barrier(pipeline, _RECEIVED + CONSUMER), _barrier(pipeline, _DRAINED))


@gluon.jit
def _init_pair(
    barriers: Barriers, index: gl.tensor, to_fill: gl.tensor, to_empty: gl.tensor
) -> None:
    init_barrier(barriers.full + 8 * index, to_fill)
    init_barrier(barriers.empty + 8 * index, to_empty)


@gluon.jit
def init_pipeline(pipeline: Pipeline, splits: gl.tensor, TRAITS: gl.constexpr) -> None:
    """Four warps share the barriers, since the lanes of one warp would take turns."""
    warp = warp_in_warpgroup()
    readers = 4 * TRAITS.warpgroups * pipeline.programs  # every consumer warp of the cluster
    for stage in range(warp, pipeline.stages, 4):
        _init_pair(stage_barriers(pipeline, 0), stage, TRAITS.producer_arrivals, readers)
    if TRAITS.ping_pong > 1:
        init_barrier(order_barrier(pipeline, 0) + 8 * warp, 128)
    for consumer in gl.static_range(2 if TRAITS.store.warps else 0):
        _init_pair(buffer_barriers(pipeline, consumer, 0), warp, 128, 32 * TRAITS.store.warps)
    if TRAITS.sums_splits:
        _init_pair(partials_barriers(pipeline, 0), warp, 4, readers * splits)
