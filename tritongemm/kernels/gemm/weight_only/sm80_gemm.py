"""The weight-only GEMM for every GPU, in Gluon: `cp.async`, dequantization and `mma.sync`."""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from tritongemm.autotune.hooks import PRUNE, do_bench
from tritongemm.device.epilogue.apply import Epilogue, Output, Scalars
from tritongemm.device.gluon_compat import barrier
from tritongemm.device.indexing import Block, Index
from tritongemm.device.loaders import copy_strided
from tritongemm.device.mainloop_inputs import MainloopInputs
from tritongemm.device.ptx.pdl import pdl_launch_dependents, pdl_wait
from tritongemm.device.scheduler import Schedule, Tile, for_each_tile
from tritongemm.device.views import DescriptorOrView, View, as_matrix
from tritongemm.kernels.gemm.spec import SIZES, gemm_kernel
from tritongemm.kernels.gemm.weight_only import configs, sm80_host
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
    copy_layout,
    copy_weights,
    multiply_stage,
    rows_of_a,
    store_tile,
)


@gluon.jit
def _copy_block(
    view: View, batch: gl.tuple, corner: gl.tuple, ends: gl.tuple,
    block: gl.shared_memory_descriptor, WARPS: gl.constexpr,
) -> None:  # fmt: skip
    LANES: gl.constexpr = copy_layout(block.shape[2], block.dtype.primitive_bitwidth, WARPS, 32)
    lines = corner[0] + gl.arange(0, block.shape[1], gl.SliceLayout(1, LANES))[:, None]
    depth = gl.arange(0, block.shape[2], gl.SliceLayout(0, LANES))[None, :]
    copy_strided(view, batch, Block(lines, depth, corner[1], *ends), as_matrix(block, False))


@gluon.jit
def _compute_tile(
    stages: Stages, a: View, b: View, scale_and_zero: gl.tuple, gather: Index | None, out: Output,
    schedule: Schedule, tile: Tile, TRAITS: gl.constexpr,
) -> None:  # fmt: skip
    STAGES: gl.constexpr = TRAITS.stages
    WARPS: gl.constexpr = TRAITS.warps
    if TRAITS.sums_splits:
        prepare_to_receive()
    pdl_wait(TRAITS.pdl)
    rows = rows_of_a(gather, tile, TRAITS.block_m, TRAITS)
    for first in gl.static_range(STAGES - 1):
        copy_weights(stages, first, b, scale_and_zero, tile, first, _copy_block, WARPS, TRAITS)
        copy_activations(stages, first, a, gather, rows, tile, first, TRAITS)
        async_copy.commit_group()

    acc = begin_tile(out, tile, TRAITS.block_m, 0, TRAITS)
    stage, free = 0, STAGES - 1
    for k_tile in range(tile.k_tiles):
        async_copy.wait_group(STAGES - 2)
        barrier()
        ahead = k_tile + (STAGES - 1)
        copy_weights(stages, free, b, scale_and_zero, tile, ahead, _copy_block, WARPS, TRAITS)
        copy_activations(stages, free, a, gather, rows, tile, ahead, TRAITS)
        async_copy.commit_group()
        acc = multiply_stage(acc, stages, stage, 0, TRAITS)
        stage, free = gl.where(stage == STAGES - 1, 0, stage + 1), stage
    async_copy.wait_group(0)
    barrier()  # the epilogue may reuse stages that other warps were still filling with zeros

    pdl_launch_dependents(TRAITS.pdl)
    if TRAITS.sums_splits:
        sum_and_store(acc, out, tile, 0, TRAITS)
    else:
        store_tile(acc, out, tile, 0, TRAITS)


@triton.autotune(configs.SM80, key=["key"], prune_configs_by=PRUNE, do_bench=do_bench)
@gemm_kernel(sm80_host.SPEC)
@gluon.jit(do_not_specialize=SIZES)
def weights_gemm(
    a: View, b: View, scale: View | None, zero: View | None, out: DescriptorOrView,
    inputs: MainloopInputs, epilogue: Epilogue, alpha: gl.float64, beta: gl.float64,
    batch: gl.tuple, split_k_tiles: gl.tensor, m: gl.tensor, n: gl.tensor, k: gl.tensor,
    planes: gl.tuple, TRAITS: gl.constexpr,
) -> None:  # fmt: skip
    """Computes `out = epilogue(a @ ((b - zero) * scale).T)` in a multistage pipeline.

    `a` is fp16 or bf16 `[M, K]`, and `b` is int8, float8 or packed `[N, K]`, both K-major and
    aligned. `scale` and `zero` are `[groups, N]`. A program computes one tile, or with groups it
    persists. Every warp copies its share of each stage, and dequantizes and multiplies its own rows
    of `b`.
    """
    FIRST: gl.constexpr = 1 - TRAITS.format.has_scale
    END: gl.constexpr = 1 + TRAITS.format.has_zero
    for_each_tile(
        _compute_tile,
        (
            allocate_stages(TRAITS), a, b, (scale, zero)[FIRST:END], inputs.a.gather,
            Output(
                target=out, matrix_strides=None, epilogue=epilogue, scalars=Scalars(alpha, beta)
            ),
        ),
        Schedule(
            batch=batch, m=m, n=n, k=k, split_k_tiles=split_k_tiles,
            block_m=TRAITS.block_m, block_n=TRAITS.block_n, block_k=TRAITS.block_k,
            row_offsets=inputs.row_offsets,
            cluster=splits_as_cluster(m, n, TRAITS) if TRAITS.sums_splits else None,
        ),
        TRAITS,
    )  # fmt: skip
