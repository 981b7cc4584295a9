"""The weight-only GEMM for Hopper, in Gluon: persistent and warp-specialised, with TMA."""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tritongemm.autotune.hooks import PRUNE, do_bench
from tritongemm.device.epilogue.apply import Epilogue, Output, Scalars
from tritongemm.device.gluon_compat import barrier
from tritongemm.device.indexing import Index
from tritongemm.device.loaders import copy_tma
from tritongemm.device.mainloop_inputs import MainloopInputs
from tritongemm.device.pipeline import Barriers, advance, make_barriers
from tritongemm.device.ptx.pdl import pdl_launch_dependents, pdl_wait
from tritongemm.device.scheduler import Schedule, Tile, count_blocks, first_work, next_work, tile_at
from tritongemm.device.views import DescriptorOrView, MatrixStrides, TmaView
from tritongemm.kernels.gemm.spec import SIZES, gemm_kernel
from tritongemm.kernels.gemm.weight_only import configs, sm90_host
from tritongemm.kernels.gemm.weight_only.cluster_split_k import (
    prepare_to_receive,
    splits_as_cluster,
    sum_and_store,
)
from tritongemm.kernels.gemm.weight_only.mainloop import (
    Stages,
    allocate_stages,
    begin_tile,
    copy_activations,
    copy_weights,
    multiply_stage,
    rows_of_a,
    store_tile,
)


@gluon.jit
def _copy_block(
    view: TmaView, batch: gl.tuple, corner: gl.tuple, ends: gl.tuple,
    block: gl.shared_memory_descriptor, arrival: gl.shared_memory_descriptor,
) -> None:  # fmt: skip
    # Inside a tuple, Triton 3.6 forgets the fields' names.
    copy_tma(TmaView(*view), batch, corner[0], corner[1], arrival, block)


