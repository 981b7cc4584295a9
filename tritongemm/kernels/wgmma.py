"""The warp-specialised Hopper loop, in Gluon: 1-bit planes, bytes, 16-bit floats and TF32."""

import math
from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from tritongemm.device.barriers import make_barriers
from tritongemm.device.epilogue import PACKED_STRIP, Epilogue, Output, Scalars, Target
from tritongemm.device.loaders import fetch_tiled, fetch_tiled_bits
from tritongemm.device.outbox import STACK, Outbox
from tritongemm.device.ring import Ring
from tritongemm.device.scheduler import Schedule
from tritongemm.device.views import Tiled
from tritongemm.device.warpgroups import run_warps
from tritongemm.hardware import WGMMA
from tritongemm.kernels import instructions, loop
from tritongemm.kernels.binding import TensorMap, bind_view, tma_can_store, triton_dtype
from tritongemm.problem import Layout, Problem, Runner, ceil_div
from tritongemm.relaunch import Binder
from tritongemm.tuning.rules import MAX_STAGES, Demands
from tritongemm.tuning.tile import TileConfig

# height, width, bytes of K, warps, stages
_TILES: tuple[loop.TileRow, ...] = (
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
_ASM_LINE_BYTES = 128  # the widest swizzle
_BOOKKEEPING_BYTES = 2048  # barriers, and the arguments of the other warps


class _Crew(NamedTuple):
    """How a program's warps share the SM's registers."""

    registers: int  # for each thread that multiplies
    helper_warps: tuple[int, ...]  # any that drain each warpgroup's outbox, then the ring's filler
    helper_registers: int
    widest: int  # instruction: ptxas refuses 256 columns to a program of 16 warps


# By the count of warpgroups, and whether helpers drain the result.
_CREWS = {
    (1, False): _Crew(232, (1,), 40, 256),
    (2, False): _Crew(232, (1,), 40, 256),
    (3, False): _Crew(160, (1,), 32, 128),
    (1, True): _Crew(232, (4, 1), 56, 256),
    (2, True): _Crew(216, (2, 2, 1), 40, 128),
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
    BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr, BLOCK_K: gl.constexpr, planes: gl.tuple,
    a_matrices: gl.tuple, A_TRANSPOSED: gl.constexpr, FETCH_A: gl.constexpr,
    b_matrices: gl.tuple, B_TRANSPOSED: gl.constexpr, FETCH_B: gl.constexpr,
    out_matrices: gl.tuple, STRIP: gl.constexpr, OUTBOX: gl.constexpr,
    OUTBOX_LAYOUT: gl.constexpr, HELD: gl.constexpr,
    ACCUMULATOR: gl.constexpr, STAGES: gl.constexpr, WARPGROUPS: gl.constexpr, LAG: gl.constexpr,
    WIDEST: gl.constexpr, ASM_TYPES: gl.constexpr, WARPS: gl.constexpr, REGISTERS: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:  # fmt: skip
    PANELS: gl.constexpr = 1 if b_extra is None else 2
    STACKED: gl.constexpr = (BLOCK_M + BLOCK_N) // a.block_type.shape[1]
    run_warps(
        Ring(
            a=_allocate(STAGES * (WARPGROUPS if ASM_TYPES is None else STACKED), a),
            b=[_allocate(STAGES, panel) for panel in (b, b_extra)[: PANELS * (ASM_TYPES is None)]],
            barriers=make_barriers(STAGES, WARPGROUPS),
            stages=STAGES,
            warpgroups=WARPGROUPS,
            lag=LAG,
            accumulator=ACCUMULATOR,
            widest=WIDEST,
            asm_types=ASM_TYPES,
        ),
        Tiled(a, a_matrices, A_TRANSPOSED),
        [Tiled(panel, b_matrices, B_TRANSPOSED) for panel in (b, b_extra)[:PANELS]],
        Output(out, out_matrices, epilogue, Scalars(alpha, beta), STRIP),
        [
            Outbox(
                gl.allocate_shared_memory(epilogue.out_dtype, OUTBOX, OUTBOX_LAYOUT),
                make_barriers(OUTBOX[0], 1) if out_matrices is None else (),
            )
            if OUTBOX_LAYOUT is not None
            else ()
            for _ in (0, 1, 2)[:WARPGROUPS]
        ],
        Schedule(batch, span, m, n, k, planes, BLOCK_M, BLOCK_N, BLOCK_K),
        FETCH_A,
        FETCH_B,
        HELD,
        WARPS,
        REGISTERS,
        OVERLAP,
    )


def _serves(problem: Problem) -> bool:
    typed = problem.a.bits <= 16 or problem.precision == "tf32"
    typed &= problem.path in (None, "planes", "int8")
    return problem.gpu.wgmma and typed and problem.k > 0 and not problem.needs_int64


def _is_drained(problem: Problem) -> bool:
    # Gluon has no float64 descriptor.
    return not tma_can_store(problem.out) or problem.out.dtype == torch.float64


def _tiles(problem: Problem) -> list[loop.TileRow]:
    rows = _TILES
    if instructions.is_beyond_triton(problem):  # the same bytes in flight, in shorter lines
        shortened = [
            (m, n, min(k, _ASM_LINE_BYTES), w, s * ceil_div(k, _ASM_LINE_BYTES))
            for m, n, k, w, s in rows
        ]
        rows = tuple(dict.fromkeys(shortened))
    return loop.in_elements(rows, instructions.operand_bits(problem))


def _warpgroup_rows(tile: TileConfig) -> int:
    return ceil_div(tile.block_m * WGMMA.warps, tile.num_warps)


def _strip(problem: Problem, tile: TileConfig) -> int:
    """Columns per store: 8 KiB for a warpgroup, and no more than a panel."""
    if problem.out.packing:
        return PACKED_STRIP.value
    columns = 2**13 // (_warpgroup_rows(tile) * problem.out.dtype.itemsize)
    return min(tile.extra_n or tile.block_n, max(16, columns))


def _ring_bytes(problem: Problem, tile: TileConfig) -> int:
    return tile.num_stages * loop.stage_bytes(problem, tile)


def _outbox_bytes(problem: Problem, tile: TileConfig, buffers: int) -> int:
    """Of all warpgroups."""
    size = 0 if problem.out.packing else problem.out.dtype.itemsize
    return buffers * tile.height * _strip(problem, tile) * size


def _shared_bytes(problem: Problem, tile: TileConfig, buffers: int) -> int:
    return _ring_bytes(problem, tile) + _outbox_bytes(problem, tile, buffers) + _BOOKKEEPING_BYTES


def _widest(problem: Problem, tile: TileConfig) -> int:
    """The most columns that one instruction takes."""
    crew = _CREWS.get((tile.height // _warpgroup_rows(tile), _is_drained(problem)))
    wide = problem.a.dtype.is_floating_point or instructions.is_beyond_triton(problem)
    return crew.widest if crew and wide else 128  # Gluon's int8 stops there


def _demands(problem: Problem, tile: TileConfig) -> Demands:
    bits, columns = instructions.operand_bits(problem), min(tile.block_n, _widest(problem, tile))
    warpgroups = 2 if tile.num_warps > WGMMA.warps else 1
    third_warpgroup = warpgroups == 2 and tile.block_m == 2 * WGMMA.m
    name, deepest, least_stages = WGMMA.spell(bits), 256, 2
    if instructions.is_beyond_triton(problem):
        name, deepest = instructions.spell(WGMMA, problem), 8 * _ASM_LINE_BYTES // bits
        stage = max(1, loop.stage_bytes(problem, tile))  # the ring must be the largest allocation
        least_stages = max(2, _outbox_bytes(problem, tile, buffers=1) // stage + 1)
    narrowest = loop.least_width(problem, 2 * WGMMA.n)
    return Demands(
        instruction=name.replace("N", str(columns)),
        block_m=(warpgroups * WGMMA.m, 256),
        block_n=(narrowest, 256),
        block_k=(WGMMA.depth(bits), deepest),
        num_warps=(WGMMA.warps, 2 * WGMMA.warps),
        num_stages=(least_stages, MAX_STAGES),
        shared_bytes=_shared_bytes(problem, tile, buffers=1),
        accumulator_bytes=problem.accumulator.itemsize,
        extra_m=(WGMMA.m,) if third_warpgroup else (),
        extra_n=[width for width in (16, 32, 64, 128) if narrowest <= width < tile.block_n],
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
    return _CREWS[tile.height // _warpgroup_rows(tile), _is_drained(problem)]


def _count_buffers(problem: Problem, tile: TileConfig) -> int:
    """As many as fit. A divisor of the strips, so that each strip always has the same buffer."""
    if problem.out.packing:
        return 0
    room = problem.gpu.shared_bytes - _shared_bytes(problem, tile, buffers=0)
    if instructions.is_beyond_triton(problem):
        room = min(room, _ring_bytes(problem, tile) - 1)
    strips = tile.width // _strip(problem, tile)
    divisors = (count for count in range(strips, 0, -1) if strips % count == 0)
    return next(count for count in divisors if _outbox_bytes(problem, tile, count) <= room)


def _held_strips(problem: Problem, tile: TileConfig) -> int:
    """All SMs finish their tiles together, so a strip with no free buffer would wait on L2."""
    if problem.count_tiles(tile.height, tile.width) <= problem.gpu.sm_count or problem.terms.c:
        return 0
    rows, strip = _warpgroup_rows(tile), _strip(problem, tile)
    reserved = 24 + 16 * sum(map(bool, (*problem.terms, *problem.sums)))  # for each one's loads
    spare = max(0, _crew(problem, tile).registers - reserved - rows * tile.width // 128)
    held = min(tile.width // strip - _count_buffers(problem, tile), spare // (rows * strip // 128))
    return held if problem.count_steps(tile.block_k) > held else 0


def _operand(
    problem: Problem, layout: Layout, rows: int, block_k: int
) -> tuple[Binder, tuple[Any, ...]]:
    """Its binder, and the kernel's constants for it."""
    tensor_map = TensorMap.of(layout, problem.batch, rows, block_k)
    fetch = fetch_tiled_bits if layout.packing else fetch_tiled
    return _bind(tensor_map, layout.dtype), (
        tensor_map.matrix_strides,
        tensor_map.transposed,
        fetch,
    )


def _result(problem: Problem, tile: TileConfig) -> tuple[Binder, tuple[Any, ...]]:
    rows, strip = _warpgroup_rows(tile), _strip(problem, tile)
    buffers, out = _count_buffers(problem, tile), problem.out
    if out.packing:
        return bind_view(out), (None, strip, (), None)
    if _is_drained(problem):
        stacks = (buffers, rows * strip // STACK.value, STACK.value)
        return bind_view(out), (None, strip, stacks, gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
    tensor_map = TensorMap.of(out, problem.batch, rows, strip)
    outbox = (buffers, *tensor_map.block), _shared_layout(out.dtype, strip)
    return _bind(tensor_map, out.dtype), (tensor_map.matrix_strides, strip, *outbox)


def _prepare(problem: Problem, tile: TileConfig) -> Runner:
    a_rows, b_rows, extra_rows = _warpgroup_rows(tile), tile.block_n, tile.extra_n
    warpgroups, crew = tile.height // a_rows, _crew(problem, tile)
    # Warpgroups with long steps cover each other's waits, and free each stage a step sooner.
    lag = 0 if warpgroups > 1 and tile.height * tile.width >= 128 * 128 else 1
    asm_types = None
    if instructions.is_beyond_triton(problem):
        asm_types = instructions.operand_types(problem)
        a_rows = b_rows = math.gcd(tile.block_m, tile.extra_m, tile.block_n, tile.extra_n)
        extra_rows = 0

    bind_a, a = _operand(problem, problem.a, a_rows, tile.block_k)
    bind_b, b = _operand(problem, problem.b, b_rows, tile.block_k)
    bind_extra = extra_rows and _operand(problem, problem.b, extra_rows, tile.block_k)[0]
    bind_out, out = _result(problem, tile)
    helpers = len(crew.helper_warps)
    return loop.bind_loop(
        wgmma_gemm,
        problem,
        tile,
        (bind_a, bind_b, bind_extra or (lambda _: None), bind_out),
        *(*a, *b, *out, _held_strips(problem, tile)),
        *(triton_dtype(problem.accumulator), tile.num_stages, warpgroups, lag),
        *(_widest(problem, tile), asm_types),
        (4,) * (warpgroups - 1) + crew.helper_warps,  # Gluon sees to the first warpgroup
        (crew.registers,) * (warpgroups - 1) + (crew.helper_registers,) * helpers,
        programs=min(problem.count_tiles(tile.height, tile.width), problem.gpu.sm_count),
        num_warps=4,
    )


LOOP = loop.Loop(
    serves=_serves,
    needs="planes, bytes, float16, bfloat16 or TF32 on sm_90, and sizes from 1 to 2^30",
    takes=loop.tma_takes,
    tiles=_tiles,
    demands=_demands,
    prepare=_prepare,
    variant=_held_strips,
)
