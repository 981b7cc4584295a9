"""Cuts an emulated GEMM into panels whose int8 copies fit one workspace."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from tritongemm.core.moduli import MAX_PANEL_K
from tritongemm.core.problem import Problem
from tritongemm.core.rounding import ceil_div, round_up
from tritongemm.kernels.emulation.residues import BLOCK
from tritongemm.runtime import recording

MOST_BYTES = 15 * 2**29  # under 8 GiB, with room for norms and for any split-K sums


def _share(size: int, parts: int) -> int:
    return round_up(ceil_div(size, parts), BLOCK.value)


class Panel(NamedTuple):
    m: int
    n: int
    k: int
    moduli: int  # at most

    @classmethod
    def fitting(cls, problem: Problem, count: int) -> Iterator["Panel"]:
        """From the largest down. Wide ones come first, since a is converted again for each.

        A triangle's are square, so that the diagonal runs through their corners.
        """
        k = _share(problem.k, ceil_div(problem.k, MAX_PANEL_K))
        panel, least = cls(_share(problem.m, 1), _share(problem.n, 1), k, count), BLOCK.value
        while True:
            if sum(panel.lengths) <= MOST_BYTES:
                yield panel
            if problem.triangle and panel.m > least:
                panel = panel._replace(m=_share(panel.m, 2), n=_share(panel.n, 2))
            elif panel.m > max(least, panel.n // 4):
                panel = panel._replace(m=_share(panel.m, 2))
            elif panel.n > least:
                panel = panel._replace(n=_share(panel.n, 2))
            else:
                return

    @property
    def lengths(self) -> list[int]:
        """The bytes of a, of b and of their product."""
        return [self.moduli * size for size in (self.m * self.k, self.n * self.k, self.m * self.n)]

    def corners(self, problem: Problem) -> Iterator[tuple[int, int, int]]:
        """Each panel's matrix, first column and first row."""
        columns, rows = range(0, problem.n, self.n), range(0, problem.m, self.m)
        for matrix, left, top in itertools.product(range(math.prod(problem.batch)), columns, rows):
            if top >= left or not problem.triangle:
                yield matrix, left, top


class Workspace(NamedTuple):
    a: torch.Tensor
    b: torch.Tensor
    residues: torch.Tensor  # of the product
    sums: torch.Tensor  # the same memory, as the guard's int32


def _workspace(like: torch.Tensor, panel: Panel) -> Workspace:
    memory = torch.empty(sum(panel.lengths), dtype=torch.int8, device=like.device)
    a, b, product = memory.split(panel.lengths)
    return Workspace(a, b, product.view(torch.uint8), product.view(torch.int32))


def _recorded_workspace(like: torch.Tensor, panel: Panel) -> Workspace:
    try:
        return _workspace(like, panel)
    except torch.OutOfMemoryError:  # the recorded launches serve no other panel
        raise recording.Unrecordable(for_now=True) from None


def allocate(problem: Problem, count: int, like: torch.Tensor) -> tuple[Panel, Workspace] | None:
    """The largest panel that there is memory for, and its buffers.

    With None the native kernel runs, whose bits differ. So deterministic mode raises instead.
    """
    fitting = list(Panel.fitting(problem, count))
    if recording.active():
        dtypes = torch.int8, torch.int8, torch.uint8, torch.int32
        buffers = recording.in_torch(_recorded_workspace, like, fitting[0], gives=dtypes)
        return fitting[0], Workspace(*buffers)
    for panel in fitting:
        try:
            return panel, _workspace(like, panel)
        except torch.OutOfMemoryError:
            if panel == fitting[-1] and torch.are_deterministic_algorithms_enabled():
                raise
    return None