@gluon.jit
def _load_tile(
    stages: Stages, barriers: Barriers, stage: gl.tensor, phase: gl.tensor, a: DescriptorOrView,
    b: TmaView, scale_and_zero: gl.tuple, gather: Index | None, tile: Tile, ROWS: gl.constexpr,
    TRAITS: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    if TRAITS.gathers:
        rows = rows_of_a(gather, tile, ROWS, TRAITS)
    for k_tile in range(tile.k_tiles):
        mbarrier.wait(barriers.empty.index(stage), phase)
        full = barriers.full.index(stage)
        mbarrier.expect(full, TRAITS.tma_bytes)
        copy_weights(stages, stage, b, scale_and_zero, tile, k_tile, _copy_block, full, TRAITS)
        if TRAITS.gathers:
            copy_activations(stages, stage, a, gather, rows, tile, k_tile, TRAITS)
            async_copy.mbarrier_arrive(full, increment_count=False)
        else:
            k = tile.k + k_tile * TRAITS.block_k
            copy_tma(a, tile.batch, tile.row, k, full, stages.a.index(stage))
        stage, phase = advance(stage, phase, TRAITS.stages)
    return stage, phase


@gluon.jit
def _multiply_tile(
    stages: Stages, barriers: Barriers, stage: gl.tensor, phase: gl.tensor, out: Output, tile: Tile,
    ROWS: gl.constexpr, CONSUMER: gl.constexpr, TRAITS: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    acc = begin_tile(out, tile, ROWS, CONSUMER, TRAITS)
    for _ in range(tile.k_tiles):
        mbarrier.wait(barriers.full.index(stage), phase)
        acc = multiply_stage(acc, stages, stage, CONSUMER, TRAITS)
        barrier()  # one thread releases the stage for all four warps
        mbarrier.arrive(barriers.empty.index(stage))
        stage, phase = advance(stage, phase, TRAITS.stages)
    if TRAITS.sums_splits:
        sum_and_store(acc, out, tile, CONSUMER, TRAITS)
    else:
        store_tile(acc, out, tile, CONSUMER, TRAITS)
    return stage, phase


@gluon.jit
def _run_role(
    stages: Stages, barriers: Barriers, a: DescriptorOrView, b: TmaView, scale_and_zero: gl.tuple,
    gather: Index | None, out: Output, schedule: Schedule, TRAITS: gl.constexpr, ROLE: gl.constexpr,
) -> None:  # fmt: skip
    PRODUCER: gl.constexpr = TRAITS.consumers == ROLE
    stage, phase = 0, 1 if PRODUCER else 0
    cursor = first_work(schedule, TRAITS.pdl)
    while cursor.work < cursor.end_work:
        tile = tile_at(schedule, cursor)
        pdl_wait(TRAITS.pdl)
        halvings = 0
        for i in gl.static_range(TRAITS.halvings):
            halvings += (tile.m - tile.row <= TRAITS.block_m >> i + 1).to(gl.int32)
        for i in gl.static_range(TRAITS.halvings + 1):
            if halvings == i:
                if PRODUCER:
                    stage, phase = _load_tile(
                        stages, barriers, stage, phase, a, b, scale_and_zero, gather, tile,
                        TRAITS.block_m >> i, TRAITS,
                    )  # fmt: skip
                else:
                    stage, phase = _multiply_tile(
                        stages, barriers, stage, phase, out, tile, TRAITS.block_m >> i, ROLE, TRAITS
                    )
        cursor = next_work(schedule, cursor)
    if PRODUCER:
        pdl_launch_dependents(TRAITS.pdl)


@gluon.jit
def _start_role(
    stages: Stages, barriers: Barriers, a: DescriptorOrView, b: TmaView, scale_and_zero: gl.tuple,
    gather: Index | None, out: Output, schedule: Schedule, TRAITS: gl.constexpr, ROLE: gl.constexpr,
) -> None:  # fmt: skip
    """The roles are the consumers, the producer, and any spares that a cluster awaits."""
    if TRAITS.sums_splits:
        prepare_to_receive()
    if TRAITS.consumers >= ROLE:
        _run_role(stages, barriers, a, b, scale_and_zero, gather, out, schedule, TRAITS, ROLE)


@gluon.jit
def _specialize_warps(
    stages: Stages, a: DescriptorOrView, b: TmaView, scale_and_zero: gl.tuple, gather: Index | None,
    out: Output, schedule: Schedule, TRAITS: gl.constexpr,
) -> None:  # fmt: skip
    barriers = make_barriers(TRAITS.stages, TRAITS.producer_arrivals, TRAITS.consumers)
    gl.warp_specialize(
        [
            (_start_role, (
                stages, barriers, a, b, scale_and_zero, gather, out, schedule, TRAITS, role
            ))
            for role in (0, 1, 2, 3, 4, 5, 6)[: TRAITS.roles]
        ],
        TRAITS.worker_warps,
        TRAITS.worker_registers,
    )  # fmt: skip


@gluon.jit
def _count_work(batch: gl.tuple, m: gl.tensor, n: gl.tensor, TRAITS: gl.constexpr) -> gl.tensor:
    if TRAITS.sums_splits:
        return gl.num_programs(0)
    else:
        return count_blocks(batch, m, n, TRAITS.block_m, TRAITS.block_n)


@triton.autotune(configs.SM90, key=["key"], prune_configs_by=PRUNE, do_bench=do_bench)
@gemm_kernel(sm90_host.SPEC)
@gluon.jit(do_not_specialize=SIZES)
def weights_tma_gemm(
    a: DescriptorOrView, b: tma.tensor_descriptor, scale: tma.tensor_descriptor,
    zero: tma.tensor_descriptor, out: DescriptorOrView,
    inputs: MainloopInputs, epilogue: Epilogue, alpha: gl.float64, beta: gl.float64,
    batch: gl.tuple, split_k_tiles: gl.tensor, m: gl.tensor, n: gl.tensor, k: gl.tensor,
    planes: gl.tuple, strides: MatrixStrides, TRAITS: gl.constexpr,
) -> None:  # fmt: skip
    """Computes `out = epilogue(a @ ((b - zero) * scale).T)`.

    `a` is fp16 or bf16 `[M, K]`, and `b` is int8, float8 or packed `[N, K]`, both K-major and
    aligned. `scale` and `zero` are `[groups, N]`, or None. One producer warp issues the TMA loads.
    Up to four consumer warpgroups each dequantize and multiply their own rows of `b`. They meet
    only at the pipeline's barriers, so one multiplies while another dequantizes.

    If `a` is gathered, the producer has four warps, and copies it by `cp.async`. A group's last
    tile is halved while its rows fit, so that it takes less time.
    """
    FIRST: gl.constexpr = 1 - TRAITS.format.has_scale
    END: gl.constexpr = 1 + TRAITS.format.has_zero
    _specialize_warps(
        allocate_stages(TRAITS),
        a if TRAITS.gathers else TmaView(a, strides.a, False),
        TmaView(b, strides.b, False),
        (TmaView(scale, strides.scale, False), TmaView(zero, strides.zero, False))[FIRST:END],
        inputs.a.gather,
        Output(target=out, matrix_strides=None, epilogue=epilogue, scalars=Scalars(alpha, beta)),
        Schedule(
            batch=batch, m=m, n=n, k=k, split_k_tiles=split_k_tiles,
            block_m=TRAITS.block_m, block_n=TRAITS.block_n, block_k=TRAITS.block_k,
            row_offsets=inputs.row_offsets,
            chunk=(gl.to_tensor(0), _count_work(batch, m, n, TRAITS)),
            cluster=splits_as_cluster(m, n, TRAITS) if TRAITS.sums_splits else None,
        ),
        TRAITS,
    )  # fmt: skip
