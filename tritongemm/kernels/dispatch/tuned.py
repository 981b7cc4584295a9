"""A GEMM that picks its tile configuration on its first launch and reuses it."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future

import torch
import triton

from tritongemm.autotune import keys, wgmma_model
from tritongemm.autotune.selector import Choice, is_capturing, tune_mode
from tritongemm.core import symbolic
from tritongemm.core.problem import INT32_MAX, Arguments, Problem, Runner
from tritongemm.core.tile_config import TileConfig
from tritongemm.device.epilogue.activations import is_users
from tritongemm.kernels.dispatch import invariant, precompile, stand_in, whole_gemm
from tritongemm.kernels.dispatch.candidates import is_legal, with_route
from tritongemm.kernels.dispatch.spaces import SELECTOR
from tritongemm.runtime import binaries, recording

Expiry = Callable[[], bool]  # whether a provisional tile should now be replaced


def _example(problem: Problem, deterministic: bool) -> Problem:
    """The problem with real sizes. Symbolic ones are held to the bucket that shares its tile."""
    keys.guard_bucket(problem)
    if deterministic and problem.indices.offsets:
        return keys.with_rounded_groups(problem)
    # The general model's choice varies within a bucket, and so would depend on earlier calls.
    is_exact = deterministic and not wgmma_model.covers(problem)
    return symbolic.specialized(problem) if is_exact else symbolic.hint(problem)


def _once_compiled(futures: list[Future[None]]) -> Expiry:
    # A graph would keep a provisional tile for ever, so a capture waits for the compile.
    return lambda: all(future.done() for future in futures) or is_capturing()


@contextlib.contextmanager
def _blaming(activation: str | None) -> Iterator[None]:
    """Triton's own error would show a user only our kernel's first lines."""
    try:
        yield
    except triton.CompilationError as error:
        if not is_users(activation):
            raise
        raise ValueError(
            f"activation {activation!r} does not compile; the cause is above. It must be "
            "elementwise, with plain numbers in the place of tl.zeros_like and tl.full"
        ) from error


class TunedGemm:
    """`run` launches it. `problem` is None if there is nothing to multiply.

    A `config` is checked at once, so that a bad one fails before anything is written. A
    `deterministic` GEMM times nothing, so that its bits are the same in every process.
    """

    def __init__(
        self, problem: Problem | None, config: TileConfig | None, deterministic: bool = False
    ) -> None:
        self.problem, self._is_forced = problem, config is not None
        self._deterministic = deterministic or torch.are_deterministic_algorithms_enabled()
        self._fixed: Choice | None = None
        self._bound: tuple[Runner | None, Expiry | None] = None, None
        if problem is None:
            return
        self._example = example = _example(problem, self._deterministic)
        if config:
            self._fixed = Choice(with_route(example, config), "user")
        elif problem.invariant and problem.accumulator.is_floating_point:  # integers are exact
            self._fixed = Choice(invariant.tile_for(example), "model")

    def choice(self) -> Choice:
        """What the next run would do, once its kernels are compiled."""
        return self._fixed or SELECTOR.choose(self._example, self._deterministic)

    def run(self, arguments: Arguments) -> None:
        runner, has_expired = self._bound
        if runner and not (has_expired and has_expired()):
            runner(arguments)
        elif self.problem and (jobs := precompile.collected()) is not None:
            tile, _, to_time = self.choice()
            jobs += [(self._example, each) for each in to_time or [tile]]
        elif self.problem:
            with _blaming(self.problem.compiled_activation):
                self._bind_and_run(self.problem, arguments)

    def _bind_and_run(self, problem: Problem, arguments: Arguments) -> None:
        tile, has_expired = self._pick(arguments)
        is_legal(problem, tile)  # so that a plan serves only sizes that keep the rules
        runner = whole_gemm.prepare(problem, tile)
        try:
            runner(arguments)
        except triton.OutOfResources as error:  # the rules can only estimate what Triton allocates
            raise ValueError(
                f"config {tile} cannot run: compiled, it needs {error.required:,} of "
                f"{error.name} and the GPU has {error.limit:,}. tile_configs lists tiles that fit"
            ) from None
        if binaries.dry_run_list() is None:
            stand_in.note(self._example, tile)
        if active := recording.active():
            active.expiries += filter(None, [has_expired])
        else:
            self._bound = runner, has_expired

    def _pick(self, arguments: Arguments) -> tuple[TileConfig, Expiry | None]:
        """The tile to run now. It asks the workers for missing kernels, or times what is due."""
        problem, choice = self._example, self.choice()
        if self._is_forced or binaries.dry_run_list() is not None:
            return choice.tile, None
        if is_capturing() and choice.to_time:
            return choice.tile, lambda: not is_capturing()
        wanted = choice.to_time or [choice.tile]
        may_defer = precompile.is_enabled() and tune_mode() != "full" and not is_capturing()
        # The workers do not have a user's function.
        may_defer &= not is_users(problem.compiled_activation)
        unknown = [tile for tile in wanted if may_defer and not stand_in.has_run(problem, tile)]
        if missing := [tile for tile in unknown if precompile.missing_kernels(problem, tile)]:
            now = stand_in.find(problem, choice.tile) if choice.tile in missing else choice.tile
            requests = (precompile.request(problem, tile) for tile in missing if tile != now)
            if futures := [future for future in requests if future]:
                self._keep(choice)
                return now, _once_compiled(futures)
        if choice.to_time:
            recording.refuse(for_now=True)
            if arguments.limit is not None:  # tiles are timed on all of the work
                arguments = arguments._replace(limit=torch.full_like(arguments.limit, INT32_MAX))
            choice = SELECTOR.tune(problem, arguments)
            return choice.tile, (lambda: True) if choice.to_time else None
        self._keep(choice)
        return choice.tile, None

    def _keep(self, choice: Choice) -> None:
        if choice.source == "model" and not (self._fixed or self._deterministic):
            SELECTOR.keep(self._example, choice.tile)
