"""What the `weights` kernel can implement, and how it is launched."""

import functools
from typing import Any

from tritongemm.core.problem import Problem, Runner
from tritongemm.core.tile_config import TileConfig
from tritongemm.kernels.common.binding import bind_view
from tritongemm.kernels.gemm.spec import KernelSpec
from tritongemm.kernels.gemm.weight_only import host


def _prepare(kernel: Any, problem: Problem, tile: TileConfig) -> Runner:
    tile = host.as_run(problem, tile)
    blocks = host.stage_blocks(problem, tile, consumers=1)
    return host.bind_weight_only(
        kernel,
        problem,
        tile,
        {name: bind_view(block.layout) for name, block in blocks.items()},
        TRAITS=host.traits(problem, tile, consumers=1, wgmma=False),
        programs=problem.count_tiles(tile.height, tile.width),
        num_warps=tile.num_warps,
    )


SPEC = KernelSpec(
    name="weights",
    can_implement=host.can_implement,
    requirements=f"a GPU, {host.REQUIREMENTS}",
    can_read=host.can_read,
    size_config=functools.partial(host.size_config, consumers=1),
    resource_needs=functools.partial(host.resource_needs, consumers=1, wgmma=False),
    prepare=_prepare,
    compiled_as=host.compiled_as,
    widens=("planes", "nibbles"),
    stages_scales=True,
)
