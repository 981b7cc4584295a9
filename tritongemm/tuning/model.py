"""A rough cost model. It has only to put the best tile among the few that get timed."""

import torch

from tritongemm.problem import Layout, Problem, ceil_div
from tritongemm.tuning.tile import TileConfig

# In clocks, or bytes a clock. Fitted to timings of some 70 products on an H100.
LAUNCH = 2500
_SUM_LAUNCH = 750  # split-K's second kernel, which starts early
_TILE = 110
_STEP = 50
_POINTER_STEP = 200
_POINTER_SLOWDOWN = 1.1
_LOAD_LATENCY = 1150
_SM_BYTES = 180
_L2_BYTES_PER_SM = 80
_REQUEST_BYTES = 35
_STORE_BYTES = 90
_PARTIAL_TRIPS = 2.3
_PANEL_COLUMNS = 10  # a second panel reads A again, and costs as much as these
_IDLE_GAIN = 0.35  # of a last wave's idle time: the busy SMs get its power and bandwidth


def _rate(problem: Problem) -> float:
    rates = problem.gpu.rates
    by_precision = {"ieee": rates.float32, "tf32": rates.tf32, "tf32x3": rates.tf32 / 3}
    return {
        torch.int8: rates.int8,
        torch.float32: by_precision[problem.precision],
        torch.float64: rates.float64,
    }.get(problem.a.dtype, rates.half)


def _distinct_bytes(problem: Problem, layout: Layout) -> int:
    return layout.count_elements(problem.batch) * layout.dtype.itemsize


def _block_bytes(operand: Layout, block_outer: int, block_k: int) -> float:
    """What a step's load costs. Short runs waste L2 requests, and unaligned ones far more."""
    size, outer = operand.dtype.itemsize, min(block_outer, operand.rows)
    run = size * (outer if operand.row_stride == 1 else block_k)
    aligned = operand.rows_aligned or operand.transposed.rows_aligned
    return outer * block_k * (size if aligned else 8) * (1 + _REQUEST_BYTES / run)


def _soft_max(*limits: float) -> float:
    """Limits that lie close together slow each other."""
    return sum(limit**2.5 for limit in limits) ** 0.4


def clocks(problem: Problem, taken: Problem, tile: TileConfig) -> float:
    """The time of a product whose loop reads the operands of `taken`."""
    gpu, portable = problem.gpu, tile.loop == "pointer"
    tiles = problem.count_tiles(tile.height, tile.width) * tile.split_k
    idle = -tiles % gpu.sm_count / gpu.sm_count
    waves = ceil_div(tiles, gpu.sm_count) - _IDLE_GAIN * idle * (tiles > gpu.sm_count)

    columns = tile.width + _PANEL_COLUMNS * bool(tile.extra_n)
    multiply = tile.height * columns * tile.block_k / _rate(problem)
    loaded = _block_bytes(taken.a, tile.height, tile.block_k)
    loaded += _block_bytes(taken.b, tile.width, tile.block_k)
    sm_bytes = min(_SM_BYTES, _L2_BYTES_PER_SM * gpu.sm_count / min(tiles, gpu.sm_count))
    step = _soft_max(
        multiply * _POINTER_SLOWDOWN + _POINTER_STEP if portable else multiply + _STEP,
        loaded / sm_bytes,
        _LOAD_LATENCY / (tile.num_stages - 1),
    )
    out_size = (problem.accumulator if tile.split_k > 1 else problem.out.dtype).itemsize
    stored = min(tile.height, problem.m) * min(tile.width, problem.n) * out_size
    steps = ceil_div(problem.k, tile.block_k * tile.split_k)
    on_chip = waves * (steps * step + stored / _STORE_BYTES + _TILE)

    moved = sum(_distinct_bytes(problem, x) for x in (problem.a, problem.b, problem.out))
    total = LAUNCH + _soft_max(on_chip, moved / gpu.memory_bytes_per_clock)
    if tile.split_k > 1:
        total += _SUM_LAUNCH + _PARTIAL_TRIPS * tiles * stored / gpu.memory_bytes_per_clock
    for source, target in ((problem.a, taken.a), (problem.b, taken.b)):
        if source != target:
            total += LAUNCH + 2 * _distinct_bytes(problem, source) / gpu.memory_bytes_per_clock
    return total
