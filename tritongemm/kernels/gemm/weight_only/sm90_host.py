"""What the `weights_tma` kernel can implement, and how it is launched."""

from typing import Any

import triton
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from tritongemm.autotune.rules import ResourceNeeds
from tritongemm.core.hardware import THREAD_REGISTERS, WARP_THREADS, WGMMA
from tritongemm.core.problem import Problem, Runner
from tritongemm.core.rounding import ceil_div
from tritongemm.core.tile_config import TileConfig
from tritongemm.device.views import MatrixStrides
from tritongemm.kernels.common.binding import bind_view
from tritongemm.kernels.common.tensor_map import TensorMap
from tritongemm.kernels.gemm.spec import KernelSpec
from tritongemm.kernels.gemm.weight_only import host

_WARPGROUP_THREADS = WGMMA.warps * WARP_THREADS
_PRODUCER_REGISTERS = 32
_MOST_REGISTERS = 232
_WITH_SPARE_WARPS = (1, 1, 2)  # the producer, and the rest of its warpgroup
_LEAST_ROWS = 32  # with fewer, dequantizing takes longer than the MMAs
_MOST_PROGRAMS = 4  # on an SM


def _count_consumers(warps: int) -> int:
    return ceil_div(warps, WGMMA.warps)


def _uses_wgmma(tile: TileConfig) -> bool:
    """Up to 16 rows take `mma.sync`, which is fast enough, and never waits between chunks."""
    return tile.height > 16


def _producer_registers(problem: Problem, tile: TileConfig) -> int:
    """One that gathers keeps its rows' addresses, and one that seeks groups a little state."""
    if problem.indices.a:
        return 56 if tile.height <= 128 else 88
    return 40 if problem.row_groups else _PRODUCER_REGISTERS


def _registers(problem: Problem, tile: TileConfig, programs: int) -> tuple[int, int]:
    """Registers per thread at the launch, and those of a consumer once the producer gives up its
    own.
    """
    consumers, producer = _count_consumers(tile.num_warps), _producer_registers(problem, tile)
    at_launch = problem.gpu.registers // (programs * (consumers + 1) * _WARPGROUP_THREADS) // 8 * 8
    shared_out = (at_launch * (consumers + 1) - producer) // consumers // 8 * 8
    return at_launch, min(_MOST_REGISTERS, shared_out)


def _count_programs(problem: Problem, tile: TileConfig, shared_bytes: int) -> int:
    """The occupancy. ptxas needs room for one accumulator in the registers at the launch."""
    consumers = _count_consumers(tile.num_warps)
    mmas = ceil_div(tile.width, consumers * WGMMA.m)
    for programs in range(min(_MOST_PROGRAMS, problem.gpu.shared_bytes // shared_bytes), 1, -1):
        at_launch, later = _registers(problem, tile, programs)
        if at_launch >= tile.height // 2 + 32 and later >= mmas * (tile.height // 2 + 32) + 32:
            return programs
    return 1


def _resource_needs(problem: Problem, tile: TileConfig) -> ResourceNeeds:
    found = host.resource_needs(problem, tile, _count_consumers(tile.num_warps), _uses_wgmma(tile))
    found = host.with_cluster_sum(
        problem, tile, found, lambda needs: _count_programs(problem, tile, needs.shared_bytes)
    )
    (least_warps, most_warps), (_, widest) = found.num_warps, found.block_n
    return found._replace(
        block_n=(WGMMA.m, widest),
        num_warps=(max(WGMMA.warps, least_warps), max(WGMMA.warps, most_warps)),
        residents=_count_programs(problem, tile, found.shared_bytes),
    )


def _sums_splits(problem: Problem, tile: TileConfig) -> bool:
    return _resource_needs(problem, tile).sums_in_cluster


def _size_config(problem: Problem, config: triton.Config) -> TileConfig:
    return host.size_config(problem, config, _count_consumers(config.num_warps))


def _prepare(kernel: Any, problem: Problem, tile: TileConfig) -> Runner:
    consumers, needs = _count_consumers(tile.num_warps), _resource_needs(problem, tile)
    residents, sums_splits = needs.residents, needs.sums_in_cluster
    gathers, producer_registers = bool(problem.indices.a), _producer_registers(problem, tile)
    helpers = (WGMMA.warps,) if gathers else _WITH_SPARE_WARPS if sums_splits else (1,)
    at_launch, registers = _registers(problem, tile, residents)
    tiles, tile = problem.count_tiles(tile.height, tile.width), host.as_run(problem, tile)
    blocks = host.stage_blocks(problem, tile, consumers)
    tma_bytes = host.stage_bytes(problem, tile, consumers)
    binders, strides = {}, dict[str, Any](a=None)
    if gathers:
        binders["a"], tma_bytes = bind_view(problem.a), tma_bytes - blocks.pop("a").nbytes
    for name, block in blocks.items():
        batch = (*problem.batch, block.planes)[: len(block.layout.batch_strides)]
        tensor_map = TensorMap.of(block.layout, batch, block.lines, block.length)
        binders[name] = tensor_map.bind(TensorDescriptor, block.buffer.layout)
        strides[name] = tensor_map.matrix_strides
    traits = host.traits(
        problem,
        tile,
        consumers,
        _uses_wgmma(tile),
        sums_splits=sums_splits,
        roles=consumers + len(helpers),
        halvings=(tile.height // (2 * _LEAST_ROWS)).bit_length() if problem.row_groups else 0,
        gathers=gathers,
        producer_arrivals=1 + gathers * _WARPGROUP_THREADS,
        tma_bytes=tma_bytes,
        # The first consumer is Gluon's default partition, and the producer follows the others.
        worker_warps=(WGMMA.warps,) * (consumers - 1) + helpers,
        worker_registers=(registers,) * (consumers - 1) + (producer_registers,) * len(helpers),
    )
    grid = {"programs": min(tiles, residents * problem.gpu.sm_count)}
    return host.bind_weight_only(
        kernel,
        problem,
        tile,
        binders,
        strides=MatrixStrides(**strides),
        TRAITS=traits,
        **host.cluster_launch(problem, tile) if sums_splits else grid,
        num_warps=WGMMA.warps,
        **({"maxnreg": at_launch} if at_launch < THREAD_REGISTERS else {}),
    )


SPEC = KernelSpec(
    name="weights_tma",
    can_implement=lambda problem: problem.gpu.wgmma and host.can_implement(problem),
    requirements=f"sm_90, {host.REQUIREMENTS}",
    can_read=host.can_read,
    size_config=_size_config,
    resource_needs=_resource_needs,
    prepare=_prepare,
    compiled_as=host.compiled_as,
    sums_splits=_sums_splits,
    widens=("planes", "nibbles"),
    scales_as_read=host.scales_as_read,
)
