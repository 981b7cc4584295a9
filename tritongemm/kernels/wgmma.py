"""The warp-specialised Hopper loop, in Gluon: int8, float16, bfloat16 and TF32."""

from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from tritongemm.device.barriers import make_barriers
from tritongemm.device.epilogue import Epilogue, Output, Scalars, Target
from tritongemm.device.loaders import fetch_tiled
from tritongemm.device.outbox import STACK, Outbox
from tritongemm.device.scheduler import Schedule
from tritongemm.device.views import Tiled
from tritongemm.device.warpgroups import Ring, run_warps
from tritongemm.hardware import WGMMA
from tritongemm.kernels import loop
from tritongemm.kernels.binding import TensorMap, bind_view, tma_can_store, triton_dtype
from tritongemm.problem import Problem, Runner, ceil_div
from tritongemm.relaunch import Binder
from tritongemm.tuning.rules import MAX_STAGES, Demands
from tritongemm.tuning.tile import TileConfig

# height, width, bytes of K, warps, stages
_TILES = (
    (128, 256, 128, 8, 4),
    (256, 128, 128, 8, 4),
    (192, 256, 64, 8, 7),
    (192, 192, 128, 8, 4),
    (192, 128, 128, 8, 5),
    (192, 96, 128, 8, 6),
    (128, 192, 128, 8, 5),
    (128, 96, 128, 8, 7),
    (64, 96, 256, 4, 5),
    (256, 64, 128, 8, 5),
    (128, 128, 128, 8, 6),
    (128, 64, 256, 8, 4),
    (128, 64, 128, 8, 8),
    (64, 128, 256, 4, 4),
    (64, 128, 128, 4, 8),
    (64, 64, 256, 4, 6),
    (64, 32, 256, 4, 8),
)
_BOOKKEEPING_BYTES = 2048  # barriers, and the arguments of the other warps


class _Crew(NamedTuple):
    """How a program's warps share the SM's registers."""

    registers: int  # for each thread that multiplies
    helper_warps: tuple[int, ...]  # any that drain each warpgroup's outbox, then the ring's filler
    helper_registers: int
    widest: int  # instruction: ptxas refuses 256 columns to a program of 16 warps


# By the count of warpgroups, and whether TMA stores the result.
_CREWS = {
    (1, True): _Crew(232, (1,), 40, 256),
    (2, True): _Crew(232, (1,), 40, 256),
    (3, True): _Crew(160, (1,), 32, 128),
    (1, False): _Crew(232, (4, 1), 56, 256),
    (2, False): _Crew(216, (2, 2, 1), 40, 128),
}


@gluon.jit
def _allocate(
    COUNT: gl.constexpr, descriptor: tma.tensor_descriptor
) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(
        descriptor.dtype, [COUNT] + descriptor.block_type.shape, descriptor.layout
    )


@gluon.jit(do_not_specialize=loop.SIZES)
def wgmma_gemm(
    a: tma.tensor_descriptor, b: tma.tensor_descriptor, b_extra: tma.tensor_descriptor, out: Target,
    epilogue: Epilogue, alpha: gl.float64, beta: gl.float64,
    batch: gl.tuple, span: gl.tensor, m: gl.tensor, n: gl.tensor, k: gl.tensor,
    BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr, BLOCK_K: gl.constexpr,
    a_matrices: gl.tuple, A_TRANSPOSED: gl.constexpr, FETCH_A: gl.constexpr,
    b_matrices: gl.tuple, B_TRANSPOSED: gl.constexpr, FETCH_B: gl.constexpr,
    out_matrices: gl.tuple, STRIP: gl.constexpr, OUTBOX: gl.constexpr,
    OUTBOX_LAYOUT: gl.constexpr, HELD: gl.constexpr,
    ACCUMULATOR: gl.constexpr, STAGES: gl.constexpr, WARPGROUPS: gl.constexpr, LAG: gl.constexpr,
    WIDEST: gl.constexpr, WARPS: gl.constexpr, REGISTERS: gl.constexpr, OVERLAP: gl.constexpr,
) -> None:  # fmt: skip
    PANELS: gl.constexpr = 1 if b_extra is None else 2
    run_warps(
        Ring(
            a=_allocate(STAGES * WARPGROUPS, a),
            b=[_allocate(STAGES, panel) for panel in (b, b_extra)[:PANELS]],
            barriers=make_barriers(STAGES, WARPGROUPS),
            stages=STAGES,
            warpgroups=WARPGROUPS,
            lag=LAG,
            accumulator=ACCUMULATOR,
            widest=WIDEST,
        ),
        Tiled(a, a_matrices, A_TRANSPOSED),
        [Tiled(panel, b_matrices, B_TRANSPOSED) for panel in (b, b_extra)[:PANELS]],
        Output(out, out_matrices, epilogue, Scalars(alpha, beta), STRIP),
        [
            Outbox(
                gl.allocate_shared_memory(epilogue.out_dtype, OUTBOX, OUTBOX_LAYOUT),
                make_barriers(OUTBOX[0], 1) if out_matrices is None else (),
            )
            for _ in (0, 1, 2)[:WARPGROUPS]
        ],
        Schedule(batch, span, m, n, k, BLOCK_M, BLOCK_N, BLOCK_K),
        FETCH_A,
        FETCH_B,
        HELD,
        WARPS,
        REGISTERS,
        OVERLAP,
    )


