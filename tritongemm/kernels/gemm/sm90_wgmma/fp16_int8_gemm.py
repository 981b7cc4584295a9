"""The warp-specialised Hopper loop, in Gluon: 1-bit planes, bytes, 16-bit floats and TF32."""

from typing import Any

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from tritongemm.core.hardware import WARP_THREADS, WGMMA
from tritongemm.core.layout import Layout
from tritongemm.core.problem import Problem, Runner
from tritongemm.core.tile_config import TileConfig
from tritongemm.device.epilogue.apply import Epilogue, Output, Scalars, DescriptorOrView
from tritongemm.device.indexing import Indices
from tritongemm.device.loaders import (
    allocate,
    fetch_strided,
    fetch_swizzled,
    fetch_tiled,
    fetch_tiled_bits,
)
from tritongemm.device.pipeline import STATIC_BYTES, make_barriers, make_static_barriers
from tritongemm.device.ptx.scalar import static_shared_memory
from tritongemm.device.scheduler import Schedule
from tritongemm.device.views import TmaView
from tritongemm.kernels.common.binding import (
    Buffer,
    TensorMap,
    bind_view,
    shared_layout,
    triton_dtype,
)
from tritongemm.kernels.convert.repack import aligned_layout
from tritongemm.kernels.gemm import integer_mma, tiling
from tritongemm.kernels.gemm.sm90_wgmma import configs as wgmma_tiles
from tritongemm.kernels.gemm.sm90_wgmma import multicast_boxes
from tritongemm.kernels.gemm.sm90_wgmma import resources as budget
from tritongemm.kernels.gemm.sm90_wgmma.consumer import run_warps
from tritongemm.kernels.gemm.sm90_wgmma.epilogue_store import STACK, Outbox
from tritongemm.kernels.gemm.sm90_wgmma.producer import Copied, Ring
from tritongemm.runtime.triton_internals import Binder

_LANES_IN_A_LINE = 8  # 128 bytes. With more, a thread would keep the addresses of more rows


