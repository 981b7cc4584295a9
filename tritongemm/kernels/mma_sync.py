"""The warp-level loop, in Gluon, with `mma.sync` as inline asm: float64 on sm_90.

`tl.dot` picks a narrower instruction or schedules this one worse, depending on the release.
"""

from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from tritongemm.device.compat import barrier
from tritongemm.device.epilogue import Epilogue, Scalars, finish_and_store, split_columns
from tritongemm.device.fragments import WORDS, accumulator_layout, load_fragments
from tritongemm.device.loaders import fetch_strided
from tritongemm.device.ptx import admit_next_kernel, await_previous_kernel, mma_m16n8k8_f64
from tritongemm.device.scheduler import Schedule, Tile, count_steps, locate
from tritongemm.device.views import View, indices
from tritongemm.hardware import WIDE_FP64
from tritongemm.kernels import loop
from tritongemm.kernels.binding import bind_view
from tritongemm.problem import Layout, Problem, Runner
from tritongemm.tuning.rules import Demands
from tritongemm.tuning.tile import TileConfig

STRIP = gl.constexpr(32)

# block_m, block_n, bytes of K, warps, stages
_TILES = (
    (64, 128, 128, 4, 4),
    (128, 128, 128, 8, 4),
    (64, 64, 128, 4, 4),
    (64, 128, 128, 8, 4),
    (64, 32, 128, 4, 4),
    (32, 32, 256, 4, 4),
    (16, 64, 256, 4, 4),
    (16, 32, 256, 2, 4),
)


class Operand(NamedTuple):
    outer: gl.tensor
    depth: gl.tensor
    outer_size: gl.tensor
    stages: gl.tuple


@gluon.jit
def _operand(
    first: gl.tensor, size: gl.tensor, SHAPE: gl.constexpr, COPY: gl.constexpr, STAGES: gl.constexpr
) -> Operand:
    # A half-warp reads four words from each of four lines; this swizzle gives each its own banks.
    SHARED: gl.constexpr = gl.SwizzledSharedLayout(4, 1, 4, COPY.order)
    # Within one allocation the compiler cannot tell stages apart, and adds barriers between them.
    stages: gl.tuple = ()
    for _ in gl.static_range(STAGES):
        stages += (gl.allocate_shared_memory(gl.float64, SHAPE, SHARED),)
    return Operand(
        outer=(first + gl.arange(0, SHAPE[0], gl.SliceLayout(1, COPY)))[:, None],
        depth=gl.arange(0, SHAPE[1], gl.SliceLayout(0, COPY))[None, :],
        outer_size=size,
        stages=stages,
    )


@gluon.jit
def _fetch(
    view: View,
    operand: Operand,
    tile: Tile,
    k: gl.tensor,
    end: gl.tensor,
    STAGE: gl.constexpr,
    FETCH: gl.constexpr,
) -> None:
    FETCH(
        view,
        tile.batch,
        operand.outer,
        operand.depth,
        tile.k + k,
        operand.outer_size,
        end,
        operand.stages[STAGE],
    )


