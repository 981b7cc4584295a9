"""Which loops and tiles a dense product tries."""

import dataclasses

from tritongemm.kernels import product
from tritongemm.problem import Problem
from tritongemm.tuning.autotune import Tuner
from tritongemm.tuning.tile import TileConfig


def is_legal(problem: Problem, tile: TileConfig) -> bool:
    return not any(product.broken_rules(problem, tile))


def candidates(problem):
    return [TileConfig(64,64,32,loop="pointer")]

def with_loop(problem: Problem, tile: TileConfig) -> TileConfig:
    return tile


tuned_product = Tuner(candidates, is_legal, product.prepare)
