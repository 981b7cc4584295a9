"""Cuts an emulated float64 GEMM into panels whose int8 copies fit one workspace."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from tritongemm.core.moduli import MAX_PANEL_K
from tritongemm.core.problem import Problem
from tritongemm.core.rounding import ceil_div, round_up
from tritongemm.kernels.emulation.residues import BLOCK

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
        """From the largest down. Wide ones come first, since a is converted again for each."""
        k = _share(problem.k, ceil_div(problem.k, MAX_PANEL_K))
        panel, least = cls(_share(problem.m, 1), _share(problem.n, 1), k, count), BLOCK.value
        while True:
            if sum(panel.lengths) <= MOST_BYTES:
                yield panel
            if panel.m > max(least, panel.n // 4):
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
        return itertools.product(range(math.prod(problem.batch)), columns, rows)


def allocate(
    problem: Problem, count: int, device: torch.device
) -> tuple[Panel, tuple[torch.Tensor, ...]] | None:
    """The largest panel that there is memory for, and its three buffers.

    With None the native kernel runs, whose bits differ. So deterministic mode raises instead.
    """
    fitting = list(Panel.fitting(problem, count))
    for panel in fitting:
        try:
            workspace = torch.empty(sum(panel.lengths), dtype=torch.int8, device=device)
        except torch.OutOfMemoryError:
            if panel == fitting[-1] and torch.are_deterministic_algorithms_enabled():
                raise
            continue
        return panel, workspace.split(panel.lengths)
    return None
