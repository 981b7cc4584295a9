"""What every main loop declares, and the launch that they share."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from tritongemm.kernels.binding import bind_epilogue
from tritongemm.launch import Launch
from tritongemm.problem import Arguments, Layout, Problem, Runner
from tritongemm.relaunch import Binder
from tritongemm.tuning.rules import Demands
from tritongemm.tuning.tile import TileConfig

# Sizes reach the compiler only through each view's runs, so a new size compiles nothing.
SIZES = ("span", "m", "n", "k")

TileRow = tuple[int, int, int, int, int]  # height, width, bytes of K, warps, stages


class Loop(NamedTuple):
    serves: Callable[[Problem], bool]
    needs: str  # what `serves` asks, in words
    takes: Callable[[Problem, Layout], bool]  # an operand that it does not take is repacked
    tiles: Callable[[Problem], Iterable[TileRow]]
    demands: Callable[[Problem, TileConfig], Demands]
    prepare: Callable[[Problem, TileConfig], Runner]
    variant: Callable[[Problem, TileConfig], int] = lambda *_: 0  # a constant that sizes decide


def tma_takes(problem: Problem, operand: Layout) -> bool:
    # Tensor cores transpose 16-bit types only.
    transposable = operand.dtype.itemsize == 2 and operand.transposed.rows_aligned
    return not operand.repeats and (operand.rows_aligned or transposable)


def stage_bytes(problem: Problem, tile: TileConfig) -> int:
    return (tile.height + tile.width) * tile.block_k * problem.a.dtype.itemsize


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
    blocks = (tile.height, tile.width, tile.block_k)
    launch = Launch(kernel, problem.gpu, programs, binders, *sizes, *blocks, *constants, **options)

    def run(arguments: Arguments) -> None:
        a, b, out, terms, alpha, beta = arguments
        launch((a, b, out) if panels == 1 else (a, b, b, out), bind_terms(terms), alpha, beta)

    return run
