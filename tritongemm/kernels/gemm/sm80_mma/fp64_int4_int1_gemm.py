"""The warp-level loop, in Gluon, with `mma.sync` as inline asm: integers, and float64 on sm_90.

Counted in words, every such instruction takes the same fragments, so one loop serves them all.
For float64, `tl.dot` picks a narrower instruction or schedules this one worse.
"""

from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from tritongemm.autotune.rules import ResourceNeeds
from tritongemm.core.hardware import INTERPRETER, MMA_SYNC, WARP_THREADS, WIDE_FP64, Instruction
from tritongemm.core.layout import WORD_BYTES, Layout
from tritongemm.core.problem import Problem, Runner
from tritongemm.core.tile_config import TileConfig
from tritongemm.device.epilogue.apply import Epilogue, Scalars, finish_and_store
from tritongemm.device.gluon_compat import barrier
from tritongemm.device.indexing import Block, Index, Indices, block_at, first_block
from tritongemm.device.loaders import fetch_strided
from tritongemm.device.ptx import scalar
from tritongemm.device.ptx.mma_fragments import accumulator_layout, load_fragments
from tritongemm.device.ptx.scalar import pdl_launch_dependents, pdl_wait
from tritongemm.device.scheduler import Schedule, Tile, for_each_tile
from tritongemm.device.subbyte.bit_planes import count_passes, doublings, first_pair, next_step
from tritongemm.device.views import View, with_plane
from tritongemm.kernels.common.binding import as_elements, bind_view, reinterpreting
from tritongemm.kernels.gemm import integer_mma, tiling
from tritongemm.runtime.triton_internals import Binder

_STRIP = 32

# By the bits of an operand.
_MMAS = {
    1: scalar.mma_m16n8k256_b1,
    4: scalar.mma_m16n8k64_int4,
    8: scalar.mma_m16n8k32_int8,
    64: scalar.mma_m16n8k8_f64,
}

# block_m, block_n, bytes of K, warps, stages
_FP64_TILES = (
    (64, 128, 128, 4, 4),
    (128, 128, 128, 8, 4),
    (64, 64, 128, 4, 4),
    (64, 128, 128, 8, 4),
    (64, 32, 128, 4, 4),
    (32, 32, 256, 4, 4),
    (16, 64, 256, 4, 4),
    (16, 32, 256, 2, 4),
)
_INDEXED_FP64_TILES = ((64, 64, 128, 4, 3),)  # one more program for each SM hides a slow scatter
_INTEGER_TILES = (
    (128, 256, 128, 8, 3),
    (128, 128, 128, 4, 3),
    (128, 128, 64, 4, 3),
    (64, 128, 128, 4, 4),
    (64, 64, 128, 4, 4),
    (64, 64, 64, 4, 3),
    (32, 128, 128, 4, 4),
    (32, 64, 128, 4, 4),
    (32, 32, 128, 4, 4),
    (32, 32, 64, 4, 3),
    (16, 128, 128, 4, 4),
    (16, 64, 256, 4, 4),
    (16, 64, 128, 4, 4),
    (16, 32, 256, 2, 4),
    (16, 32, 128, 2, 3),
    (16, 32, 64, 2, 3),
)
# Short lines, since a thread keeps the window of each row that it copies.
_CONVOLUTION_TILES = (
    (256, 128, 64, 8, 3),
    (128, 128, 64, 4, 3),
    (256, 64, 64, 8, 3),
    (128, 64, 64, 4, 3),
    (128, 64, 64, 4, 2),
    (64, 64, 128, 4, 3),
    (64, 64, 64, 4, 3),
    (64, 32, 128, 4, 3),
    (32, 32, 128, 2, 4),
    (32, 32, 128, 2, 3),
    (16, 32, 128, 2, 3),
)
# Every word has an address of its own, which leaves no registers for more than 64 sums.
_SHORT_TAP_TILES = (
    (128, 128, 64, 8, 2),
    (128, 64, 64, 4, 2),
    (128, 64, 64, 8, 2),
    (128, 32, 64, 4, 2),
    (64, 64, 64, 4, 3),
    (64, 32, 64, 4, 2),
)
_SEARCH_TILES = ((128, 128, 128, 4, 2), (64, 128, 128, 4, 2), (16, 128, 128, 4, 2))


class Operand(NamedTuple):
    first: Block  # its depth counts words
    stages: gl.tuple


