"""The weights loop for Hopper, in Gluon: one warp runs TMA, and up to four warpgroups decode.

Warpgroups meet only at the stages' barriers, so one multiplies while another decodes.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from tritongemm.autotune.rules import ResourceNeeds
from tritongemm.core.hardware import THREAD_REGISTERS, WARP_THREADS, WGMMA
from tritongemm.core.layout import Layout
from tritongemm.core.problem import Problem, Runner
from tritongemm.core.rounding import ceil_div
from tritongemm.core.tile_config import TileConfig
from tritongemm.device.epilogue.apply import Epilogue, Output, Scalars, DescriptorOrView
from tritongemm.device.gluon_compat import barrier
from tritongemm.device.indexing import Indices
from tritongemm.device.loaders import fetch_tiled
from tritongemm.device.pipeline import Barriers, make_barriers
from tritongemm.device.ptx.scalar import pdl_launch_dependents, pdl_wait
from tritongemm.device.scheduler import Schedule, count_work, locate
from tritongemm.device.views import TmaView
from tritongemm.kernels.common.binding import Buffer, TensorMap
from tritongemm.kernels.gemm import tiling
from tritongemm.kernels.gemm.sm90_wgmma.producer import advance
from tritongemm.kernels.gemm.weight_only import host as plan
from tritongemm.kernels.gemm.weight_only.mainloop import (
    Stages,
    allocate_stages,
    begin_tile,
    fill_stage,
    multiply_stage,
    write_tile,
)
from tritongemm.runtime.triton_internals import Binder

_TEAM_THREADS = WGMMA.warps * WARP_THREADS
_FILLER_REGISTERS = 32
_MOST_REGISTERS = 232
_MOST_PROGRAMS = 4  # on an SM

# height, width, block_k, warps, programs on an SM
_TILES = (
    (16, 128, 512, 8, 2),
    (16, 64, 512, 4, 2),
    (16, 64, 512, 4, 1),
    (16, 64, 256, 4, 4),
    (32, 256, 256, 16, 1),
    (32, 128, 256, 8, 2),
    (32, 64, 256, 4, 3),
    (64, 256, 256, 16, 1),
    (64, 128, 256, 8, 2),
    (64, 64, 256, 4, 2),
    (128, 256, 256, 8, 1),
    (128, 128, 256, 8, 1),
    (128, 64, 128, 4, 2),
    (256, 128, 128, 8, 1),
)


@gluon.jit
def _fetch(
    tiled: TmaView, batch: gl.tuple, corner: gl.tuple, ends: gl.tuple,
    block: gl.shared_memory_descriptor, arrival: gl.shared_memory_descriptor,
) -> None:  # fmt: skip
    fetch_tiled(TmaView(*tiled), batch, corner[0], corner[1], arrival, block)


@gluon.jit
def _play_role(
    stages: Stages, barriers: Barriers, a: TmaView, b: TmaView, terms: gl.tuple, out: Output,
    schedule: Schedule, STAGE_BYTES: gl.constexpr, OUT_LANES: gl.constexpr, PDL: gl.constexpr,
    TEAM: gl.constexpr,
) -> None:  # fmt: skip
    FILLS: gl.constexpr = stages.teams == TEAM
    stage, phase = 0, 1 if FILLS else 0
    for work in range(gl.program_id(0), count_work(schedule), gl.num_programs(0)):
        tile = locate(schedule, work)
        pdl_wait(PDL)
        if FILLS:
            for step in range(tile.k_tiles):
                mbarrier.wait(barriers.empty.index(stage), phase)
                full = barriers.full.index(stage)
                mbarrier.expect(full, STAGE_BYTES)
                fill_stage(stages, stage, a, b, terms, tile, step, _fetch, full)
                stage, phase = advance(stage, phase, stages.count)
        else:
            acc = begin_tile(stages, out, tile, TEAM)
            for _ in range(tile.k_tiles):
                mbarrier.wait(barriers.full.index(stage), phase)
                acc = multiply_stage(acc, stages, stage, TEAM)
                barrier()  # one thread frees the stage for all four warps
                mbarrier.arrive(barriers.empty.index(stage))
                stage, phase = advance(stage, phase, stages.count)
            write_tile(acc, out, tile, TEAM, OUT_LANES)
    if FILLS:
        pdl_launch_dependents(PDL)


@gluon.jit
def _run_warps(
    stages: Stages, a: TmaView, b: TmaView, terms: gl.tuple, out: Output, schedule: Schedule,
    STAGE_BYTES: gl.constexpr, OUT_LANES: gl.constexpr, WARPS: gl.constexpr,
    REGISTERS: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    barriers = make_barriers(stages.count, 1, stages.teams)
    gl.warp_specialize(
        [
            (
                _play_role,
                (stages, barriers, a, b, terms, out, schedule, STAGE_BYTES, OUT_LANES, PDL, i),
            )
            for i in (0, 1, 2, 3, 4)[: stages.teams + 1]
        ],
        WARPS,
        REGISTERS,
    )


@gluon.jit(do_not_specialize=tiling.SIZES)
def weights_tma_gemm(
    a: tma.tensor_descriptor, b: tma.tensor_descriptor, first_term: tma.tensor_descriptor,
    second_term: tma.tensor_descriptor, out: DescriptorOrView,
    indices: Indices, epilogue: Epilogue, alpha: gl.float64, beta: gl.float64,
    batch: gl.tuple, span: gl.tensor, m: gl.tensor, n: gl.tensor, k: gl.tensor,
    BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr, BLOCK_K: gl.constexpr, planes: gl.tuple,
    a_matrices: gl.tuple, b_matrices: gl.tuple, first_matrices: gl.tuple, second_matrices: gl.tuple,
    A_BUFFER: gl.constexpr, B_BUFFER: gl.constexpr, FIRST_BUFFER: gl.constexpr,
    SECOND_BUFFER: gl.constexpr, STAGES: gl.constexpr, FORMAT: gl.constexpr, MMA: gl.constexpr,
    STRIP: gl.constexpr, OUT_LANES: gl.constexpr, STAGE_BYTES: gl.constexpr, WARPS: gl.constexpr,
    REGISTERS: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    TEAMS: gl.constexpr = len(WARPS)
    a_blocks, b_blocks, term_blocks = allocate_stages(
        A_BUFFER, B_BUFFER, FIRST_BUFFER, SECOND_BUFFER, STAGES, TEAMS, FORMAT
    )
    _run_warps(
        Stages(a_blocks, b_blocks, term_blocks, STAGES, TEAMS, FORMAT, MMA),
        TmaView(a, a_matrices, False),
        TmaView(b, b_matrices, False),
        (TmaView(first_term, first_matrices, False), TmaView(second_term, second_matrices, False))[
            : FORMAT.has_alpha + FORMAT.zeroed
        ],
        Output(out, None, epilogue, Scalars(alpha, beta), STRIP),
        Schedule(batch, span, m, n, k, None, None, None, None, BLOCK_M, BLOCK_N, BLOCK_K),
        STAGE_BYTES,
        OUT_LANES,
        WARPS,
        REGISTERS,
        PDL,
    )


def _count_teams(warps: int) -> int:
    return ceil_div(warps, WGMMA.warps)


def _uses_wgmma(tile: TileConfig) -> bool:
    """With so few columns, `mma.sync` has time to spare, and does not wait between chunks."""
    return tile.block_m > 16


def _registers(problem: Problem, teams: int, programs: int) -> tuple[int, int]:
    """A thread's at the launch, and then those of a thread that multiplies."""
    at_launch = problem.gpu.registers // (programs * (teams + 1) * _TEAM_THREADS) // 8 * 8
    shared_out = (at_launch * (teams + 1) - _FILLER_REGISTERS) // teams // 8 * 8
    return at_launch, min(_MOST_REGISTERS, shared_out)


