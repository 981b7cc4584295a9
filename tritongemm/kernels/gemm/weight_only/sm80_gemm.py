"""The weights loop for every GPU, in Gluon: `cp.async`, decoding in registers, and `mma.sync`."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from tritongemm.core.hardware import WARP_THREADS
from tritongemm.core.layout import VECTOR_BYTES
from tritongemm.core.problem import Problem, Runner
from tritongemm.core.tile_config import TileConfig
from tritongemm.device.epilogue.apply import Epilogue, Output, Scalars, DescriptorOrView
from tritongemm.device.gluon_compat import barrier
from tritongemm.device.indexing import Block, Indices
from tritongemm.device.loaders import fetch_strided
from tritongemm.device.ptx.scalar import pdl_launch_dependents, pdl_wait
from tritongemm.device.scheduler import Schedule, Tile, locate
from tritongemm.device.views import View, as_matrix
from tritongemm.kernels.common.binding import bind_view
from tritongemm.kernels.gemm import tiling
from tritongemm.kernels.gemm.weight_only import host as plan
from tritongemm.kernels.gemm.weight_only.mainloop import (
    Stages,
    allocate_stages,
    begin_tile,
    fill_stage,
    multiply_stage,
    write_tile,
)

# height, width, block_k, warps, programs on an SM
_TILES = (
    (16, 64, 512, 4, 4),
    (16, 128, 512, 8, 2),
    (16, 64, 256, 4, 2),
    (16, 64, 256, 2, 4),
    (16, 32, 256, 2, 4),
    (32, 128, 256, 4, 2),
    (32, 64, 256, 4, 2),
    (64, 256, 128, 8, 1),
    (64, 128, 128, 4, 2),
    (64, 64, 128, 4, 2),
    (128, 128, 128, 4, 1),
)


@gluon.constexpr_function
def _copy_layout(length: int, bits: int, warps: int) -> gl.BlockedLayout:
    run = 8 * VECTOR_BYTES // bits
    lanes = min(WARP_THREADS, length // run)
    return gl.BlockedLayout([1, run], [WARP_THREADS // lanes, lanes], [warps, 1], [1, 0])


@gluon.jit
def _fetch(
    view: View, batch: gl.tuple, corner: gl.tuple, ends: gl.tuple,
    block: gl.shared_memory_descriptor, WARPS: gl.constexpr,
) -> None:  # fmt: skip
    LANES: gl.constexpr = _copy_layout(block.shape[2], block.dtype.primitive_bitwidth, WARPS)
    lines = corner[0] + gl.arange(0, block.shape[1], gl.SliceLayout(1, LANES))[:, None]
    depth = gl.arange(0, block.shape[2], gl.SliceLayout(0, LANES))[None, :]
    fetch_strided(view, batch, Block(lines, depth, corner[1], *ends), as_matrix(block, False))


@gluon.jit
def _one_tile(
    stages: Stages, a: View, b: View, terms: gl.tuple, out: Output, tile: Tile,
    OUT_LANES: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    COUNT: gl.constexpr = stages.count
    WARPS: gl.constexpr = stages.mma.warps_per_cta[0]
    pdl_wait(PDL)
    for step in gl.static_range(COUNT - 1):
        fill_stage(stages, step, a, b, terms, tile, step, _fetch, WARPS)
        async_copy.commit_group()
    acc = begin_tile(stages, out, tile, 0)
    stage, free = 0, COUNT - 1
    for step in range(tile.k_tiles):
        async_copy.wait_group(COUNT - 2)
        barrier()
        fill_stage(stages, free, a, b, terms, tile, step + (COUNT - 1), _fetch, WARPS)
        async_copy.commit_group()
        acc = multiply_stage(acc, stages, stage, 0)
        stage, free = gl.where(stage == COUNT - 1, 0, stage + 1), stage
    async_copy.wait_group(0)
    barrier()  # the epilogue may reuse stages that other warps were still filling with zeros
    pdl_launch_dependents(PDL)
    write_tile(acc, out, tile, 0, OUT_LANES)


@gluon.jit(do_not_specialize=tiling.SIZES)
def weights_gemm(
    a: View, b: View, first_term: View, second_term: View, out: DescriptorOrView,
    indices: Indices, epilogue: Epilogue, alpha: gl.float64, beta: gl.float64,
    batch: gl.tuple, span: gl.tensor, m: gl.tensor, n: gl.tensor, k: gl.tensor,
    BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr, BLOCK_K: gl.constexpr, planes: gl.tuple,
    A_BUFFER: gl.constexpr, B_BUFFER: gl.constexpr, FIRST_BUFFER: gl.constexpr,
    SECOND_BUFFER: gl.constexpr, STAGES: gl.constexpr, FORMAT: gl.constexpr, MMA: gl.constexpr,
    STRIP: gl.constexpr, OUT_LANES: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    a_blocks, b_blocks, term_blocks = allocate_stages(
        A_BUFFER, B_BUFFER, FIRST_BUFFER, SECOND_BUFFER, STAGES, 1, FORMAT
    )
    _one_tile(
        Stages(a_blocks, b_blocks, term_blocks, STAGES, 1, FORMAT, MMA),
        a,
        b,
        (first_term, second_term)[: FORMAT.has_alpha + FORMAT.zeroed],
        Output(out, None, epilogue, Scalars(alpha, beta), STRIP),
        locate(
            Schedule(batch, span, m, n, k, None, None, None, None, BLOCK_M, BLOCK_N, BLOCK_K),
            gl.program_id(0),
        ),
        OUT_LANES,
        PDL,
    )


def _prepare(problem: Problem, tile: TileConfig) -> Runner:
    return plan.bind(
        weights_gemm,
        problem,
        tile,
        lambda layout, *_: (bind_view(layout), ()),
        teams=1,
        wgmma=False,
        programs=problem.count_tiles(tile.height, tile.width),
        num_warps=tile.num_warps,
    )


LOOP = tiling.Loop(
    serves=plan.serves,
    needs=f"a GPU, {plan.NEEDS}",
    takes=plan.takes,
    tiles=lambda problem: plan.tiles(problem, _TILES, lambda _: 1),
    demands=lambda problem, tile: plan.demands(problem, tile, teams=1, wgmma=False),
    prepare=_prepare,
    variant=lambda problem, tile: plan.as_run(problem, tile).block_m,
    widens=("planes", "nibbles"),
    stages_terms=True,
)
