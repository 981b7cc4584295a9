"""The rules for a legal tile. They bound the tuning space, check `config=` and fill docs/tiles.md.

A kernel states its `ResourceNeeds` for a tile, and the rules compare those with the GPU.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tritongemm.core.hardware import THREAD_REGISTERS, WARP_THREADS, Gpu
from tritongemm.core.layout import VECTOR_BYTES, Layout
from tritongemm.core.rounding import floor_power_of_2
from tritongemm.core.tile_config import Route, TileConfig, tile_of

MAX_STAGES = 32
MAX_SPLITS = 256
MAX_WORKSPACE_BYTES = 64 * 2**20

Bounds = tuple[int, int]  # the least and the most


class ResourceNeeds(NamedTuple):
    """The ranges that a kernel allows, and the resources that it needs with one tile."""

    instruction: str
    block_m: Bounds
    block_n: Bounds
    block_k: Bounds
    num_warps: Bounds
    num_stages: Bounds
    shared_bytes: int
    accumulator_bytes: int  # for each element of the tile
    m_step: int = 0  # unless 0, `block_m` may be any multiple of this
    n_step: int = 0
    stored_by_tma: Layout | None = None  # the result, if this tile has no other way to write it
    split_k: Bounds = (1, MAX_SPLITS)
    workspace_bytes: int = 0
    sums_in_cluster: bool = False  # a weight-only kernel sums its K splits itself
    teams: Bounds = (1, 1)
    cluster: Bounds = (1, 1)  # its size
    can_swap: bool = False
    warps: int = 0  # that share the accumulator, if not `num_warps`
    accumulator_registers: int = 0  # the most per thread; 0 means half of its registers
    other_registers: int = 80  # of a thread, beside its accumulator
    residents: int = 0  # the programs on each SM if the kernel is persistent, else 0


def _within(name: str, value: int, low: int, high: int) -> Iterator[str]:
    if not low <= value <= high:
        yield f"{name} is {value} and must be from {low} to {high}"


def _sizes(tile: TileConfig) -> dict[str, int]:
    sides = {"block_m": tile.height, "block_n": tile.width}
    return {**sides, "block_k": tile.block_k, "num_warps": tile.num_warps}


def _powers_of_two(_: Gpu, tile: TileConfig, needs: ResourceNeeds) -> Iterator[str]:
    steps = {"block_m": needs.m_step, "block_n": needs.n_step}
    for name, value in (
        _sizes(tile) | {"cluster": tile.cluster, "cluster_n": tile.cluster_n}
    ).items():
        if (step := steps.get(name)) and value % step:
            yield f"{name} is {value} and must be a multiple of {step}"
        elif not step and value.bit_count() > 1:
            below = floor_power_of_2(value)
            yield f"{name} is {value} and must be a power of two, such as {below} or {2 * below}"


def _instruction_shape(_: Gpu, tile: TileConfig, needs: ResourceNeeds) -> Iterator[str]:
    for name, value in _sizes(tile).items():
        for fault in _within(name, value, *getattr(needs, name)):
            yield f"{fault} for {needs.instruction}"
    if tile.swap and not needs.can_swap:
        yield (
            "swap needs the wgmma kernel, and no convolution, search, syrk, packed result, gate in "
            "halves or activation with gradients"
        )


def _shared_memory(gpu: Gpu, tile: TileConfig, needs: ResourceNeeds) -> Iterator[str]:
    yield from _within("num_stages", tile.num_stages, *needs.num_stages)
    if needs.shared_bytes > gpu.shared_bytes:
        yield f"it needs {needs.shared_bytes:,} bytes and {gpu.name} has {gpu.shared_bytes:,}"


def _registers(gpu: Gpu, tile: TileConfig, needs: ResourceNeeds) -> Iterator[str]:
    threads = WARP_THREADS * (needs.warps or tile.num_warps)
    needed = tile.height * tile.width * needs.accumulator_bytes // 4 // threads
    half = min(THREAD_REGISTERS, gpu.registers // threads) // 2
    if needed > (allowed := needs.accumulator_registers or half):
        yield (
            f"with {tile.num_warps} warps the accumulator needs {needed} registers a thread, "
            f"and may have {allowed}"
        )


def _alignment(_: Gpu, __: TileConfig, needs: ResourceNeeds) -> Iterator[str]:
    if (out := needs.stored_by_tma) is None:
        return
    if out.dtype.itemsize == 8:
        yield "a third consumer cannot store a float64 or int64 result"
    elif not out.rows_vectorized:
        length, pitch = (count * out.dtype.itemsize for count in (out.columns, out.row_stride))
        yield (
            f"a third consumer needs the result's rows contiguous and aligned to {VECTOR_BYTES} "
            f"bytes at both ends; they are {length:,} bytes long and {pitch:,} apart"
        )


def _split_k(_: Gpu, tile: TileConfig, needs: ResourceNeeds) -> Iterator[str]:
    yield from _within("split_k", tile.split_k, *needs.split_k)
    if (needed := needs.workspace_bytes) > MAX_WORKSPACE_BYTES:
        yield f"the partial sums need {needed:,} bytes and may have {MAX_WORKSPACE_BYTES:,}"


def _sharing(_: Gpu, tile: TileConfig, needs: ResourceNeeds) -> Iterator[str]:
    yield from _within("teams", tile.teams, *needs.teams)
    yield from _within("cluster", tile.cluster_size, *needs.cluster)


class Rule(NamedTuple):
    name: str
    faults: Callable[[Gpu, TileConfig, ResourceNeeds], Iterator[str]]
    statement: str


RULES = (
    Rule(
        "powers of two",
        _powers_of_two,
        "Block sizes, with any extras, `num_warps` and a cluster's sides are powers of two. In "
        "`wgmma`, `block_m` is a multiple of 64 and `block_n` of 8, or the reverse with `swap`. "
        "Integers, promoted float8, a transposed operand and over 256 columns need steps of 16. "
        "Columns with square blocks of scales need steps of up to 64, and a gathered operand a "
        "power of two.",
    ),
    Rule(
        "instruction shape",
        _instruction_shape,
        "Blocks and warps lie in the kernel's ranges, which make them whole instructions. For "
        "`syrk`, `wgmma` has 64 rows with 4 warps, and 128 or 192 with 8.",
    ),
    Rule(
        "shared memory",
        _shared_memory,
        "`num_stages` is in the kernel's range. That many stages, each "
        "`(height + width) * block_k` elements, fit the GPU beside the kernel's own buffers.",
    ),
    Rule(
        "registers",
        _registers,
        f"The accumulator takes at most half of a thread's registers: {THREAD_REGISTERS // 2}, "
        "or fewer where the warps would not fit the SM. In `wgmma` it may take 160, where "
        "TMA does all loads and stores and there is no third consumer. Promoted float8 needs "
        "room for a part of it twice: 128, or with a third consumer 64.",
    ),
    Rule(
        "alignment",
        _alignment,
        "In `wgmma`, 192 rows take a third consumer. That needs a result that TMA can store: under "
        f"64 bits, and rows aligned to {VECTOR_BYTES} bytes at both ends. Unaligned operands rule "
        "out no tile; they are copied.",
    ),
    Rule(
        "split-K",
        _split_k,
        f"`split_k` is at most {MAX_SPLITS}, and 1 for groups of rows, convolutions and searches. "
        f"The partial sums take at most {MAX_WORKSPACE_BYTES // 2**20} MiB. An integer sum that "
        "could overflow int32 is split as often as that takes, whatever `split_k` says.",
    ),
    Rule(
        "sharing",
        _sharing,
        "Only `wgmma` has `teams` and clusters, and only without indices or a filter. Ping-pong "
        "needs 4 warps. A cluster has at most 8 programs.",
    ),
)


def broken_rules(gpu: Gpu, tile: TileConfig, needs: ResourceNeeds) -> Iterator[str]:
    """Each broken rule's name, with its numbers."""
    for rule in RULES:
        for fault in rule.faults(gpu, tile, needs):
            yield f"{rule.name}: {fault}"


