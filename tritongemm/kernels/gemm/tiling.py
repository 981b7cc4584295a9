"""What every main loop declares, and the launch that they share."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from triton.experimental.gluon import language as gl

from tritongemm.autotune import cost_model
from tritongemm.autotune.rules import ResourceNeeds
from tritongemm.core.hardware import THREAD_REGISTERS, WARP_THREADS
from tritongemm.core.layout import Layout
from tritongemm.core.packing import Order
from tritongemm.core.problem import Arguments, Problem, Runner
from tritongemm.core.rounding import ceil_div
from tritongemm.core.tile_config import TileConfig
from tritongemm.device.epilogue.packed_io import PACKED_SUBTILE_N
from tritongemm.kernels.common.binding import bind_epilogue, bind_indices
from tritongemm.runtime.launch import Launch
from tritongemm.runtime.triton_internals import Binder

# Sizes reach the compiler only through each view's runs, so a new size compiles nothing.
SIZES = ("span", "m", "n", "k")

CHUNK_BYTES = 96 * 2**20  # that each program loads in one launch

TileRow = tuple[int, int, int, int, int]  # height, width, block_k, warps, stages


class Loop(NamedTuple):
    serves: Callable[[Problem], bool]
    needs: str  # what `serves` asks, in words
    takes: Callable[[Problem, Layout], bool]  # an operand that it does not take is repacked
    tiles: Callable[[Problem], Iterable[TileRow]]
    demands: Callable[[Problem, TileConfig], ResourceNeeds]
    prepare: Callable[[Problem, TileConfig], Runner]
    forms: Callable[[TileConfig], Iterable[TileConfig]] = lambda tile: (tile,)  # of a listed tile
    variant: Callable[[Problem, TileConfig], int] = lambda *_: 0  # a constant that sizes decide
    widens: tuple[Order, ...] = ()  # the packings that it can unpack in registers
    stages_terms: bool = False  # it copies scales and zero points to shared memory, in vectors


def tma_takes(problem: Problem, operand: Layout) -> bool:
    # Tensor cores transpose 16-bit types only.
    transposable = operand.dtype.itemsize == 2 and operand.transposed.rows_aligned
    return not operand.repeats and (operand.rows_aligned or transposable)


def stage_bytes(problem: Problem, tile: TileConfig) -> int:
    a_bits, b_bits = problem.bits_in_a_pass
    return (tile.height * a_bits + tile.width * b_bits) * tile.block_k // 8


def in_elements(rows: Iterable[TileRow], bits: int) -> list[TileRow]:
    """Tiles are listed with their bytes of K, so that one list serves several types."""
    return [(m, n, 8 * k_bytes // bits, warps, stages) for m, n, k_bytes, warps, stages in rows]


def required_subtile_n(problem: Problem, widest: int = PACKED_SUBTILE_N.value) -> int:
    """The columns that the epilogue must get at a time; 0 for any.

    Planes pack fastest four words at a time, as long as the terms of all four fit in registers.
    """
    if not (packing := problem.out.packing):
        return problem.best_of
    (_, scale, bias, c), (_, b_sums) = problem.epilogue, problem.sums
    crowded = c or (b_sums and (problem.conv or (scale and bias)))
    if crowded or problem.epilogue_dtype.itemsize == 8 or packing.order != "planes":
        return PACKED_SUBTILE_N.value
    return min(widest, 4 * PACKED_SUBTILE_N.value)


def least_width(problem: Problem, least: int) -> int:
    return max(least, required_subtile_n(problem))


def persistent_programs(problem: Problem, tile: TileConfig) -> int:
    """At most one on each SM, in whole clusters."""
    tiles = problem.count_tiles(tile.height, tile.width, tile.cluster)
    return min(tiles, problem.gpu.sm_count // tile.cluster * tile.cluster)


def grid(problem: Problem, tile: TileConfig, demands: ResourceNeeds) -> dict[str, Any]:
    """A program for each tile. With groups, as many as fit the GPU at once, which then persist."""
    programs = problem.count_tiles(tile.height, tile.width)
    if not problem.indices.offsets:
        return {"programs": programs}
    gpu, count = problem.gpu, cost_model.residents(problem.gpu, tile, demands)
    registers = gpu.registers // (count * tile.num_warps * WARP_THREADS) // 8 * 8
    limit = {"maxnreg": registers} if registers < THREAD_REGISTERS else {}  # so that they do fit
    return {"programs": min(programs, count * gpu.sm_count), **limit}


def launch_chunks(problem: Problem, tile: TileConfig) -> list[tuple[int, int]]:
    """Work items for each launch of a persistent loop, in whole waves.

    Programs share operands in L2 only while they keep step. Over some milliseconds they drift
    apart, which can halve their speed, and a new launch lines them up again.
    """
    tiles = problem.count_tiles(tile.height, tile.width, tile.cluster)
    if problem.indices.offsets:  # only the GPU knows their count
        return [(0, tiles)]
    programs = persistent_programs(problem, tile)
    waves, steps = ceil_div(tiles, programs), problem.count_k_tiles(tile.block_k)
    loaded = waves * steps * math.prod(problem.planes) * stage_bytes(problem, tile)
    length = programs * ceil_div(waves, ceil_div(loaded, CHUNK_BYTES))
    return [(first, min(first + length, tiles)) for first in range(0, tiles, length)]


def copy_layout(words: Layout, outer: int, width: int, warps: int, most: int) -> gl.BlockedLayout:
    """Up to `most` lanes side by side along the contiguous axis, a vector each if it has them."""
    if along_outer := words.row_stride == 1 and not words.rows_vectorized:
        words = words.transposed
    run = words.vector if words.rows_vectorized else 1
    lanes = min(most, (outer if along_outer else width) // run)
    fields = ([1, run], [WARP_THREADS // lanes, lanes], [warps, 1], [1, 0])
    return gl.BlockedLayout(*(field[::-1] if along_outer else field for field in fields))


def bind_loop(
    kernel: Any,
    problem: Problem,
    tile: TileConfig,
    binders: Sequence[Binder],
    *constants: Any,
    programs: int,
    launch_chunks: Sequence[Sequence[int]] = ((),),
    operands: Callable[[Arguments], Sequence[Any]] | None = None,
    per_element: tuple[int, int] = (1, 1),
    **options: Any,
) -> Runner:
    """A loop takes its `operands`, indices, epilogue, any leg and schedule, then its `constants`.

    By default the operands are a, b's panels and out.
    """
    indices, epilogue = bind_indices(problem, per_element), bind_epilogue(problem)
    panels = len(binders) - 2
    span = problem.count_k_tiles(tile.block_k) if problem.splits > 1 else 0
    sizes = (problem.batch, span, problem.m, problem.n, problem.k)
    planes = None if problem.planes == (1, 1) else problem.planes
    blocks = (tile.height, tile.width, tile.block_k, planes)
    launch = Launch(kernel, problem.gpu, programs, binders, *sizes, *blocks, *constants, **options)

    def run(arguments: Arguments) -> None:
        a, b, out, _, alpha, beta, _, _, _ = arguments
        tensors: Sequence[Any] = (a, b, out) if panels == 1 else (a, b, b, out)
        if operands:
            tensors = operands(arguments)
        for leg in launch_chunks:
            launch(tensors, indices(arguments), epilogue(arguments), alpha, beta, *leg)

    return run
