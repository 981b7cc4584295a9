"""The Hopper GEMM, in Gluon: persistent and warp-specialised, with TMA and `wgmma`.

It runs fp16, bf16, TF32 and int8, and by inline asm uint8 and 1-bit planes.
"""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from tritongemm.autotune.hooks import PRUNE, do_bench
from tritongemm.device.epilogue.apply import Epilogue, Output, Scalars
from tritongemm.device.loaders import allocate_buffers
from tritongemm.device.mainloop_inputs import MainloopInputs
from tritongemm.device.pipeline import STATIC_BYTES, make_barriers, make_static_barriers
from tritongemm.device.ptx.barriers import cluster_sync, static_shared_memory
from tritongemm.device.scheduler import Schedule
from tritongemm.device.views import DescriptorOrView, MatrixStrides, TmaView
from tritongemm.kernels.gemm.sm90_wgmma import configs, host
from tritongemm.kernels.gemm.sm90_wgmma.consumer import run_consumer
from tritongemm.kernels.gemm.sm90_wgmma.epilogue_store import EpilogueBuffers, run_store_warps
from tritongemm.kernels.gemm.sm90_wgmma.pipeline import GatheredOperand, Pipeline
from tritongemm.kernels.gemm.sm90_wgmma.producer import run_producer
from tritongemm.kernels.gemm.spec import SIZES, gemm_kernel
from tritongemm.runtime.triton_internals import keep_alive

SIZES_AND_CHUNK = (*SIZES, "chunk_start", "chunk_end")


@gluon.jit
def _run_role(
    pipeline: Pipeline, a: TmaView, b: gl.tuple, out: Output, buffers: gl.tuple,
    schedule: Schedule, TRAITS: gl.constexpr, ROLE: gl.constexpr,
) -> None:  # fmt: skip
    """Roles after the producer are spare warps, for which a cluster's barrier would wait."""
    CONSUMERS: gl.constexpr = TRAITS.warpgroups * TRAITS.ping_pong
    CONSUMER: gl.constexpr = ROLE % CONSUMERS
    if TRAITS.multicast is not None:
        cluster_sync()
    if ROLE < CONSUMERS:
        run_consumer(pipeline, out, buffers[CONSUMER], schedule, CONSUMER, TRAITS)
    elif TRAITS.producer_role > ROLE:
        run_store_warps(out, buffers[CONSUMER], schedule, CONSUMER, TRAITS)
    elif TRAITS.producer_role == ROLE:
        run_producer(pipeline, a, b, schedule, TRAITS)


@gluon.jit
def _specialize_warps(
    pipeline: Pipeline, a: TmaView, b: gl.tuple, out: Output, buffers: gl.tuple,
    schedule: Schedule, TRAITS: gl.constexpr,
) -> None:  # fmt: skip
    gl.warp_specialize(
        [
            (_run_role, (pipeline, a, b, out, buffers, schedule, TRAITS, role))
            for role in (0, 1, 2, 3, 4, 5, 6)[: TRAITS.roles]
        ],
        TRAITS.worker_warps,
        TRAITS.worker_registers,
    )
    if TRAITS.multicast is not None:
        keep_alive(pipeline.a)