def _count_programs(problem: Problem, tile: TileConfig, shared_bytes: int) -> int:
    """On one SM. ptxas wants room for one accumulator in the count at the launch."""
    teams = _count_teams(tile.num_warps)
    mmas = ceil_div(tile.block_n, teams * WGMMA.m)
    for programs in range(min(_MOST_PROGRAMS, problem.gpu.shared_bytes // shared_bytes), 1, -1):
        at_launch, later = _registers(problem, teams, programs)
        if at_launch >= tile.block_m // 2 + 32 and later >= mmas * (tile.block_m // 2 + 32) + 32:
            return programs
    return 1


def _demands(problem: Problem, tile: TileConfig) -> ResourceNeeds:
    found = plan.demands(problem, tile, _count_teams(tile.num_warps), _uses_wgmma(tile))
    return found._replace(
        block_n=(WGMMA.m, found.block_n[1]),
        num_warps=(max(WGMMA.warps, found.num_warps[0]), max(WGMMA.warps, found.num_warps[1])),
        residents=_count_programs(problem, tile, found.shared_bytes),
    )


def _source(
    layout: Layout, batch: tuple[int, ...], buffer: Buffer
) -> tuple[Binder, tuple[Any, ...]]:
    tensor_map = TensorMap.of(layout, batch, buffer.lines, buffer.length)
    return tensor_map.bind(TensorDescriptor, buffer.layout), (tensor_map.matrix_strides,)


def _prepare(problem: Problem, tile: TileConfig) -> Runner:
    teams, residents = _count_teams(tile.num_warps), _demands(problem, tile).residents
    at_launch, registers = _registers(problem, teams, residents)
    tiles = problem.count_tiles(tile.height, tile.width)
    return plan.bind(
        weights_tma_gemm,
        problem,
        tile,
        _source,
        teams,
        _uses_wgmma(tile),
        plan.stage_bytes(problem, plan.as_run(problem, tile), teams),
        (WGMMA.warps,) * (teams - 1) + (1,),  # Gluon sees to the first warpgroup
        (registers,) * (teams - 1) + (_FILLER_REGISTERS,),
        programs=min(tiles, residents * problem.gpu.sm_count),
        num_warps=WGMMA.warps,
        **({"maxnreg": at_launch} if at_launch < THREAD_REGISTERS else {}),
    )


LOOP = tiling.Loop(
    serves=lambda problem: problem.gpu.wgmma and plan.serves(problem),
    needs=f"sm_90, {plan.NEEDS}",
    takes=plan.takes,
    tiles=lambda problem: plan.tiles(problem, _TILES, _count_teams),
    demands=_demands,
    prepare=_prepare,
    variant=lambda problem, tile: plan.as_run(problem, tile).block_m,
    widens=("planes", "nibbles"),
    stages_terms=True,
)