@gluon.constexpr_function
def _swizzle(word_bits: int, words: int, order: list[int]) -> gl.SwizzledSharedLayout:
    """Lanes read four words from each of several lines at once. This gives each its own banks."""
    if word_bits == 64:
        return gl.SwizzledSharedLayout(4, 1, 4, order)
    return gl.SwizzledSharedLayout(4, max(1, 32 // words), min(8, words // 4), order)


@gluon.jit
def _operand(
    index: Index | None,
    corner: gl.tensor,
    size: gl.tensor,
    k_size: gl.tensor,
    WORD: gl.constexpr,
    SHAPE: gl.constexpr,
    COPY: gl.constexpr,
    STAGES: gl.constexpr,
) -> Operand:
    SHARED: gl.constexpr = _swizzle(WORD.primitive_bitwidth, SHAPE[1], COPY.order)
    # Within one allocation the compiler cannot tell stages apart, and adds barriers between them.
    stages: gl.tuple = ()
    for _ in gl.static_range(STAGES):
        stages += (gl.allocate_shared_memory(WORD, SHAPE, SHARED),)
    outer = (corner + gl.arange(0, SHAPE[0], gl.SliceLayout(1, COPY)))[:, None]
    words = gl.arange(0, SHAPE[1], gl.SliceLayout(0, COPY))[None, :]
    return Operand(first_block(index, outer, words, size, k_size), stages)


@gluon.jit
def _fetch(
    view: View, index: Index | None, operand: Operand, tile: Tile, plane: gl.tensor, k: gl.tensor,
    STAGE: gl.constexpr, BLOCK_K: gl.constexpr, FETCH: gl.constexpr,
) -> None:  # fmt: skip
    WORDS: gl.constexpr = operand.first.depth.shape[1]
    word = (tile.k + k) // BLOCK_K * WORDS if WORDS < BLOCK_K else tile.k + k
    FETCH(
        view,
        with_plane(tile.batch, plane),
        block_at(index, operand.first, word),
        operand.stages[(STAGE + len(operand.stages)) % len(operand.stages)],
    )


@gluon.jit
def _one_tile(
    a_view: View, b_view: View, out: View, indices: Indices, epilogue: Epilogue, scalars: Scalars,
    schedule: Schedule, tile: Tile,
    FETCH_A: gl.constexpr, A_WORDS: gl.constexpr, A_COPY: gl.constexpr, WIDEN_A: gl.constexpr,
    FETCH_B: gl.constexpr, B_WORDS: gl.constexpr, B_COPY: gl.constexpr, WIDEN_B: gl.constexpr,
    MMA: gl.constexpr, TYPES: gl.constexpr, MMAS: gl.constexpr, STAGES: gl.constexpr,
    LAYOUT: gl.constexpr, STRIP: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    BLOCK_M: gl.constexpr = schedule.block_m
    BLOCK_N: gl.constexpr = schedule.block_n
    BLOCK_K: gl.constexpr = schedule.block_k
    WORD: gl.constexpr = a_view.base.dtype.element_ty
    depth = tile.k_tiles * BLOCK_K
    end = gl.minimum(tile.k_end, tile.k + depth)  # fetches run ahead, and past this they give zeros
    a_end, b_end = gl.cdiv(end, BLOCK_K // A_WORDS), gl.cdiv(end, BLOCK_K // B_WORDS)

    pdl_wait(PDL)
    if indices.grouped:
        barrier()  # other warps may still be reading the last tile's stages
    a = _operand(indices.a, tile.row, tile.m, a_end, WORD, [BLOCK_M, A_WORDS], A_COPY, STAGES)
    b = _operand(indices.b, tile.column, tile.n, b_end, WORD, [BLOCK_N, B_WORDS], B_COPY, STAGES)
    ahead, pair_ahead = 0, first_pair(schedule)  # where the fetches are
    for stage in gl.static_range(STAGES - 1):
        _fetch(a_view, indices.a, a, tile, pair_ahead[0], ahead, stage, BLOCK_K, FETCH_A)
        _fetch(b_view, indices.b, b, tile, pair_ahead[1], ahead, stage, BLOCK_K, FETCH_B)
        async_copy.commit_group()
        ahead, pair_ahead = next_step(schedule, ahead, pair_ahead, depth)
    async_copy.wait_group(STAGES - 2)
    barrier()

    acc = gl.zeros([BLOCK_M // 8, 8, BLOCK_N // 8, 8], WORD, LAYOUT)
    x, y = load_fragments(a.stages[0], b.stages[0], 0, LAYOUT, WIDEN_A, WIDEN_B)
    reached, pair = 0, first_pair(schedule)  # and the MMAs
    for _ in range(0, count_passes(schedule) * tile.k_tiles, STAGES):
        for stage in gl.static_range(STAGES):
            _fetch(a_view, indices.a, a, tile, pair_ahead[0], ahead, stage - 1, BLOCK_K, FETCH_A)
            _fetch(b_view, indices.b, b, tile, pair_ahead[1], ahead, stage - 1, BLOCK_K, FETCH_B)
            async_copy.commit_group()
            ahead, pair_ahead = next_step(schedule, ahead, pair_ahead, depth)
            # Fragments load one MMA ahead, across a stage's end too, which hides the barrier.
            for i in gl.static_range(1, MMAS + 1):
                if i == MMAS:
                    async_copy.wait_group(STAGES - 2)
                    barrier()
                following = load_fragments(
                    a.stages[(stage + i // MMAS) % STAGES],
                    b.stages[(stage + i // MMAS) % STAGES],
                    i % MMAS,
                    LAYOUT,
                    WIDEN_A,
                    WIDEN_B,
                )
                acc = MMA(x, y, acc, TYPES)
                x, y = following
            if schedule.planes is not None:
                reached, next_planes = next_step(schedule, reached, pair, depth)
                if doublings(pair, next_planes) > 0:
                    acc += acc
                pair = next_planes
    async_copy.wait_group(0)
    pdl_launch_dependents(PDL)
    finish_and_store(acc.reshape(BLOCK_M, BLOCK_N), out, epilogue, scalars, tile, STRIP)


@gluon.jit(do_not_specialize=tiling.SIZES)
def mma_sync_gemm(
    a: View, b: View, out: View,
    indices: Indices, epilogue: Epilogue, alpha: gl.float64, beta: gl.float64,
    batch: gl.tuple, span: gl.tensor, m: gl.tensor, n: gl.tensor, k: gl.tensor,
    BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr, BLOCK_K: gl.constexpr, planes: gl.tuple,
    FETCH_A: gl.constexpr, A_WORDS: gl.constexpr, A_COPY: gl.constexpr, WIDEN_A: gl.constexpr,
    FETCH_B: gl.constexpr, B_WORDS: gl.constexpr, B_COPY: gl.constexpr, WIDEN_B: gl.constexpr,
    MMA: gl.constexpr, TYPES: gl.constexpr, MMAS: gl.constexpr, STAGES: gl.constexpr,
    WARPS_M: gl.constexpr, WARPS_N: gl.constexpr, STRIP: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    LAYOUT: gl.constexpr = accumulator_layout(BLOCK_M, BLOCK_N, WARPS_M, WARPS_N)
    for_each_tile(
        _one_tile,
        (a, b, out, indices, epilogue, Scalars(alpha, beta)),
        Schedule(
            batch, span, m, n, k, planes, indices.row_offsets, indices.k_offsets, None,
            BLOCK_M, BLOCK_N, BLOCK_K,
        ),
        (
            FETCH_A, A_WORDS, A_COPY, WIDEN_A, FETCH_B, B_WORDS, B_COPY, WIDEN_B,
            MMA, TYPES, MMAS, STAGES, LAYOUT, STRIP, PDL,
        ),
        PDL,
    )  # fmt: skip


def _is_integer(problem: Problem) -> bool:
    return not problem.a.dtype.is_floating_point


def _serves(problem: Problem) -> bool:
    fp64 = problem.gpu.wide_fp64_mma and problem.a.dtype == torch.float64
    integers = _is_integer(problem) and not problem.is_gather_scatter
    fits = problem.gpu != INTERPRETER and not problem.needs_int64  # which runs no Gluon
    return (fp64 or integers) and fits and not problem.indices.k_weights


def _takes(problem: Problem, operand: Layout) -> bool:
    if problem.has_short_taps:
        in_words = operand.base_aligned and operand.row_stride % WORD_BYTES == 0
        return in_words and (operand.columns % WORD_BYTES == 0 or operand.zero_padded)
    return operand.rows_vectorized or not _is_integer(problem)


def _tiles(problem: Problem) -> list[tiling.TileRow]:
    if not _is_integer(problem):
        return tiling.in_elements(_FP64_TILES + _INDEXED_FP64_TILES * problem.is_gather_scatter, 64)
    rows: tuple[tiling.TileRow, ...] = _INTEGER_TILES + _SEARCH_TILES * bool(problem.best_of)
    if problem.conv:
        rows = _SHORT_TAP_TILES if problem.has_short_taps else _CONVOLUTION_TILES
    if tiling.required_subtile_n(problem):  # each warp then spans the tile, and holds all of b's fragments
        rows = tuple(row for row in rows if row[1] <= 128)
    return tiling.in_elements(rows, min(problem.bits_in_a_pass))


def _instruction(problem: Problem) -> Instruction:
    return MMA_SYNC if _is_integer(problem) else WIDE_FP64


def _demands(problem: Problem, tile: TileConfig) -> ResourceNeeds:
    mma, bits = _instruction(problem), integer_mma.operand_bits(problem)
    # Each warp needs two accumulators. With one, ptxas omits the wait between a loop's last MMA
    # and its first, and a busy GPU loses terms of the sum.
    most_warps = min(8, tile.block_m // 4, tile.block_m * tile.block_n // (2 * mma.m * mma.n))
    most_mmas = 16 if _is_integer(problem) else 8  # of a stage; all stages are unrolled
    return ResourceNeeds(
        instruction=integer_mma.spell(mma, problem) if _is_integer(problem) else mma.spell(bits),
        block_m=(mma.m, 256),
        block_n=(tiling.least_width(problem, _STRIP), 256),
        # Fragments load one instruction ahead.
        block_k=(2 * mma.depth(bits), most_mmas * mma.depth(bits)),
        num_warps=(1, max(1, most_warps)),
        num_stages=(2, 8),
        shared_bytes=tile.num_stages * tiling.stage_bytes(problem, tile),
        accumulator_bytes=problem.accumulator.itemsize,
    )


def _per_word(layout: Layout) -> int:
    return (
        layout.packing.per_word if layout.packing else max(1, WORD_BYTES // layout.dtype.itemsize)
    )


def _operand_of(
    problem: Problem, layout: Layout, outer: int, tile: TileConfig
) -> tuple[Binder, tuple[Any, ...]]:
    """Its binder, and the kernel's constants for it."""
    width, bind = tile.block_k // _per_word(layout), bind_view(layout.stored)
    if layout.dtype.itemsize == 1:
        layout = as_elements(layout, torch.int32)
        bind = reinterpreting(bind_view(layout), layout.dtype)
    widen = layout.packing.dtype if layout.packing and problem.path == "widen" else None
    lanes = tiling.copy_layout(layout, outer, width, tile.num_warps, WARP_THREADS)
    if problem.has_short_taps:  # a word for each lane, from neighbouring pixels
        lanes = gl.BlockedLayout([1, 1], [8, 4], [tile.num_warps, 1], [1, 0])
    return bind, (fetch_strided, width, lanes, widen)


def _warps_along_m(problem: Problem, tile: TileConfig) -> int:
    if tiling.required_subtile_n(problem):  # the epilogue combines columns, which is cheap within a warp
        return min(tile.num_warps, tile.block_m // MMA_SYNC.m)
    return max(1, min(tile.block_m // 32, tile.num_warps // 2), tile.num_warps // 4)


def _prepare(problem: Problem, tile: TileConfig) -> Runner:
    warps_m = _warps_along_m(problem, tile)
    bind_a, a = _operand_of(problem, problem.a, tile.block_m, tile)
    bind_b, b = _operand_of(problem, problem.b, tile.block_n, tile)
    bits = integer_mma.operand_bits(problem)
    return tiling.bind_loop(
        mma_sync_gemm,
        problem,
        tile,
        (bind_a, bind_b, bind_view(problem.out)),
        *(*a, *b, _MMAS[bits]),
        integer_mma.operand_types(problem) if _is_integer(problem) else "f64.f64",
        tile.block_k // _instruction(problem).depth(bits),
        *(tile.num_stages, warps_m, tile.num_warps // warps_m),
        tiling.required_subtile_n(problem, min(tile.block_n, 2 * _STRIP)) or _STRIP,
        per_element=(_per_word(problem.a), _per_word(problem.b)),
        **tiling.grid(problem, tile, _demands(problem, tile)),
        num_warps=tile.num_warps,
    )


LOOP = tiling.Loop(
    serves=_serves,
    needs="integers on a GPU with no indices, or float64 on sm_90 with no k_weights; and sizes "
    "below 2^30",
    takes=_takes,
    tiles=_tiles,
    demands=_demands,
    prepare=_prepare,
    widens=("nibbles",),
)
