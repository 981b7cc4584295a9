"""Chooses tiles in batch-invariant mode, where the order of a sum must not depend on M.

`wgmma` adds K's steps in order, whatever the tile's shape and on either side of the MMA. So any of
that kernel's tiles will do, if it splits K in the same way. Other kernels change their instruction
or their order with the tile, so there one tile serves every size.
"""

from tritongemm.autotune.shortlist import estimate_all
from tritongemm.core.layout import Layout
from tritongemm.core.problem import EpilogueInputs, Problem
from tritongemm.core.tile_config import Route, TileConfig
from tritongemm.kernels.dispatch import candidates, whole_gemm
from tritongemm.kernels.dispatch.registry import kernels_for
from tritongemm.kernels.dispatch.spaces import SELECTOR
from tritongemm.runtime.triton_internals import configs_of

_TYPICAL_ROWS = 128
_TYPICAL_ROWS_FOR_WEIGHTS = 64  # quantized weights mostly serve small batches


def _typical(problem: Problem) -> Problem:
    """The same weights, by a fixed count of aligned rows in each group, with no epilogue."""
    batch = problem.batch if problem.indices.offsets else (1,) * len(problem.batch)
    rows = _TYPICAL_ROWS_FOR_WEIGHTS if problem.is_weight_only else _TYPICAL_ROWS
    rows *= problem.row_groups or 1
    a, out = (
        Layout.dense(x.dtype, (1,) * len(batch), rows, x.columns)._replace(packing=x.packing)
        for x in (problem.a, problem.out)
    )
    return problem._replace(batch=batch, a=a, out=out, epilogue=EpilogueInputs(), triangle=None)


def tile_for(problem: Problem) -> TileConfig:
    if not whole_gemm.obstacle(problem, "wgmma", None):
        configs = configs_of(kernels_for(problem)["wgmma"])
        estimates = candidates.estimate(problem, Route("wgmma"), configs)
        return min(estimates, key=estimates.__getitem__)
    tiles = estimate_all(SELECTOR.space, _typical(problem))
    return next(tile for tile in tiles if candidates.is_legal(problem, tile))
