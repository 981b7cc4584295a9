"""A multistage GEMM in Gluon with `mma.sync` as inline asm: fp64, int8, uint8, int4 and 1-bit.

Counted in words, all of those instructions take the same fragments, so one main loop serves them.
For float64, `tl.dot` picks a narrower instruction or schedules this one worse. IEEE float32 takes
the same loop, with FMAs in the MMA's place.
"""

from typing import NamedTuple

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from tritongemm.autotune.hooks import PRUNE, do_bench
from tritongemm.device.epilogue.apply import Epilogue, Scalars
from tritongemm.device.epilogue.gating import rows_of_b
from tritongemm.device.epilogue.store import apply_epilogue_and_store
from tritongemm.device.gluon_compat import barrier
from tritongemm.device.indexing import Block, Index, block_at, first_block
from tritongemm.device.loaders import copy_strided
from tritongemm.device.mainloop_inputs import MainloopInputs
from tritongemm.device.ptx.pdl import pdl_launch_dependents, pdl_wait
from tritongemm.device.scheduler import Schedule, Tile, for_each_tile
from tritongemm.device.subbyte.bit_planes import count_passes, doublings, first_pair, next_k_tile
from tritongemm.device.views import View, with_plane
from tritongemm.kernels.gemm.sm80_mma import configs, host
from tritongemm.kernels.gemm.spec import SIZES, gemm_kernel


class Operand(NamedTuple):
    first: Block  # its depth counts words
    stages: gl.tuple


@gluon.jit
def _make_operand(
    index: Index | None, rows: gl.tensor, size: gl.tensor, k_size: gl.tensor, WORD: gl.constexpr,
    OPERAND: gl.constexpr, STAGES: gl.constexpr,
) -> Operand:  # fmt: skip
    COPY: gl.constexpr = OPERAND.copy_layout
    ROWS: gl.constexpr = rows.numel
    # Within one allocation the compiler cannot tell stages apart, and adds barriers between them.
    stages: gl.tuple = ()
    for _ in gl.static_range(STAGES):
        stages += (gl.allocate_shared_memory(WORD, [ROWS, OPERAND.words], OPERAND.shared_layout),)
    words = gl.arange(0, OPERAND.words, gl.SliceLayout(0, COPY))[None, :]
    return Operand(first_block(index, rows[:, None], words, size, k_size), stages)


@gluon.jit
def _copy_k_tile(
    view: View, index: Index | None, operand: Operand, tile: Tile, plane: gl.tensor, k: gl.tensor,
    STAGE: gl.constexpr, BLOCK_K: gl.constexpr,
) -> None:  # fmt: skip
    WORDS: gl.constexpr = operand.first.depth.shape[1]
    word = (tile.k + k) // BLOCK_K * WORDS if WORDS < BLOCK_K else tile.k + k
    copy_strided(
        view,
        with_plane(tile.batch, plane),
        block_at(index, operand.first, word),
        operand.stages[(STAGE + len(operand.stages)) % len(operand.stages)],
    )


