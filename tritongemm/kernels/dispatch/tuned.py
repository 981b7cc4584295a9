"""A GEMM that picks its tile configuration on its first launch and reuses it."""

import torch
import triton

from tritongemm.autotune.selector import Choice
from tritongemm.core.problem import Arguments, Problem, Runner
from tritongemm.core.tile_config import TileConfig
from tritongemm.kernels.dispatch import invariant, whole_gemm
from tritongemm.kernels.dispatch.candidates import with_route
from tritongemm.kernels.dispatch.spaces import SELECTOR


class TunedGemm:
    """`run` launches it. `problem` is None if there is nothing to multiply.

    A `config` is checked at once, so that a bad one fails before anything is written.
    """

    def __init__(self, problem: Problem | None, config: TileConfig | None) -> None:
        self.problem = problem
        self.run: Runner = self._run_first
        self._deterministic = torch.are_deterministic_algorithms_enabled()
        self._chosen = Choice(with_route(problem, config), "user") if problem and config else None
        # Sums of integers are exact in any order.
        if problem and not config and problem.invariant and problem.accumulator.is_floating_point:
            self._chosen = Choice(invariant.tile_for(problem), "model")

    def choice(self) -> Choice:
        """What the next run would do."""
        assert self.problem
        return self._chosen or SELECTOR.choose(self.problem, self._deterministic)

    def _run_first(self, arguments: Arguments) -> None:
        if (problem := self.problem) is None:
            return
        choice = self._chosen or SELECTOR.tune(problem, arguments, self._deterministic)
        runner = whole_gemm.prepare(problem, choice.tile)
        try:
            runner(arguments)
        except triton.OutOfResources as error:  # the rules can only estimate what Triton allocates
            raise ValueError(
                f"config {choice.tile} cannot run: compiled, it needs {error.required:,} of "
                f"{error.name} and the GPU has {error.limit:,}. tile_configs lists tiles that fit"
            ) from None
        if not choice.to_time:
            self._chosen, self.run = choice, runner