@gluon.jit(do_not_specialize=(*tiling.SIZES, "first", "end"))
def wgmma_gemm(
    a: DescriptorOrView, b: DescriptorOrView, b_extra: tma.tensor_descriptor, out: DescriptorOrView,
    indices: Indices, epilogue: Epilogue, alpha: gl.float64, beta: gl.float64,
    first: gl.tensor, end: gl.tensor,
    batch: gl.tuple, span: gl.tensor, m: gl.tensor, n: gl.tensor, k: gl.tensor,
    BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr, BLOCK_K: gl.constexpr, planes: gl.tuple,
    a_matrices: gl.tuple, A_TRANSPOSED: gl.constexpr, FETCH_A: gl.constexpr,
    A_LANES: gl.constexpr, A_BUFFER: gl.constexpr,
    b_matrices: gl.tuple, B_TRANSPOSED: gl.constexpr, FETCH_B: gl.constexpr,
    B_LANES: gl.constexpr, B_BUFFER: gl.constexpr, EXTRA_BUFFER: gl.constexpr,
    out_matrices: gl.tuple, STRIP: gl.constexpr, OUTBOX: gl.constexpr,
    OUTBOX_LAYOUT: gl.constexpr, OUT_LANES: gl.constexpr, HELD: gl.constexpr,
    ACCUMULATOR: gl.constexpr, STAGES: gl.constexpr, WARPGROUPS: gl.constexpr, LAG: gl.constexpr,
    WRITERS: gl.constexpr, WIDEST: gl.constexpr, ASM_TYPES: gl.constexpr, WARPS: gl.constexpr,
    REGISTERS: gl.constexpr, FILLER: gl.constexpr, TEAMS: gl.constexpr, CLUSTER: gl.constexpr,
    LOADS: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    PANELS: gl.constexpr = 1 if b_extra is None else 2
    STACKED: gl.constexpr = (BLOCK_M + BLOCK_N) // A_BUFFER.lines
    DRAINED: gl.constexpr = FILLER > WARPGROUPS * TEAMS
    static = static_shared_memory(STATIC_BYTES) if DRAINED or LOADS is not None else 0
    run_warps(
        Ring(
            a=allocate(STAGES * (WARPGROUPS if ASM_TYPES is None else STACKED), A_BUFFER),
            b=[
                allocate(STAGES, panel)
                for panel in (B_BUFFER, EXTRA_BUFFER)[: PANELS * (ASM_TYPES is None)]
            ],
            barriers=make_barriers(STAGES, WRITERS, WARPGROUPS)
            if LOADS is None
            else make_static_barriers(static, 0, STAGES, 1, 4 * WARPGROUPS * CLUSTER),
            turns=make_barriers(1, 1, 1) if TEAMS > 1 else (),
            a_rows=A_BUFFER.length if A_TRANSPOSED else A_BUFFER.lines,
            depth=A_BUFFER.lines if A_TRANSPOSED else A_BUFFER.length,
            stages=STAGES,
            warpgroups=WARPGROUPS,
            lag=LAG,
            accumulator=ACCUMULATOR,
            widest=WIDEST,
            asm_types=ASM_TYPES,
            a_lanes=A_LANES,
            b_lanes=B_LANES,
            loads=LOADS,
        ),
        TmaView(a, a_matrices, A_TRANSPOSED)
        if A_LANES is None
        else Copied(a, indices.a, A_TRANSPOSED),
        [TmaView(panel, b_matrices, B_TRANSPOSED) for panel in (b, b_extra)[:PANELS]]
        if B_LANES is None
        else (Copied(b, indices.b, B_TRANSPOSED),),
        Output(out, out_matrices, epilogue, Scalars(alpha, beta), STRIP),
        [
            Outbox(
                ()
                if OUTBOX_LAYOUT is None
                else gl.allocate_shared_memory(epilogue.out_dtype, OUTBOX, OUTBOX_LAYOUT),
                make_static_barriers(
                    static, STAGES + seat * OUTBOX[0], OUTBOX[0], 128, 32 * WARPS[FILLER - 2]
                )
                if DRAINED
                else (),
                OUT_LANES,
                OUTBOX_LAYOUT is None,
            )
            for seat in (0, 1, 2)[: WARPGROUPS * TEAMS]
        ],
        Schedule(
            batch, span, m, n, k, planes, indices.row_offsets, indices.k_offsets, (first, end),
            BLOCK_M, BLOCK_N, BLOCK_K, CLUSTER, TEAMS,
        ),
        FETCH_A,
        FETCH_B,
        HELD,
        WARPS,
        REGISTERS,
        FILLER,
        PDL,
    )  # fmt: skip


def _serves(problem: Problem) -> bool:
    typed = problem.a.bits <= 16 or problem.precision == "tf32"
    typed &= problem.path in (None, "planes", "int8")
    sized = problem.k > 0 and not problem.needs_int64
    readable = _reads(problem) if problem.is_gather_scatter else not problem.conv or _slides(problem)
    return problem.gpu.wgmma and typed and sized and readable


def _flat_filters(problem: Problem, b: Layout) -> Layout | None:
    """A row for each filter, as TMA fetches them, if its taps lie end to end."""
    length, per_element = problem.tap_length, b.per_element
    if not b.rows_vectorized or b.row_stride * per_element != length:
        return None
    return b._replace(rows=problem.n, columns=problem.k, row_stride=problem.k // per_element)


def _slides(problem: Problem) -> bool:
    b = problem.b if problem.b.packing else aligned_layout(problem.b, problem.batch)
    return _flat_filters(problem, b) is not None


def _takes(problem: Problem, operand: Layout) -> bool:
    if problem.conv:
        return _flat_filters(problem, operand) is not None
    return problem.is_gather_scatter or tiling.tma_takes(problem, operand)


def _reads(problem: Problem) -> bool:
    """An indexed product's operands are never repacked."""
    a, b = problem.a, problem.b
    in_vectors = [
        x.rows_vectorized or (x.dtype.itemsize == 2 and x.transposed.rows_vectorized)
        if copied
        else tiling.tma_takes(problem, x)
        for x, copied in zip((a, b), budget.copied(problem), strict=True)
    ]
    return all(in_vectors) and not problem.indices.k_weights


def _bind(tensor_map: TensorMap, dtype: torch.dtype) -> Binder:
    return tensor_map.bind(TensorDescriptor, shared_layout(dtype, tensor_map.block[-1]))


def _operand(
    problem: Problem, layout: Layout, rows: int, block_k: int, copied: bool = False
) -> tuple[Binder, tuple[Any, ...]]:
    """Its binder, and the kernel's constants for it."""
    tensor_map = TensorMap.of(layout, problem.batch, rows, block_k)
    _, lines, length = tensor_map.block
    buffer = Buffer.of(layout.dtype, lines, length)
    if copied:
        layout, depth = layout.stored, block_k // layout.per_element
        lanes = tiling.copy_layout(layout, rows, depth, WGMMA.warps, _LANES_IN_A_LINE)
        copy = fetch_swizzled if integer_mma.needs_inline_asm(problem) else fetch_strided
        return bind_view(layout), (None, tensor_map.transposed, copy, lanes, buffer)
    fetch = fetch_tiled_bits if layout.packing else fetch_tiled
    constants = (tensor_map.matrix_strides, tensor_map.transposed, fetch, None, buffer)
    return _bind(tensor_map, layout.dtype), constants


def _result(problem: Problem, tile: TileConfig) -> tuple[Binder, tuple[Any, ...]]:
    rows, strip = budget.warpgroup_rows(tile), budget.strip_width(problem, tile)
    buffers, out = budget.count_buffers(problem, tile), problem.out
    if budget.bypasses_outbox(problem):
        return bind_view(out), (None, strip, (), None, None)
    if budget.is_drained(problem):
        stacks = (buffers, rows * strip // STACK.value, STACK.value)
        layout = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
        return bind_view(out), (None, strip, stacks, layout, None)
    outbox = (buffers, 1, rows, strip), shared_layout(out.dtype, strip)
    if budget.is_scattered(problem):
        lanes = tiling.copy_layout(out, rows, strip, WGMMA.warps, WARP_THREADS)
        return bind_view(out), (None, strip, *outbox, lanes)
    tensor_map = TensorMap.of(out, problem.batch, rows, strip)
    return _bind(tensor_map, out.dtype), (tensor_map.matrix_strides, strip, *outbox, None)


def _prepare(problem: Problem, tile: TileConfig) -> Runner:
    a_rows, b_rows, extra_rows = budget.warpgroup_rows(tile), tile.block_n, tile.extra_n
    warpgroups, crew = tile.height // a_rows, budget.crew_of(problem, tile)
    # Warpgroups with long steps cover each other's waits, and free each stage a step sooner.
    # A convolution's steps are short.
    covered = warpgroups > 1 and tile.height * tile.width >= 128 * 128 and not problem.conv
    asm_types = None
    if integer_mma.needs_inline_asm(problem):
        asm_types = integer_mma.operand_types(problem)
        a_rows = b_rows = budget.asm_block_lines(tile)
        extra_rows = 0

    copied = budget.copied(problem)
    writers = (not all(copied)) + any(copied) * WGMMA.warps * WARP_THREADS
    # Warps that round their copies hold one stage back, so a lag would leave a ring of two none.
    covered |= any(copied) and problem.precision == "tf32" and tile.num_stages == 2
    bind_a, a = _operand(problem, problem.a, a_rows, tile.block_k, copied[0])
    b_layout = (problem.conv and _flat_filters(problem, problem.b)) or problem.b
    bind_b, b = _operand(problem, b_layout, b_rows, tile.block_k, copied[1])
    bind_extra, extra = _operand(problem, b_layout, extra_rows or b_rows, tile.block_k)
    bind_out, out = _result(problem, tile)
    others = budget.count_seats(tile) - 1  # Gluon sees to the first warpgroup
    loads = multicast_boxes.loads(problem, tile) if tile.cluster > 1 else None
    helpers = crew.helper_warps + (multicast_boxes.SPARE_WARPS if loads else ())
    return tiling.bind_loop(
        wgmma_gemm,
        problem,
        tile,
        (bind_a, bind_b, bind_extra if extra_rows else lambda _: None, bind_out),
        *(*a, *b, extra[-1], *out, budget.held_strips(problem, tile)),
        *(triton_dtype(problem.accumulator), tile.num_stages, warpgroups, 1 - covered, writers),
        *(budget.widest_instruction(problem, tile), asm_types),
        (4,) * others + helpers,
        (crew.registers,) * others + (crew.helper_registers,) * len(helpers),
        *(others + len(crew.helper_warps), tile.teams, tile.cluster, loads),
        programs=tiling.persistent_programs(problem, tile),
        cluster=tile.cluster,
        static_bytes=budget.static_bytes(problem, tile),
        tf32=problem.precision == "tf32",
        launch_chunks=tiling.launch_chunks(problem, tile),
        per_element=(problem.a.per_element, 1),
        num_warps=4,
    )


LOOP = tiling.Loop(
    serves=_serves,
    needs="planes, bytes, float16, bfloat16 or TF32 on sm_90, and sizes from 1 to 2^30. With "
    "indices: no k_weights, and aligned lines along K, or for 16-bit types along either axis. To "
    "convolve: filters of one plane, or of bytes in over 8 channels",
    takes=_takes,
    tiles=wgmma_tiles.tiles,
    forms=wgmma_tiles.forms,
    demands=budget.demands,
    prepare=_prepare,
    variant=budget.held_strips,
)