def _serves(problem: Problem) -> bool:
    typed = problem.a.dtype.itemsize <= 2 or problem.precision == "tf32"
    return problem.gpu.wgmma and typed and problem.k > 0 and not problem.needs_int64


def _tma_stores(problem: Problem) -> bool:
    # Gluon has no float64 descriptor.
    return tma_can_store(problem.out) and problem.out.dtype != torch.float64


def _warpgroup_rows(tile: TileConfig) -> int:
    return ceil_div(tile.block_m * WGMMA.warps, tile.num_warps)


def _strip(problem: Problem, tile: TileConfig) -> int:
    """Columns per store: 8 KiB for a warpgroup, and no more than a panel."""
    columns = 2**13 // (_warpgroup_rows(tile) * problem.out.dtype.itemsize)
    return min(tile.extra_n or tile.block_n, max(16, columns))


def _shared_bytes(problem: Problem, tile: TileConfig, buffers: int) -> int:
    strips = buffers * tile.height * _strip(problem, tile) * problem.out.dtype.itemsize
    return tile.num_stages * loop.stage_bytes(problem, tile) + strips + _BOOKKEEPING_BYTES


def _widest(problem: Problem, tile: TileConfig) -> int:
    """The most columns that one instruction takes."""
    crew = _CREWS.get((tile.height // _warpgroup_rows(tile), _tma_stores(problem)))
    return crew.widest if crew and problem.a.dtype != torch.int8 else 128  # wider int8 is no faster


def _demands(problem: Problem, tile: TileConfig) -> Demands:
    dtype, columns = problem.a.dtype, min(tile.block_n, _widest(problem, tile))
    warpgroups = 2 if tile.num_warps > WGMMA.warps else 1
    third_warpgroup = warpgroups == 2 and tile.block_m == 2 * WGMMA.m
    return Demands(
        instruction=WGMMA.spell(dtype).replace("N", str(columns)),
        block_m=(warpgroups * WGMMA.m, 256),
        block_n=(2 * WGMMA.n, 256),
        block_k=(WGMMA.depth(dtype), 256),
        num_warps=(WGMMA.warps, 2 * WGMMA.warps),
        num_stages=(2, MAX_STAGES),
        shared_bytes=_shared_bytes(problem, tile, buffers=1),
        accumulator_bytes=problem.accumulator.itemsize,
        extra_m=(WGMMA.m,) if third_warpgroup else (),
        extra_n=[width for width in (16, 32, 64, 128) if width < tile.block_n],
        stored_by_tma=problem.out if tile.extra_m else None,
        persistent=True,
    )


def _shared_layout(dtype: torch.dtype, width: int) -> gl.NVMMASharedLayout:
    row_bytes = width * dtype.itemsize
    swizzle = min(128, row_bytes) if row_bytes >= 32 else 0
    return gl.NVMMASharedLayout(swizzle, 8 * dtype.itemsize, rank=3)


def _bind(tensor_map: TensorMap, dtype: torch.dtype) -> Binder:
    return tensor_map.bind(TensorDescriptor, _shared_layout(dtype, tensor_map.block[-1]))


def _crew(problem: Problem, tile: TileConfig) -> _Crew:
    return _CREWS[tile.height // _warpgroup_rows(tile), _tma_stores(problem)]


def _count_buffers(problem: Problem, tile: TileConfig) -> int:
    """As many as fit. A divisor of the strips, so that each strip always has the same buffer."""
    strips = tile.width // _strip(problem, tile)
    divisors = (count for count in range(strips, 0, -1) if strips % count == 0)
    return next(n for n in divisors if _shared_bytes(problem, tile, n) <= problem.gpu.shared_bytes)


def _held_strips(problem: Problem, tile: TileConfig) -> int:
    """All SMs finish their tiles together, so a strip with no free buffer would wait on L2."""
    if problem.count_tiles(tile.height, tile.width) <= problem.gpu.sm_count or problem.terms.c:
        return 0
    rows, strip = _warpgroup_rows(tile), _strip(problem, tile)
    reserved = 24 + 16 * sum(map(bool, problem.terms))  # each term's loads need some
    spare = max(0, _crew(problem, tile).registers - reserved - rows * tile.width // 128)
    held = min(tile.width // strip - _count_buffers(problem, tile), spare // (rows * strip // 128))
    return held if problem.count_steps(tile.block_k) > held else 0


def _prepare(problem: Problem, tile: TileConfig) -> Runner:
    rows = _warpgroup_rows(tile)
    warpgroups = tile.height // rows
    crew, widest = _crew(problem, tile), _widest(problem, tile)
    # Warpgroups with long steps cover each other's waits, and free each stage a step sooner.
    lag = 0 if warpgroups > 1 and tile.height * tile.width >= 128 * 128 else 1

    a = TensorMap.of(problem.a, problem.batch, rows, tile.block_k)
    b = TensorMap.of(problem.b, problem.batch, tile.block_n, tile.block_k)
    bind_extra = (
        _bind(TensorMap.of(problem.b, problem.batch, tile.extra_n, tile.block_k), problem.b.dtype)
        if tile.extra_n
        else lambda _: None
    )

    strip, out_dtype = _strip(problem, tile), problem.out.dtype
    buffers, held = _count_buffers(problem, tile), _held_strips(problem, tile)
    if _tma_stores(problem):
        out = TensorMap.of(problem.out, problem.batch, rows, strip)
        bind_out, out_matrices = _bind(out, out_dtype), out.matrix_strides
        outbox, outbox_layout = (buffers, *out.block), _shared_layout(out_dtype, strip)
    else:
        bind_out, out_matrices = bind_view(problem.out), None
        outbox = (buffers, rows * strip // STACK.value, STACK.value)
        outbox_layout = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])

    helpers = len(crew.helper_warps)
    return loop.bind_loop(
        wgmma_gemm,
        problem,
        tile,
        (_bind(a, problem.a.dtype), _bind(b, problem.b.dtype), bind_extra, bind_out),
        *(a.matrix_strides, a.transposed, fetch_tiled),
        *(b.matrix_strides, b.transposed, fetch_tiled),
        *(out_matrices, strip, outbox, outbox_layout, held),
        *(triton_dtype(problem.accumulator), tile.num_stages, warpgroups, lag, widest),
        (4,) * (warpgroups - 1) + crew.helper_warps,  # Gluon sees to the first warpgroup
        (crew.registers,) * (warpgroups - 1) + (crew.helper_registers,) * helpers,
        programs=min(problem.count_tiles(tile.height, tile.width), problem.gpu.sm_count),
        num_warps=4,
    )


LOOP = loop.Loop(
    serves=_serves,
    needs="int8, float16, bfloat16 or TF32 on sm_90, and sizes from 1 to 2^30",
    takes=loop.tma_takes,
    tiles=lambda _: _TILES,
    demands=_demands,
    prepare=_prepare,
    variant=_held_strips,
)
