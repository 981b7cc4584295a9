"""What the two weights loops share on the host: formats, buffers, rules and the launch."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from triton.experimental.gluon import language as gl

from tritongemm.autotune.rules import ResourceNeeds
from tritongemm.core.hardware import INTERPRETER, MMA_SYNC, WARP_THREADS, WGMMA
from tritongemm.core.layout import VECTOR_BYTES, Layout
from tritongemm.core.packing import WORD_BITS
from tritongemm.core.problem import Arguments, Problem, Runner
from tritongemm.core.tile_config import TileConfig
from tritongemm.device.subbyte.dequantize_half2 import CHUNK, Format
from tritongemm.kernels.common.binding import Buffer, as_elements, bind_view, reinterpreting
from tritongemm.kernels.gemm import tiling
from tritongemm.runtime.triton_internals import Binder

NEEDS = (
    "float activations and quantized weights, in groups of 32 or of a multiple of 64 (128 for "
    "planes), and sizes from 1 to 2^30"
)
_STRIP = 16  # rows of the result that go through the epilogue together
_BLOCK_ALIGNMENT = 128  # TMA's, in shared memory
_BOOKKEEPING_BYTES = 2048  # barriers, the other warps' arguments, and what the driver keeps
_MOST_STAGES = 8

# Makes a binder and the kernel's constants, for matrices of this batch that fill this buffer.
Source = Callable[[Layout, tuple[int, ...], Buffer], tuple[Binder, tuple[Any, ...]]]


def _terms(problem: Problem) -> list[Layout]:
    """With a row for each group."""
    assert problem.decoding
    return [term.transposed for term in problem.decoding[:2] if term]


def _format(problem: Problem) -> Format:
    assert problem.decoding
    (scale, zero, group_size), packing = problem.decoding, problem.b.packing
    dtype, in_pairs = problem.b.integer_type, not scale or scale.dtype == problem.a.dtype
    if zero and zero.dtype in (torch.int8, torch.uint8):
        zeros = zero.integer_type
        farthest = max(zeros.max - dtype.min, dtype.max - zeros.min)
        in_pairs &= farthest * torch.finfo(problem.a.dtype).eps <= 2  # each difference is exact
    elif zero:
        in_pairs = False
    planes, per_element = 1, 16 // dtype.bits
    if packing and packing.order == "planes":
        planes, per_element = dtype.bits, WORD_BITS
    return Format(dtype, planes, per_element, group_size, bool(scale), bool(zero), in_pairs)


def _depths(problem: Problem) -> tuple[int, int]:
    """A line is at least a vector. A stage holds whole groups, or lies within one."""
    form = _format(problem)
    group, least = form.group_size, 8 * VECTOR_BYTES if form.per_element == WORD_BITS else 0
    return max(least, CHUNK.value), min(1024, group & -group if group.bit_count() > 1 else 1024)


def serves(problem: Problem) -> bool:
    if not problem.decoding or problem.gpu == INTERPRETER or problem.needs_int64 or not problem.k:
        return False
    least, most = _depths(problem)
    return least <= most


def takes(_: Problem, operand: Layout) -> bool:
    return operand.rows_vectorized and not operand.repeats


def as_run(problem: Problem, tile: TileConfig) -> TileConfig:
    """No tile has fewer than 16 rows, and products of up to 8 need only half of those."""
    thin = problem.m <= MMA_SYNC.n and tile.block_m == 16
    return dataclasses.replace(tile, block_m=MMA_SYNC.n) if thin else tile


def _elements(problem: Problem) -> Layout:
    stored = problem.b.stored
    return stored if _format(problem).per_element == WORD_BITS else as_elements(stored, torch.int16)


def _blocks(problem: Problem, tile: TileConfig, teams: int) -> list[tuple[Layout, int, int]]:
    """What a stage holds of a, and for each team of a plane of b and of each term."""
    form, rows = _format(problem), max(1, tile.block_n // teams)
    groups = tile.block_k // (form.group_size or tile.block_k)
    return [
        (problem.a, tile.block_m, tile.block_k),
        (_elements(problem), rows, tile.block_k // form.per_element),
        *(
            (term, max(1, groups, _BLOCK_ALIGNMENT // (rows * term.dtype.itemsize)), rows)
            for term in _terms(problem)
        ),
    ]


def stage_bytes(problem: Problem, tile: TileConfig, teams: int) -> int:
    blocks = _blocks(problem, tile, teams)
    a, b, *terms = (x.dtype.itemsize * lines * length for x, lines, length in blocks)
    return a + teams * (b * _format(problem).planes + sum(terms))


def _regroups_result(problem: Problem, tile: TileConfig) -> bool:
    """Only eight lanes hold neighbours in a row, which in 16 bits is half a sector."""
    return tile.block_m > _STRIP and problem.out.dtype.itemsize < 4 and problem.out.rows_vectorized


def _other_bytes(problem: Problem, tile: TileConfig) -> int:
    return _BOOKKEEPING_BYTES + (tile.block_m > _STRIP) * 2 * _STRIP * tile.block_n


def tiles(
    problem: Problem, rows: Iterable[tiling.TileRow], teams: Callable[[int], int]
) -> list[tiling.TileRow]:
    """Rows give `block_k` for nibbles, and end with how many programs are to share an SM."""
    (least, most), found = _depths(problem), []
    for height, width, block_k, warps, programs in rows:
        depth = block_k // 2 if problem.b.bits > 4 else block_k
        tile = TileConfig(height, width, min(max(depth, least), most))
        room = problem.gpu.shared_bytes // programs - _other_bytes(problem, tile)
        stages = min(_MOST_STAGES, max(2, room // stage_bytes(problem, tile, teams(warps))))
        found.append((height, width, tile.block_k, warps, stages))
    return list(dict.fromkeys(found))


def demands(problem: Problem, tile: TileConfig, teams: int, wgmma: bool) -> ResourceNeeds:
    """Each warp has one or two MMAs' rows of weights."""
    name = WGMMA.spell(16).replace("N", str(tile.block_m)) if wgmma else MMA_SYNC.spell(16)
    stages = tile.num_stages * stage_bytes(problem, tile, teams)
    most_warps = max(1, tile.block_n // MMA_SYNC.m)
    return ResourceNeeds(
        instruction=name,
        block_m=(16, 256),
        block_n=(MMA_SYNC.m, 256),
        block_k=_depths(problem),
        num_warps=(max(1, most_warps // 2), most_warps),
        num_stages=(2, _MOST_STAGES),
        shared_bytes=stages + _other_bytes(problem, tile),
        accumulator_bytes=problem.accumulator.itemsize,
    )


def bind(
    kernel: Any,
    problem: Problem,
    tile: TileConfig,
    source: Source,
    teams: int,
    wgmma: bool,
    *constants: Any,
    **options: Any,
) -> Runner:
    tile = as_run(problem, tile)
    form, blocks, warps = _format(problem), _blocks(problem, tile, teams), tile.num_warps // teams
    layouts = [layout for layout, _, _ in blocks]
    buffers = [
        Buffer.of(layout.dtype, lines, length, swizzled=i < 2)
        for i, (layout, lines, length) in enumerate(blocks)
    ]
    sources: list[Sequence[Any]] = [
        source(layout, (*problem.batch, form.planes)[: len(layout.batch_strides)], buffer)
        for layout, buffer in zip(layouts, buffers, strict=True)
    ]
    sources += [(lambda _: None, (None,) * len(sources[0][1]))] * (4 - len(sources))
    binders = [binder for binder, _ in sources]
    binders[1] = reinterpreting(binders[1], layouts[1].dtype)
    first, second = int(not form.has_alpha), int(form.zeroed)

    def operands(given: Arguments) -> Sequence[Any]:
        """An absent term's binder ignores the tensor that it gets."""
        terms = given.decoding if len(layouts) > 2 else (given.b, given.b)
        return given.a, given.b, terms[first], terms[second], given.out

    version, shape = ([3, 0], [16, tile.block_m, 16]) if wgmma else ([2, 0], [16, 8])
    lanes = None
    if _regroups_result(problem, tile):
        lanes = tiling.copy_layout(problem.out, _STRIP, tile.block_n // teams, warps, WARP_THREADS)
    return tiling.bind_loop(
        kernel,
        problem._replace(decoding=None),
        tile,
        (*binders, bind_view(problem.out)),
        *(constant for _, each in sources for constant in each),
        *(*buffers, None, None)[:4],
        *(tile.num_stages, form),
        *(gl.NVMMADistributedLayout(version, [warps, 1], shape), _STRIP, lanes),
        *constants,
        operands=operands,
        **options,
    )