@gluon.jit(do_not_specialize=loop.SIZES)
def mma_sync_gemm(
    a_view: View, b_view: View, out: View, epilogue: Epilogue, alpha: gl.float64, beta: gl.float64,
    batch: gl.tuple, span: gl.tensor, m: gl.tensor, n: gl.tensor, k: gl.tensor,
    BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr, BLOCK_K: gl.constexpr,
    FETCH_A: gl.constexpr, FETCH_B: gl.constexpr, A_COPY: gl.constexpr, B_COPY: gl.constexpr,
    MMA: gl.constexpr, STAGES: gl.constexpr, WARPS_M: gl.constexpr, WARPS_N: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:  # fmt: skip
    LAYOUT: gl.constexpr = accumulator_layout(BLOCK_M, BLOCK_N, WARPS_M, WARPS_N)
    schedule = Schedule(batch, span, m, n, k, BLOCK_M, BLOCK_N, BLOCK_K)
    tile = locate(schedule, gl.program_id(0))
    depth = count_steps(schedule) * BLOCK_K
    end = gl.minimum(k, tile.k + depth)  # fetches run ahead, and past this they give zeros
    a = _operand(tile.row, m, [BLOCK_M, BLOCK_K], A_COPY, STAGES)
    b = _operand(tile.column, n, [BLOCK_N, BLOCK_K], B_COPY, STAGES)

    await_previous_kernel(OVERLAP)
    for stage in gl.static_range(STAGES - 1):
        _fetch(a_view, a, tile, stage * BLOCK_K, end, stage, FETCH_A)
        _fetch(b_view, b, tile, stage * BLOCK_K, end, stage, FETCH_B)
        async_copy.commit_group()
    async_copy.wait_group(STAGES - 2)
    barrier()

    acc = gl.zeros([BLOCK_M // 8, 8, BLOCK_N // 8, 8], gl.float64, LAYOUT)
    x, y = load_fragments(a.stages[0], b.stages[0], 0, LAYOUT)
    for start in range(0, depth, STAGES * BLOCK_K):
        for stage in gl.static_range(STAGES):
            ahead = start + (stage + STAGES - 1) * BLOCK_K
            _fetch(a_view, a, tile, ahead, end, (stage + STAGES - 1) % STAGES, FETCH_A)
            _fetch(b_view, b, tile, ahead, end, (stage + STAGES - 1) % STAGES, FETCH_B)
            async_copy.commit_group()
            # Fragments load one MMA ahead, across a stage's end too, which hides the barrier.
            for word in gl.static_range(WORDS, BLOCK_K + WORDS, WORDS):
                if word == BLOCK_K:
                    async_copy.wait_group(STAGES - 2)
                    barrier()
                following = load_fragments(
                    a.stages[(stage + word // BLOCK_K) % STAGES],
                    b.stages[(stage + word // BLOCK_K) % STAGES],
                    word % BLOCK_K,
                    LAYOUT,
                )
                acc = MMA(x, y, acc)
                x, y = following
    async_copy.wait_group(0)
    admit_next_kernel(OVERLAP)

    strips = split_columns(acc.reshape(BLOCK_M, BLOCK_N), STRIP)
    for i in gl.static_range(len(strips)):
        rows, columns = indices(tile.row, tile.column + i * STRIP, strips[i])
        finish_and_store(
            strips[i], out, epilogue, Scalars(alpha, beta), schedule, tile.batch, rows, columns
        )


def _serves(problem: Problem) -> bool:
    typed = problem.a.dtype == torch.float64
    return problem.gpu.wide_fp64_mma and typed and not problem.needs_int64


def _demands(problem: Problem, tile: TileConfig) -> Demands:
    mma, dtype = WIDE_FP64, problem.a.dtype
    # Each warp needs two accumulators. With one, ptxas omits the wait between a loop's last MMA
    # and its first, and a busy GPU loses terms of the sum.
    most_warps = min(8, tile.block_m // 4, tile.block_m * tile.block_n // (2 * mma.m * mma.n))
    return Demands(
        instruction=mma.spell(dtype),
        block_m=(mma.m, 256),
        block_n=(STRIP.value, 256),
        block_k=(2 * mma.depth(dtype), 64),  # fragments load one instruction ahead
        num_warps=(1, max(1, most_warps)),
        num_stages=(2, 8),
        shared_bytes=tile.num_stages * loop.stage_bytes(problem, tile),
        accumulator_bytes=problem.accumulator.itemsize,
    )


def _copy_layout(operand: Layout, outer: int, tile: TileConfig) -> gl.BlockedLayout:
    """Lanes side by side along the operand's contiguous axis, a vector each where it has them."""
    if along_outer := operand.row_stride == 1:
        operand = operand.transposed
    run = operand.vector if operand.rows_vectorized else 1
    lanes = min(32, (outer if along_outer else tile.block_k) // run)
    fields = ([1, run], [32 // lanes, lanes], [tile.num_warps, 1], [1, 0])
    return gl.BlockedLayout(*(field[::-1] if along_outer else field for field in fields))


def _prepare(problem: Problem, tile: TileConfig) -> Runner:
    warps_m = max(1, min(tile.block_m // 32, tile.num_warps // 2), tile.num_warps // 4)
    return loop.bind_loop(
        mma_sync_gemm,
        problem,
        tile,
        (bind_view(problem.a), bind_view(problem.b), bind_view(problem.out)),
        fetch_strided,
        fetch_strided,
        _copy_layout(problem.a, tile.block_m, tile),
        _copy_layout(problem.b, tile.block_n, tile),
        mma_m16n8k8_f64,
        tile.num_stages,
        warps_m,
        tile.num_warps // warps_m,
        programs=problem.count_tiles(tile.block_m, tile.block_n),
        num_warps=tile.num_warps,
    )


LOOP = loop.Loop(
    serves=_serves,
    needs="float64 on sm_90, and sizes below 2^30",
    takes=lambda problem, operand: True,
    tiles=lambda _: _TILES,
    demands=_demands,
    prepare=_prepare,
)
