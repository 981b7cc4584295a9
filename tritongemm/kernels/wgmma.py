"""The warp-specialised Hopper loop, in Gluon: int8, float16, bfloat16 and TF32."""

from collections.abc import Iterable

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from tritongemm.device.epilogue import Epilogue, Output, Scalars, Target
from tritongemm.device.loaders import fetch_tiled
from tritongemm.device.scheduler import Schedule
from tritongemm.device.views import Tiled
from tritongemm.device.warpgroups import Ring, run_warps
from tritongemm.kernels import loop
from tritongemm.kernels.binding import Binder, TensorMap, bind_view, tma_can_store, triton_dtype
from tritongemm.problem import Problem, Runner, ceil_div
from tritongemm.tuning.tile import TileConfig

# block_m, block_n, bytes of K, warps, stages
_TILES = (
    (128, 256, 128, 8, 4),
    (256, 128, 128, 8, 4),
    (128, 128, 128, 8, 6),
    (128, 64, 256, 8, 4),
    (128, 64, 128, 8, 8),
    (64, 128, 256, 4, 4),
    (64, 128, 128, 4, 8),
    (64, 64, 256, 4, 6),
    (64, 32, 256, 4, 8),
)
_BOOKKEEPING_BYTES = 2048  # barriers, and the arguments of the other warps


