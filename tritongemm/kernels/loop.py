"""What every main loop declares, and the launch that they share."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from tritongemm.device.epilogue import PACKED_STRIP
from tritongemm.kernels.binding import bind_epilogue
from tritongemm.launch import Launch
from tritongemm.packing import Order
from tritongemm.problem import Arguments, Layout, Problem, Runner
from tritongemm.relaunch import Binder
from tritongemm.tuning.rules import Demands
from tritongemm.tuning.tile import TileConfig

# Sizes reach the compiler only through each view's runs, so a new size compiles nothing.
SIZES = ("span", "m", "n", "k")

TileRow = tuple[int, int, int, int, int]  # height, width, block_k, warps, stages


class Loop(NamedTuple):
    serves: Callable[[Problem], bool]
    needs: str  # what `serves` asks, in words
    takes: Callable[[Problem, Layout], bool]  # an operand that it does not take is repacked
    tiles: Callable[[Problem], Iterable[TileRow]]
    demands: Callable[[Problem, TileConfig], Demands]
    prepare: Callable[[Problem, TileConfig], Runner]
    variant: Callable[[Problem, TileConfig], int] = lambda *_: 0  # a constant that sizes decide
    widens: tuple[Order, ...] = ()  # the packings that it can turn into int8 in registers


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


def least_width(problem: Problem, least: int) -> int:
    return max(least, PACKED_STRIP.value) if problem.out.packing else least


def bind_loop(
    kernel: Any,
    problem: Problem,
    tile: TileConfig,
    binders: Sequence[Binder],
    *constants: Any,
    programs: int,
    **options: Any,
) -> Runner:
    """Every loop takes a, b's panels, out, the epilogue and the schedule, then its `constants`."""
    bind_terms, panels = bind_epilogue(problem), len(binders) - 2
    span = problem.count_steps(tile.block_k) if problem.splits > 1 else 0
    sizes = (problem.batch, span, problem.m, problem.n, problem.k)
    planes = None if problem.planes == (1, 1) else problem.planes
    blocks = (tile.height, tile.width, tile.block_k, planes)
    launch = Launch(kernel, problem.gpu, programs, binders, *sizes, *blocks, *constants, **options)

    def run(arguments: Arguments) -> None:
        a, b, out, _, alpha, beta, _ = arguments
        launch((a, b, out) if panels == 1 else (a, b, b, out), bind_terms(arguments), alpha, beta)

    return run
