"""What the `weights` kernel can implement, and how it is launched."""

import functools
from typing import Any

from tritongemm.autotune import cost_model
from tritongemm.autotune.rules import ResourceNeeds
from tritongemm.core.problem import Problem, Runner
from tritongemm.core.tile_config import TileConfig
from tritongemm.kernels.common.binding import bind_view
from tritongemm.kernels.gemm import tiling
from tritongemm.kernels.gemm.spec import KernelSpec
from tritongemm.kernels.gemm.weight_only import host


def _resource_needs(problem: Problem, tile: TileConfig) -> ResourceNeeds:
    needs = host.resource_needs(problem, tile, consumers=1, wgmma=False)
    occupancy = functools.partial(cost_model.residents, problem.gpu, tile)
    return host.with_cluster_sum(problem, tile, needs, occupancy)


def _sums_splits(problem: Problem, tile: TileConfig) -> bool:
    return _resource_needs(problem, tile).sums_in_cluster


def _prepare(kernel: Any, problem: Problem, tile: TileConfig) -> Runner:
    needs = _resource_needs(problem, tile)
    sums_splits, tile = needs.sums_in_cluster, host.as_run(problem, tile)
    blocks = host.stage_blocks(problem, tile, consumers=1)
    grid = tiling.grid(problem, tile, needs)
    return host.bind_weight_only(
        kernel,
        problem,
        tile,
        {name: bind_view(block.layout) for name, block in blocks.items()},
        TRAITS=host.traits(problem, tile, consumers=1, wgmma=False, sums_splits=sums_splits),
        **host.cluster_launch(problem, tile) if sums_splits else grid,
        num_warps=tile.num_warps,
    )


SPEC = KernelSpec(
    name="weights",
    can_implement=host.can_implement,
    requirements=f"a GPU, {host.REQUIREMENTS}",
    can_read=host.can_read,
    size_config=functools.partial(host.size_config, consumers=1),
    resource_needs=_resource_needs,
    prepare=_prepare,
    compiled_as=host.compiled_as,
    sums_splits=_sums_splits,
    widens=("planes", "nibbles"),
    scales_as_read=host.scales_as_read,
)
