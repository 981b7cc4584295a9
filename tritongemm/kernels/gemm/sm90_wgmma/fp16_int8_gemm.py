"""The Hopper GEMM, in Gluon and inline asm: persistent and warp-specialised, with TMA and `wgmma`.

It runs fp16, bf16, TF32, fp8, int8, uint8 and 1-bit planes.
"""

from typing import NamedTuple

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from tritongemm.autotune.hooks import PRUNE, do_bench
from tritongemm.device.epilogue.apply import Epilogue, Output, Scalars
from tritongemm.device.mainloop_inputs import MainloopInputs
from tritongemm.device.ptx.async_copies import prefetch_descriptors
from tritongemm.device.ptx.barriers import cluster_sync, warp_in_warpgroup
from tritongemm.device.ptx.scalar import pin
from tritongemm.device.scheduler import Schedule
from tritongemm.device.views import DescriptorOrView, MatrixStrides
from tritongemm.kernels.gemm.sm90_wgmma import configs, host
from tritongemm.kernels.gemm.sm90_wgmma.block_scales import run_scale_producer
from tritongemm.kernels.gemm.sm90_wgmma.consumer import run_consumer
from tritongemm.kernels.gemm.sm90_wgmma.epilogue_store import Destination, run_store_warps
from tritongemm.kernels.gemm.sm90_wgmma.pipeline import (
    TileSizes,
    cluster_of,
    decode_sizes,
    init_pipeline,
    locate_pipeline,
)
from tritongemm.kernels.gemm.sm90_wgmma.producer import run_producer
from tritongemm.kernels.gemm.spec import SIZES, gemm_kernel

SIZES_AND_CHUNK = (*SIZES, "chunk_start", "chunk_end")


class Extents(NamedTuple):
    """The fields of `Schedule` that do not depend on `TileSizes`."""

    batch: gl.tuple
    planes: gl.tuple | None
    chunk: gl.tuple
    m: gl.tensor
    n: gl.tensor
    k: gl.tensor
    split_k_tiles: gl.tensor
    block_k: gl.constexpr  # Triton 3.6 loses a nested tuple's constants unless one follows it


@gluon.jit
def _run_role(
    a: DescriptorOrView, b: DescriptorOrView, inputs: MainloopInputs, strides: MatrixStrides,
    out: Output, out_edge: DescriptorOrView, buffers: gl.tuple, sizes: TileSizes,
    schedule: Schedule, TRAITS: gl.constexpr, ROLE: gl.constexpr,
) -> None:  # fmt: skip
    """The roles are consumers, any store warps, producers, and two warps for any scales."""
    CONSUMERS: gl.constexpr = TRAITS.warpgroups * TRAITS.ping_pong
    CONSUMER: gl.constexpr = ROLE % CONSUMERS
    pipeline = locate_pipeline(sizes, TRAITS)
    if not TRAITS.gathers and pipeline.programs * sizes.splits > 1:
        cluster_sync()
    if ROLE < CONSUMERS:
        run_consumer(
            pipeline, Destination(out, out_edge, sizes.mma_n, buffers[CONSUMER], CONSUMER),
            schedule, CONSUMER, TRAITS,
        )  # fmt: skip
    elif TRAITS.producer_role > ROLE:
        run_store_warps(
            pipeline, Destination(out, out_edge, sizes.mma_n, buffers[CONSUMER], CONSUMER),
            schedule, CONSUMER, TRAITS,
        )  # fmt: skip
    elif TRAITS.producer_role == ROLE:
        IS_B: gl.constexpr = TRAITS.b.descriptors is not None
        run_producer(pipeline, a, b, sizes, inputs, strides, schedule, IS_B, TRAITS)
    elif TRAITS.producer_role + 1 == ROLE:
        run_producer(pipeline, a, b, sizes, inputs, strides, schedule, False, TRAITS)
    elif TRAITS.scale_bytes:
        run_scale_producer(pipeline, inputs, schedule, TRAITS)


@gluon.jit
def _start_role(
    a: DescriptorOrView, b: DescriptorOrView, inputs: MainloopInputs, strides: MatrixStrides,
    out: Output, out_edge: DescriptorOrView, buffers: gl.tuple, encoded_sizes: TileSizes,
    extents: Extents, TRAITS: gl.constexpr, ROLE: gl.constexpr,
) -> None:  # fmt: skip
    """`pin` keeps the roles from sharing what they compute from the extents, which would spill."""
    sizes = decode_sizes(encoded_sizes, TRAITS)
    _run_role(
        a, b, inputs, strides, out, out_edge, buffers, sizes,
        Schedule(
            batch=extents.batch, m=pin(extents.m), n=pin(extents.n), k=pin(extents.k),
            split_k_tiles=pin(extents.split_k_tiles),
            block_m=sizes.mma_n if TRAITS.swap else TRAITS.mma_m,
            block_n=TRAITS.mma_m if TRAITS.swap else sizes.mma_n, block_k=extents.block_k,
            planes=extents.planes, row_offsets=inputs.row_offsets, k_offsets=inputs.k_offsets,
            triangle=inputs.triangle, limit=inputs.limit,
            chunk=extents.chunk, cluster=None if inputs.grouped else cluster_of(sizes),
        ),
        TRAITS, ROLE,
    )  # fmt: skip


