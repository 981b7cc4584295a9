"""How a GEMM kernel is declared, and the launch that all of them share.

A kernel has three decorators:

    @triton.autotune(configs, ...)   its tile configurations, and their timing
    @gemm_kernel(spec)               what it can implement, and how the host launches it
    @triton.jit                      its code
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
import triton

from tritongemm.autotune.hooks import Request
from tritongemm.autotune.rules import ResourceNeeds
from tritongemm.autotune.space import Estimates
from tritongemm.core.layout import Layout, Quantization
from tritongemm.core.packing import Order
from tritongemm.core.problem import Arguments, Problem, Runner
from tritongemm.core.tile_config import TileConfig, tile_of
from tritongemm.kernels.common.binding import bind_mainloop_inputs
from tritongemm.kernels.common.epilogue import bind_epilogue
from tritongemm.runtime.launch import Launch
from tritongemm.runtime.parameters import Binder

# These are never specialised on, so a new size compiles nothing.
SIZES = ("split_k_tiles", "m", "n", "k")


def _without_splits(_: Problem, tile: TileConfig) -> TileConfig:
    return dataclasses.replace(tile, split_k=1)


class KernelSpec(NamedTuple):
    """Everything that the rest of the library knows of a GEMM kernel."""

    name: str  # as `TileConfig.loop` and `explain` give it
    can_implement: Callable[[Problem], bool]
    requirements: str  # what `can_implement` asks, for error messages and the docs
    can_read: Callable[[Problem, Layout], bool]  # any other operand is copied first
    size_config: Callable[[Problem, triton.Config], TileConfig]  # for this problem's types
    resource_needs: Callable[[Problem, TileConfig], ResourceNeeds]
    prepare: Callable[[Any, Problem, TileConfig], Runner]  # binds the jitted function
    # Equal for the tiles that share a compiled kernel, given the same layouts and `sums_splits`.
    compiled_as: Callable[[Problem, TileConfig], Hashable] = _without_splits
    # Whether this tile, or with None some tile, also reads the operand if that is the MMA's A.
    can_transpose: Callable[[Problem, Layout, TileConfig | None], bool] = lambda *_: False
    # Gives the best tiles of the configs that have `CLUSTERS`, by a cost model of its own.
    rank: Callable[[Sequence[Problem], Sequence[triton.Config]], Estimates] | None = None
    # Whether it sums this tile's K splits itself. Otherwise `split_k.py` does.
    sums_splits: Callable[[Problem, TileConfig], bool] = lambda *_: False
    # For a gated GEMM in halves: whether it loads b from each in turn. Otherwise it stores the
    # product, and split-K's second kernel pairs the columns.
    pairs_halves: Callable[[Problem], bool] = lambda _: False
    # Every tile adds K's steps in one order, and so gives the same bits.
    sums_in_order: bool = False
    # A tile to run while this one compiles, since its own kernel compiles much faster.
    quick_tile: Callable[[Problem, TileConfig], TileConfig] = lambda _, tile: tile
    widens: tuple[Order, ...] = ()  # the packings that it can unpack in registers
    # The form in which it reads an operand's scales and zero points. Any other is copied first.
    scales_as_read: Callable[[Problem, Layout, Quantization], Quantization] = lambda _, __, x: x
    has_int64_accumulator: bool = False


@dataclasses.dataclass
class GemmKernel:
    """Lies between `triton.autotune` and `triton.jit`, where `triton.heuristics` would.

    A tile decides more than constexprs: the TMA descriptors, the grid, operand copies and any
    split-K reduction. So the autotuner launches a config through this, and times all of those.
    """

    spec: KernelSpec
    fn: Any
    arg_names = ("key",)

    def prepare(self, problem: Problem, tile: TileConfig) -> Runner:
        return self.spec.prepare(self.fn, problem, tile)

    def run(self, key: str, *, request: Request, tile: TileConfig, **_: Any) -> None:
        request.launch(tile)


def gemm_kernel(spec: KernelSpec) -> Callable[[Any], GemmKernel]:
    return functools.partial(GemmKernel, spec)


def only_if(applies: Callable[[Problem], Any], configs: list[triton.Config]) -> list[triton.Config]:
    """Copies of these configs, which the pruning hook offers only to some problems."""
    return [
        triton.Config({**config.kwargs, "ONLY_IF": applies}, config.num_warps, config.num_stages)
        for config in configs
    ]


def applies_to(problem: Problem, config: triton.Config) -> bool:
    return "ONLY_IF" not in config.kwargs or bool(config.kwargs["ONLY_IF"](problem))


def block_k_of(config: triton.Config, bits: int) -> int:
    """Configs give K in bytes, so that one list serves several types."""
    return 8 * config.kwargs["K_BYTES"] // bits


def tile_from(config: triton.Config, block_k: int, num_stages: int = 0) -> TileConfig:
    return tile_of(
        config.kwargs["BLOCK_M"],
        config.kwargs["BLOCK_N"],
        block_k,
        num_warps=config.num_warps,
        num_stages=num_stages or config.num_stages,
        teams=config.kwargs.get("TEAMS", 1),
        cluster=config.kwargs.get("CLUSTER", 1),
        swap=config.kwargs.get("SWAP", False),
    )


def common_traits(problem: Problem, tile: TileConfig) -> dict[str, Any]:
    """The fields of `GemmTraits`."""
    blocks = {"block_m": tile.height, "block_n": tile.width, "block_k": tile.block_k}
    pdl = problem.gpu.pdl
    return {**blocks, "pdl": pdl, "offsets_are_ready": pdl and problem.offsets_are_ready}


def _a_b_and_out(arguments: Arguments) -> Sequence[torch.Tensor]:
    return arguments.a.data, arguments.b.data, arguments.out


def bind_gemm(
    kernel: Any,
    problem: Problem,
    tile: TileConfig,
    binders: Sequence[Binder],
    *,
    programs: int,
    tensors: Callable[[Arguments], Sequence[Any]] = _a_b_and_out,
    chunks: Sequence[Sequence[int]] = ((),),
    a_per_element: int = 1,
    b_per_element: int = 1,
    **named: Any,
) -> Runner:
    """Binds the arguments that every GEMM kernel has. `named` has the rest, as for `Launch`.

    `tensors` picks a tensor for each of the `binders`. The kernel runs once for each of `chunks`.
    """
    inputs = bind_mainloop_inputs(problem, tile, a_per_element, b_per_element)
    epilogue = bind_epilogue(problem)
    launch = Launch(
        kernel,
        problem.gpu,
        programs,
        binders,
        batch=problem.batch,
        split_k_tiles=problem.count_k_tiles(tile.block_k, tile.split_k) if tile.split_k > 1 else 0,
        m=problem.m,
        n=problem.n,
        k=problem.k,
        planes=None if problem.planes == (1, 1) else problem.planes,
        **named,
    )

    def run(call: Arguments) -> None:
        for chunk in chunks:
            launch(tensors(call), inputs(call), epilogue(call), call.alpha, call.beta, *chunk)

    return run