@triton.autotune(configs.CONFIGS, key=["key"], prune_configs_by=PRUNE, do_bench=do_bench)
@gemm_kernel(host.SPEC)
@gluon.jit(do_not_specialize=SIZES_AND_CHUNK)
def wgmma_gemm(
    a: DescriptorOrView, b: DescriptorOrView, b_extra: tma.tensor_descriptor, out: DescriptorOrView,
    inputs: MainloopInputs, epilogue: Epilogue, alpha: gl.float64, beta: gl.float64,
    chunk_start: gl.tensor, chunk_end: gl.tensor, batch: gl.tuple, split_k_tiles: gl.tensor,
    m: gl.tensor, n: gl.tensor, k: gl.tensor, planes: gl.tuple, strides: MatrixStrides,
    TRAITS: gl.constexpr,
) -> None:  # fmt: skip
    """Computes `out = epilogue(a @ b.T)`, with one persistent program on each SM.

    `a` is `[M, K]` and `b` is `[N, K]`, aligned to 16 bytes. Both are K-major, but 16-bit types may
    also be MN-major. `b_extra` describes B again, for the second panel of a tile.

    - The producer (`producer.py`) fills a pipeline of shared-memory stages.
    - One to three consumer warpgroups (`consumer.py`) issue the MMAs and run the epilogue.
    - Store warps (`epilogue_store.py`) write a result that TMA cannot.
    """
    STAGES: gl.constexpr = TRAITS.stages
    CONSUMERS: gl.constexpr = TRAITS.warpgroups * TRAITS.ping_pong
    STORE: gl.constexpr = TRAITS.store
    STORE_WARPS: gl.constexpr = TRAITS.producer_role > CONSUMERS
    PANELS: gl.constexpr = 1 if b_extra is None else 2
    STACKED: gl.constexpr = TRAITS.asm_types is not None
    A_BLOCKS: gl.constexpr = (
        (TRAITS.block_m + TRAITS.block_n) // TRAITS.a_rows if STACKED else TRAITS.warpgroups
    )
    NEEDS_STATIC: gl.constexpr = STORE_WARPS or TRAITS.multicast is not None
    static = static_shared_memory(STATIC_BYTES) if NEEDS_STATIC else 0
    # The bundles are built in the call. Assigning one would turn its constexprs into tensors.
    _specialize_warps(
        Pipeline(
            a=allocate_buffers(STAGES * A_BLOCKS, TRAITS.a.buffer),
            b=[
                allocate_buffers(STAGES, panel)
                for panel in (TRAITS.b.buffer, TRAITS.extra_buffer)[: 0 if STACKED else PANELS]
            ],
            barriers=make_barriers(STAGES, TRAITS.producer_arrivals, TRAITS.warpgroups)
            if TRAITS.multicast is None
            else make_static_barriers(static, 0, STAGES, 1, 4 * TRAITS.warpgroups * TRAITS.cluster),
            order=make_barriers(1, 1, 1) if TRAITS.ping_pong > 1 else (),
        ),
        TmaView(a, strides.a, TRAITS.a.transposed)
        if TRAITS.a.copy_layout is None
        else GatheredOperand(a, inputs.a.gather, TRAITS.a.transposed),
        [TmaView(panel, strides.b, TRAITS.b.transposed) for panel in (b, b_extra)[:PANELS]]
        if TRAITS.b.copy_layout is None
        else (GatheredOperand(b, inputs.b.gather, TRAITS.b.transposed),),
        Output(
            target=out, matrix_strides=strides.out, epilogue=epilogue, scalars=Scalars(alpha, beta)
        ),
        [
            EpilogueBuffers(
                memory=()
                if STORE.buffer_layout is None
                else gl.allocate_shared_memory(
                    epilogue.traits.out_dtype, STORE.buffer_shape, STORE.buffer_layout
                ),
                barriers=make_static_barriers(
                    static, STAGES + consumer * STORE.buffer_shape[0], STORE.buffer_shape[0],
                    128, 32 * TRAITS.worker_warps[TRAITS.producer_role - 2],
                )
                if STORE_WARPS
                else (),
            )
            for consumer in (0, 1, 2)[:CONSUMERS]
        ],
        Schedule(
            batch=batch, m=m, n=n, k=k, split_k_tiles=split_k_tiles,
            block_m=TRAITS.block_m, block_n=TRAITS.block_n, block_k=TRAITS.block_k,
            planes=planes, row_offsets=inputs.row_offsets, k_offsets=inputs.k_offsets,
            chunk=(chunk_start, chunk_end), cluster=TRAITS.cluster,
        ),
        TRAITS,
    )  # fmt: skip
