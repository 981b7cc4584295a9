#!/usr/bin/env python3
"""Time every tile for common convolutions, searches and expert layers, and keep the fastest."""

import argparse
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

import tritongemm as tg
from tritongemm.autotune import cache
from tritongemm.autotune.timer import ROUNDS
from tritongemm.bench import timing
from tritongemm.bench.cases import random
from tritongemm.core.problem import Problem
from tritongemm.formats.tensor import plain
from tritongemm.kernels.dispatch.precompile import precompile
from tritongemm.kernels.dispatch.spaces import SELECTOR
from tritongemm.ops.explain.lookup import problem_of

Call = tuple[Any, Any, dict[str, Any]]  # the two operands, and the other arguments

# The side and channels of the 3x3 layers in ResNet-18, then in VGG-16.
IMAGES = ((56, 64), (28, 128), (14, 256), (7, 512), (112, 128), (56, 256), (28, 512), (14, 512))
# Experts, those that a token takes, hidden size and inner size: Qwen3-30B-A3B, then Mixtral 8x7B.
MIXTURES = ((128, 8, 2048, 768), (8, 2, 4096, 14336))
WITHIN = 2  # times the best estimate. Other tiles are not timed
FINALISTS = 4
DRAWS = 3  # in the final, since a routing that just fills the last wave favours some tiles


class Layer(NamedTuple):
    operation: Callable[..., Any]
    draw: Callable[[str], Call]  # on this device

    def problem(self, arch: str) -> Problem:
        a, b, named = self.draw("meta")
        of = None if self.operation is tg.gather_scatter_gemm else self.operation
        return problem_of(a, b, arch=arch, of=of, **named)


def convolution(images: int, side: int, channels: int, device: str) -> Call:
    """The terms are exact, so that every tile rounds alike."""
    x = random(tg.uint2, images, side, side, channels, device=device)
    w = random(tg.int1, channels, 3, 3, channels, device=device)
    ones = torch.ones(channels, device=device)
    return x, w, {"padding": 1, "scale": ones / 64, "bias": ones, "out_dtype": tg.uint2}


def search(queries: int, bits: int, metric: str, device: str) -> Call:
    a, b = (random(tg.uint1, rows, bits, device=device) for rows in (queries, 2**20))
    return a, b, {"k": 10, "metric": metric}


def experts(half: str, tokens: int, mixture: tuple[int, ...], device: str) -> Call:
    """As `integrations.transformers` calls them, with gate and up in one product."""
    count, top, hidden, inner = mixture
    normal = partial(torch.randn, dtype=torch.bfloat16, device=device)
    order, offsets = tg.sort_groups(normal(tokens, count).topk(top).indices, count)
    named: dict[str, Any] = {"offsets": offsets, "check_indices": False}
    if half == "up":
        named["a_rows"] = order // top
        return normal(tokens, hidden), normal(count, 2 * inner, hidden).mT, named
    named |= {"out_rows": order // top, "row_weights": normal(tokens * top)}
    named["out_shape"] = tokens, hidden
    return normal(tokens * top, inner), normal(count, hidden, inner).mT, named


def layers() -> Iterator[Layer]:
    for images, (side, channels) in itertools.product((1, 8, 64, 256), IMAGES):
        yield Layer(tg.conv2d, partial(convolution, images, side, channels))
    for sizes in itertools.product((1, 256, 4096), (1024, 2048), ("hamming", "tanimoto")):
        yield Layer(tg.binary_topk, partial(search, *sizes))
    for sizes in itertools.product(("up", "down"), (16, 512, 4096, 8192), MIXTURES):
        yield Layer(tg.gather_scatter_gemm, partial(experts, *sizes))


def agree(got: Any, expected: Any) -> bool:
    """Sums of bfloat16 may differ by a rounding. All else is exact."""
    if isinstance(got, tuple):
        return all(map(agree, got, expected))
    if got.dtype != torch.bfloat16:
        return torch.equal(plain(got), plain(expected))
    return bool((got - expected).abs().max() <= torch.finfo(got.dtype).eps * expected.abs().max())


def fastest(layer: Layer, problem: Problem) -> cache.Entry:
    """Timed as graphs, since the host can take longer over a whole call than the GPU does."""
    draws = [layer.draw("cuda") for _ in range(DRAWS)]
    calls = {
        tile: [partial(layer.operation, a, b, config=tile, **named) for a, b, named in draws]
        for tile in SELECTOR.whole_space(problem, WITHIN)
    }
    expected = calls[likeliest := next(iter(calls))][0]()
    if wrong := [str(tile) for tile, (call, *_) in calls.items() if not agree(call(), expected)]:
        raise SystemExit(f"{SELECTOR.key(problem)}: {likeliest} disagrees with {', '.join(wrong)}")
    first_round = timing.time_in_graphs({tile: each[:1] for tile, each in calls.items()}, ROUNDS)
    finalists = [likeliest, *sorted(first_round, key=first_round.__getitem__)[:FINALISTS]]
    times = timing.time_in_graphs({tile: calls[tile] for tile in finalists}, timing.ROUNDS)
    best = min(times, key=times.__getitem__)
    print(
        f"{SELECTOR.key(problem)}: {best}, gain {times[likeliest] / times[best]:.2f} over the model"
    )
    return cache.Entry(best, True, times[best])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=cache.user_folder(), metavar="FOLDER")
    parser.add_argument("--force", action="store_true", help="also time those that are tuned there")
    given = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("timing needs an NVIDIA GPU")
    jobs = {}
    for layer in layers():
        problem = layer.problem("native")
        file = cache.tile_file(given.output, problem.gpu)
        if given.force or not ((entry := SELECTOR.stored(problem, file)) and entry.full):
            jobs[SELECTOR.key(problem)] = layer, problem
    spaces = {p: SELECTOR.whole_space(p, WITHIN) for _, p in jobs.values()}
    sum(precompile((problem, tile) for problem, tiles in spaces.items() for tile in tiles))
    for key, job in jobs.items():
        file.merge({key: fastest(*job)})


if __name__ == "__main__":
    main()