@gluon.jit
def _specialize_warps(
    a: DescriptorOrView, b: DescriptorOrView, inputs: MainloopInputs, strides: MatrixStrides,
    out: Output, out_edge: DescriptorOrView, buffers: gl.tuple, encoded_sizes: TileSizes,
    extents: Extents, TRAITS: gl.constexpr,
) -> None:  # fmt: skip
    if warp_in_warpgroup() == 3:  # it has the fewest barriers to initialise
        prefetch_descriptors(TRAITS.descriptors)
    sizes = decode_sizes(encoded_sizes, TRAITS)
    init_pipeline(locate_pipeline(sizes, TRAITS), sizes.splits, TRAITS)
    gl.warp_specialize(
        [
            (_start_role, (
                a, b, inputs, strides, out, out_edge, buffers, encoded_sizes, extents, TRAITS, role
            ))
            for role in (0, 1, 2, 3, 4, 5, 6)[: TRAITS.roles]
        ],
        TRAITS.worker_warps,
        TRAITS.worker_registers,
    )  # fmt: skip


@triton.autotune(configs.CONFIGS, key=["key"], prune_configs_by=PRUNE, do_bench=do_bench)
@gemm_kernel(host.SPEC)
@gluon.jit(do_not_specialize=SIZES_AND_CHUNK)
def wgmma_gemm(
    first: tma.tensor_descriptor, second: tma.tensor_descriptor, first_edge: DescriptorOrView,
    second_edge: DescriptorOrView, out: DescriptorOrView, out_edge: DescriptorOrView,
    inputs: MainloopInputs, epilogue: Epilogue, alpha: gl.float64, beta: gl.float64,
    chunk_start: gl.tensor, chunk_end: gl.tensor, batch: gl.tuple, split_k_tiles: gl.tensor,
    m: gl.tensor, n: gl.tensor, k: gl.tensor, planes: gl.tuple, strides: MatrixStrides,
    encoded_sizes: TileSizes, TRAITS: gl.constexpr,
) -> None:  # fmt: skip
    """Computes `out = epilogue(a @ b.T)`, with one persistent program on each SM.

    `a` is `[M, K]` and `b` is `[N, K]`, aligned to 16 bytes. Both are K-major, but 16-bit types may
    also be MN-major. They come as `first` and `second`, in the other order if a is gathered: inline
    asm names a descriptor by its place among the parameters. Each `_edge` describes the same
    matrix again, with a box that ends where the matrix or the tile does. It is a `View` if threads
    must move some of that matrix, or all of it.

    `wgmma` takes rows in steps of 64, and columns in steps of 8. With swap-AB it computes
    `b @ a.T`, so that M gets the fine steps.

    - Producers (`producer.py`) fill a pipeline of shared-memory stages, with float8's block
      scales beside its values (`block_scales.py`).
    - One to three consumer warpgroups (`consumer.py`) issue the MMAs and run the epilogue.
    - Store warps (`epilogue_store.py`) write a result that TMA cannot.
    """
    STORE: gl.constexpr = TRAITS.store
    # The bundles are built in the call. Assigning one would turn its constexprs into tensors.
    _specialize_warps(
        second_edge if TRAITS.a.descriptors is None else first_edge,
        first_edge if TRAITS.a.descriptors is None else second_edge,
        inputs,
        strides,
        Output(
            target=out, matrix_strides=strides.out, epilogue=epilogue, scalars=Scalars(alpha, beta)
        ),
        out_edge,
        [
            ()
            if STORE.buffer_layout is None
            else gl.allocate_shared_memory(
                epilogue.traits.out_dtype, STORE.buffer_shape, STORE.buffer_layout
            )
            for _ in (0, 1, 2)[: TRAITS.warpgroups * TRAITS.ping_pong]
        ],
        encoded_sizes,
        Extents(
            batch=batch, planes=planes, chunk=(chunk_start, chunk_end), m=m, n=n, k=k,
            split_k_tiles=split_k_tiles, block_k=TRAITS.block_k,
        ),
        TRAITS,
    )  # fmt: skip