@gluon.jit
def _compute_tile(
    a_view: View, b_view: View, out: View, inputs: MainloopInputs, epilogue: Epilogue,
    scalars: Scalars, schedule: Schedule, tile: Tile, TRAITS: gl.constexpr,
) -> None:  # fmt: skip
    BLOCK_M: gl.constexpr = TRAITS.block_m
    BLOCK_N: gl.constexpr = TRAITS.block_n
    BLOCK_K: gl.constexpr = TRAITS.block_k
    STAGES: gl.constexpr = TRAITS.stages
    MMAS: gl.constexpr = TRAITS.mmas_per_k_tile
    WORD: gl.constexpr = a_view.base.dtype.element_ty
    depth = tile.k_tiles * BLOCK_K
    end = gl.minimum(tile.k_end, tile.k + depth)  # copies run ahead, and past this they give zeros
    a_end = gl.cdiv(end, BLOCK_K // TRAITS.a.words)
    b_end = gl.cdiv(end, BLOCK_K // TRAITS.b.words)
    pdl_wait(TRAITS.pdl)
    if inputs.grouped:
        barrier()  # other warps may still be reading the last tile's stages
    rows = tile.row + gl.arange(0, BLOCK_M, gl.SliceLayout(1, TRAITS.a.copy_layout))
    places = gl.arange(0, BLOCK_N, gl.SliceLayout(1, TRAITS.b.copy_layout))
    columns = rows_of_b(tile, places, TRAITS.gate_run, b_view.row_run)
    a = _make_operand(inputs.a.gather, rows, tile.m, a_end, WORD, TRAITS.a, STAGES)
    b = _make_operand(inputs.b.gather, columns, tile.n, b_end, WORD, TRAITS.b, STAGES)

    # The prologue fills all stages but one.
    copy_k, copy_pair = 0, first_pair(schedule)
    for stage in gl.static_range(STAGES - 1):
        _copy_k_tile(a_view, inputs.a.gather, a, tile, copy_pair[0], copy_k, stage, BLOCK_K)
        _copy_k_tile(b_view, inputs.b.gather, b, tile, copy_pair[1], copy_k, stage, BLOCK_K)
        async_copy.commit_group()
        copy_k, copy_pair = next_k_tile(schedule, copy_k, copy_pair, depth)
    async_copy.wait_group(STAGES - 2)
    barrier()

    acc = gl.zeros(TRAITS.shape, WORD, TRAITS.layout)
    x, y = TRAITS.load_fragments(a.stages[0], b.stages[0], 0, TRAITS)
    mma_k, pair = 0, first_pair(schedule)
    for _ in range(0, count_passes(schedule) * tile.k_tiles, STAGES):
        for stage in gl.static_range(STAGES):
            _copy_k_tile(a_view, inputs.a.gather, a, tile, copy_pair[0], copy_k, stage - 1, BLOCK_K)
            _copy_k_tile(b_view, inputs.b.gather, b, tile, copy_pair[1], copy_k, stage - 1, BLOCK_K)
            async_copy.commit_group()
            copy_k, copy_pair = next_k_tile(schedule, copy_k, copy_pair, depth)
            # Fragments load one MMA ahead, across a stage's end too, which hides the barrier.
            for i in gl.static_range(1, MMAS + 1):
                if i == MMAS:
                    async_copy.wait_group(STAGES - 2)
                    barrier()
                following = TRAITS.load_fragments(
                    a.stages[(stage + i // MMAS) % STAGES],
                    b.stages[(stage + i // MMAS) % STAGES],
                    i % MMAS,
                    TRAITS,
                )
                acc = TRAITS.mma(x, y, acc, TRAITS.mma_types)
                x, y = following
            if schedule.planes is not None:
                mma_k, next_planes = next_k_tile(schedule, mma_k, pair, depth)
                if doublings(pair, next_planes) > 0:
                    acc += acc
                pair = next_planes
    async_copy.wait_group(0)

    pdl_launch_dependents(TRAITS.pdl)
    acc = acc.reshape(BLOCK_M, BLOCK_N)
    apply_epilogue_and_store(acc, out, epilogue, scalars, tile, TRAITS.subtile_n)


@triton.autotune(configs.CONFIGS, key=["key"], prune_configs_by=PRUNE, do_bench=do_bench)
@gemm_kernel(host.SPEC)
@gluon.jit(do_not_specialize=SIZES)
def mma_sync_gemm(
    a: View, b: View, out: View, inputs: MainloopInputs, epilogue: Epilogue,
    alpha: gl.float64, beta: gl.float64, batch: gl.tuple, split_k_tiles: gl.tensor,
    m: gl.tensor, n: gl.tensor, k: gl.tensor, planes: gl.tuple, TRAITS: gl.constexpr,
) -> None:  # fmt: skip
    """Computes `out = epilogue(a @ b.T)` with `cp.async` and `mma.sync`.

    `a` is `[M, K]` and `b` is `[N, K]`, in words: a float, or 32 bits of integers. Integer
    operands are K-major and aligned, float32 ones MN-major and aligned, and float64 ones may have
    any strides. A program computes one tile. Every warp copies its share of each k-tile, and
    multiplies its own part of the tile.
    """
    for_each_tile(
        _compute_tile,
        (a, b, out, inputs, epilogue, Scalars(alpha, beta)),
        Schedule(
            batch=batch, m=m, n=n, k=k, split_k_tiles=split_k_tiles,
            block_m=TRAITS.block_m, block_n=TRAITS.block_n, block_k=TRAITS.block_k,
            planes=planes, row_offsets=inputs.row_offsets, k_offsets=inputs.k_offsets,
            triangle=inputs.triangle, limit=inputs.limit,
        ),
        TRAITS,
    )  # fmt: skip
