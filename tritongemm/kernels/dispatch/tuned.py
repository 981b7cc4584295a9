"""A product whose first run settles its tile."""

from collections.abc import Callable
from typing import Any

import torch
import triton

from tritongemm.autotune.selector import Choice
from tritongemm.core.problem import Arguments, Problem, Runner
from tritongemm.core.tile_config import TileConfig
from tritongemm.kernels.dispatch import whole_gemm
from tritongemm.kernels.dispatch.candidates import with_route
from tritongemm.kernels.dispatch.spaces import tuner_for
from tritongemm.runtime.launch import is_current


class TunedGemm:
    """Making one checks `config`. `problem` is None where there is nothing to multiply."""

    def __init__(self, problem: Problem | None, config: TileConfig | None) -> None:
        self.problem = problem
        self.run: Runner = self._run_first
        self._deterministic = torch.are_deterministic_algorithms_enabled()
        self._settled = Choice(with_route(problem, config), "user") if problem and config else None

    def choice(self) -> Choice:
        """What the next run would do."""
        assert self.problem
        return self._settled or tuner_for(self.problem).choose(self.problem, self._deterministic)

    def _run_first(self, arguments: Arguments) -> None:
        if (problem := self.problem) is None:
            return
        choice = self._settled or tuner_for(problem).tune(problem, arguments, self._deterministic)
        runner = whole_gemm.prepare(problem, choice.tile)
        try:
            runner(arguments)
        except triton.OutOfResources as error:  # the rules can only estimate what Triton allocates
            raise ValueError(
                f"config {choice.tile} cannot run: compiled, it needs {error.required:,} of "
                f"{error.name} and the GPU has {error.limit:,}. tile_configs lists tiles that fit"
            ) from None
        if not choice.to_time:
            self._settled, self.run = choice, runner


def run_on(device: torch.device, run: Callable[[Any], None], arguments: Any) -> None:
    if is_current(device) or device.index is None:
        run(arguments)
    else:
        with torch.cuda.device(device):
            run(arguments)