def deepest(tile: TileConfig, is_legal: Callable[[TileConfig], bool]) -> TileConfig | None:
    """The tile with as many of its stages as fit, and at least two."""
    depths = range(min(max(tile.num_stages, 2), MAX_STAGES), 1, -1)
    tiles = (tile if n == tile.num_stages else replace(tile, num_stages=n) for n in depths)
    return next(filter(is_legal, tiles), None)


def nearest_legal(
    tile: TileConfig, routes: Sequence[Route], is_legal: Callable[[TileConfig], bool]
) -> TileConfig:
    """The closest legal tile. It gives up stages first, then warps, then `block_k`."""

    def near(wanted: int, weight: float, values: Sequence[int]) -> list[tuple[float, int]]:
        return [(weight * abs(math.log2(value / wanted)), value) for value in values]

    powers = [2**power for power in range(13)]
    sides = sorted([*powers[4:10], 96, 192])
    options = itertools.product(
        [(1.5 * tile.departures(route) or 0.1 * (route != routes[0]), route) for route in routes],
        near(tile.height, 1, sides),
        near(tile.width, 1, sides),
        near(tile.block_k, 0.75, powers[4:]),
        near(tile.num_warps, 0.4, powers[:5]),
    )
    for option in sorted(options, key=lambda option: sum(cost for cost, _ in option)):
        (_, route), (_, height), (_, width), (_, block_k), (_, warps) = option
        least = tile_of(height, width, block_k, num_warps=warps, num_stages=2, **route._asdict())
        if is_legal(least):
            for field in ("swap", "teams", "cluster", "cluster_n"):
                if is_legal(shared := replace(least, **{field: getattr(tile, field)})):
                    least = shared
            splits = range(min(tile.split_k, MAX_SPLITS), 0, -1)
            split = next(filter(is_legal, (replace(least, split_k=count) for count in splits)))
            return deepest(replace(split, num_stages=tile.num_stages), is_legal) or split
    raise AssertionError("the portable kernel's smallest tile is always legal")