@gluon.jit
def _allocate(
    COUNT: gl.constexpr, descriptor: tma.tensor_descriptor
) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(
        descriptor.dtype, [COUNT] + descriptor.block_type.shape, descriptor.layout
    )


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@gluon.jit(do_not_specialize=loop.SIZES)
def wgmma_gemm(
    a: tma.tensor_descriptor, b: tma.tensor_descriptor, out: Target,
    epilogue: Epilogue, alpha: gl.float64, beta: gl.float64,
    batch: gl.tuple, splits: gl.tensor, m: gl.tensor, n: gl.tensor, k: gl.tensor,
    BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr, BLOCK_K: gl.constexpr,
    a_matrices: gl.tuple, A_TRANSPOSED: gl.constexpr, FETCH_A: gl.constexpr,
    b_matrices: gl.tuple, B_TRANSPOSED: gl.constexpr, FETCH_B: gl.constexpr,
    out_matrices: gl.tuple, STRIP: gl.constexpr, STRIP_LAYOUT: gl.constexpr,
    BUFFERS: gl.constexpr, HELD: gl.constexpr,
    ACCUMULATOR: gl.constexpr, STAGES: gl.constexpr, WARPGROUPS: gl.constexpr, LAG: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:  # fmt: skip
    run_warps(
        Ring(
            a=_allocate(STAGES * WARPGROUPS, a),
            b=_allocate(STAGES, b),
            full=_barriers(STAGES, 1),
            empty=_barriers(STAGES, WARPGROUPS),
            stages=STAGES,
            warpgroups=WARPGROUPS,
            lag=LAG,
            accumulator=ACCUMULATOR,
        ),
        Tiled(a, a_matrices, A_TRANSPOSED),
        Tiled(b, b_matrices, B_TRANSPOSED),
        Output(out, out_matrices, epilogue, Scalars(alpha, beta), STRIP),
        Schedule(batch, splits, m, n, k, BLOCK_M, BLOCK_N, BLOCK_K),
        FETCH_A,
        FETCH_B,
        STRIP_LAYOUT,
        BUFFERS,
        HELD,
        OVERLAP,
    )


def _serves(problem: Problem) -> bool:
    typed = problem.a.dtype.itemsize <= 2 or problem.precision == "tf32"
    return problem.gpu.wgmma and typed and problem.k > 0 and not problem.needs_int64


def _strip(problem: Problem, tile: TileConfig) -> int:
    """Columns per store: 8 KiB for a warpgroup."""
    rows = tile.block_m * 4 // tile.num_warps
    return min(tile.block_n, max(16, 2**13 // (rows * problem.out.dtype.itemsize)))


def _shared_bytes(problem: Problem, tile: TileConfig, buffers: int) -> int:
    strips = buffers * tile.block_m * _strip(problem, tile) * problem.out.dtype.itemsize
    return tile.num_stages * loop.stage_bytes(problem, tile) + strips + _BOOKKEEPING_BYTES


def _broken_rules(problem: Problem, tile: TileConfig) -> Iterable[str]:
    if tile.num_warps not in (4, 8):
        yield f"num_warps is {tile.num_warps} and must be 4 or 8: one or two warpgroups"
        return
    yield from loop.within("block_m", tile.block_m, 16 * tile.num_warps, 256)
    yield from loop.within("block_n", tile.block_n, 16, 256)
    yield from loop.within("block_k", tile.block_k, 32 // problem.a.dtype.itemsize, 256)
    yield from loop.within("num_stages", tile.num_stages, 2, 32)
    yield from loop.fits_registers(problem, tile)
    yield from loop.fits_shared_memory(problem, _shared_bytes(problem, tile, buffers=1))


def _shared_layout(dtype: torch.dtype, width: int) -> gl.NVMMASharedLayout:
    row_bytes = width * dtype.itemsize
    swizzle = min(128, row_bytes) if row_bytes >= 32 else 0
    return gl.NVMMASharedLayout(swizzle, 8 * dtype.itemsize, rank=3)


def _bind(tensor_map: TensorMap, dtype: torch.dtype) -> Binder:
    return tensor_map.bind(TensorDescriptor, _shared_layout(dtype, tensor_map.block[-1]))


def _held_strips(problem: Problem, tile: TileConfig, unbuffered: int) -> int:
    """All SMs finish their tiles together, so a strip with no free buffer would wait on L2."""
    if problem.count_tiles(tile.block_m, tile.block_n) <= problem.gpu.sm_count or problem.terms.c:
        return 0
    spare_registers = 80 - 16 * sum(map(bool, problem.terms))  # each term's loads need some
    registers = tile.block_m * _strip(problem, tile) // (32 * tile.num_warps)
    steps = ceil_div(problem.k, tile.block_k * problem.splits)
    held = min(unbuffered, spare_registers // registers)
    return held if steps > held else 0


def _prepare(problem: Problem, tile: TileConfig) -> Runner:
    warpgroups = tile.num_warps // 4
    rows = tile.block_m // warpgroups
    a = TensorMap.of(problem.a, problem.batch, rows, tile.block_k)
    b = TensorMap.of(problem.b, problem.batch, tile.block_n, tile.block_k)
    # Two warpgroups with long steps cover each other's waits, and free each stage a step sooner.
    lag = 0 if warpgroups == 2 and tile.block_m * tile.block_n >= 128 * 128 else 1

    strip, out_dtype = _strip(problem, tile), problem.out.dtype
    strips = buffers = tile.block_n // strip
    while _shared_bytes(problem, tile, buffers) > problem.gpu.shared_bytes:
        buffers //= 2
    if tma_can_store(problem.out) and out_dtype != torch.float64:  # Gluon has no such descriptor
        out = TensorMap.of(problem.out, problem.batch, rows, strip)
        bind_out, out_matrices = _bind(out, out_dtype), out.matrix_strides
        held = _held_strips(problem, tile, strips - buffers)
    else:
        bind_out, out_matrices = bind_view(problem.out), None
        # Plain stores keep addresses in registers, which leaves none for both terms and strips.
        held = 0 if any(problem.terms) else _held_strips(problem, tile, strips)

    return loop.bind_loop(
        wgmma_gemm,
        problem,
        tile,
        (_bind(a, problem.a.dtype), _bind(b, problem.b.dtype), bind_out),
        *(a.matrix_strides, a.transposed, fetch_tiled),
        *(b.matrix_strides, b.transposed, fetch_tiled),
        *(out_matrices, strip, _shared_layout(out_dtype, strip), buffers, held),
        *(triton_dtype(problem.accumulator), tile.num_stages, warpgroups, lag),
        programs=min(problem.count_tiles(tile.block_m, tile.block_n), problem.gpu.sm_count),
        num_warps=4,
    )


LOOP = loop.Loop(
    serves=_serves,
    needs="int8, float16, bfloat16 or TF32 on sm_90, and sizes from 1 to 2^30",
    takes=loop.tma_takes,
    tiles=lambda _: _TILES,
    broken_rules=_broken_rules,
    prepare=_prepare,
)
