"""What the two weight-only kernels share on the host: formats, buffers, limits and the launch."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import triton

from tritongemm.autotune.rules import ResourceNeeds
from tritongemm.core.hardware import INTERPRETER, MMA_SYNC, WARP_THREADS, WGMMA
from tritongemm.core.layout import VECTOR_BYTES, Layout, Quantization
from tritongemm.core.minifloats import E5M2
from tritongemm.core.packing import WORD_BITS
from tritongemm.core.problem import Arguments, Problem, Runner
from tritongemm.core.rounding import round_up
from tritongemm.core.tile_config import TileConfig
from tritongemm.device.subbyte.dequantize_half2 import CHUNK, WeightFormat
from tritongemm.kernels.common.binding import as_elements, bind_optional, bind_view, reinterpreting
from tritongemm.kernels.common.tensor_map import Buffer
from tritongemm.kernels.convert.repack import aligned_layout
from tritongemm.kernels.gemm import tiling
from tritongemm.kernels.gemm.sm90_wgmma.resources import MAX_CLUSTER
from tritongemm.kernels.gemm.spec import bind_gemm, common_traits, tile_from
from tritongemm.kernels.gemm.weight_only.cluster_split_k import BARRIER_BYTES
from tritongemm.kernels.gemm.weight_only.mainloop import WeightOnlyTraits
from tritongemm.runtime.parameters import Binder

REQUIREMENTS = (
    "float activations and quantized weights, in groups of 16, 32 or a multiple of 64 (128 for "
    "planes), and sizes from 1 to 2^30. With indices: no b_cols, and aligned lines along K"
)
_SUBTILE = 16  # rows of the result that go through the epilogue together
_BLOCK_ALIGNMENT = 128  # that TMA needs in shared memory
_BOOKKEEPING_BYTES = 2048  # barriers, the other warps' arguments, and what the driver keeps
_MOST_STAGES = 8
_MOST_PARTS_BYTES = 28 * 1024  # with more, one program would take too long over the sum
_STAGED_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.int8, torch.uint8)
# For each type of activations, the scales that it holds exactly.
_HALF2_SCALES = {
    torch.float16: (torch.float16, torch.float8_e4m3fn),
    torch.bfloat16: (torch.bfloat16, torch.float8_e4m3fn, torch.float8_e8m0fnu),
}


class StageBlock(NamedTuple):
    """The part of one tensor that a stage holds for one consumer and one bit plane."""

    layout: Layout
    lines: int
    length: int
    planes: int = 1
    swizzled: bool = True

    @property
    def buffer(self) -> Buffer:
        return Buffer.of(self.layout.dtype, self.lines, self.length, self.swizzled)

    @property
    def nbytes(self) -> int:
        return self.layout.dtype.itemsize * self.lines * self.length * self.planes


def _format(problem: Problem) -> WeightFormat:
    assert problem.b.quantization
    (scale, zero, group_size, _), packing = problem.b.quantization, problem.b.packing
    dtype, minifloat = problem.b.integer_type, problem.b.minifloat
    in_half2 = not scale or scale.dtype in _HALF2_SCALES.get(problem.a.dtype, ())
    in_half2 &= minifloat != E5M2 or problem.a.dtype == torch.float16
    if zero and zero.dtype in (torch.int8, torch.uint8) and not minifloat:
        zeros = zero.integer_type
        farthest = max(zeros.max - dtype.min, dtype.max - zeros.min)
        in_half2 &= farthest * torch.finfo(problem.a.dtype).eps <= 2  # each difference is exact
    elif zero:
        in_half2 = False
    planes, per_element = 1, 16 // dtype.bits
    if packing and packing.order == "planes":
        planes, per_element = dtype.bits, WORD_BITS
    return WeightFormat(
        dtype, minifloat, scale.minifloat if scale else None, planes, per_element, group_size,
        bool(scale), bool(zero), in_half2,
    )  # fmt: skip


def scales_as_read(problem: Problem, operand: Layout, given: Quantization) -> Quantization:
    """In vectors along N, and one for each row. They apply in float32, so none is kept wider."""

    def staged(x: Layout, is_scale: bool) -> Layout:
        keeps_dtype = x.dtype in _STAGED_DTYPES or (is_scale and x.minifloat)
        dtype = x.dtype if keeps_dtype else torch.float32
        is_whole = x.transposed.rows_vectorized and not x.repeats and given.block_rows == 1
        if dtype == x.dtype and is_whole:
            return x
        whole = x._replace(dtype=dtype, rows=operand.rows)
        return aligned_layout(whole.transposed, problem.batch).transposed

    scale, zero, group_size, _ = given
    return Quantization(scale and staged(scale, True), zero and staged(zero, False), group_size)


def _depths(problem: Problem) -> tuple[int, int]:
    """The range of `block_k`. A row is at least 16 bytes, and a stage holds whole groups or part of
    one.
    """
    form = _format(problem)
    group, least = form.group_size, 8 * VECTOR_BYTES if form.per_element == WORD_BITS else 0
    return max(least, CHUNK.value), min(1024, group & -group if group.bit_count() > 1 else 1024)


def can_implement(problem: Problem) -> bool:
    sized = problem.k > 0 and not problem.needs_int64
    if not problem.is_weight_only or problem.gpu == INTERPRETER or not sized:
        return False
    # An operand with indices or groups is never copied first.
    in_place = can_read(problem, problem.a) and can_read(problem, problem.b)
    if problem.is_gather_scatter and (problem.indices.b or not in_place):
        return False
    least, most = _depths(problem)
    return least <= most


def can_read(problem: Problem, operand: Layout) -> bool:
    """TMA takes no stride of 0, which a single token has. It does not load one that is gathered."""
    is_gathered = bool(problem.indices.a) and operand.bits == 16
    return operand.rows_vectorized and (is_gathered or not operand.repeats)


def as_run(problem: Problem, tile: TileConfig) -> TileConfig:
    """Halves a tile of 16 rows for M up to 8, or tiny groups. No MMA takes fewer."""
    thin = (problem.m <= MMA_SYNC.n or problem.has_tiny_groups) and tile.height == 16
    return dataclasses.replace(tile, block_m=MMA_SYNC.n) if thin else tile


def compiled_as(problem: Problem, tile: TileConfig) -> TileConfig:
    return dataclasses.replace(as_run(problem, tile), split_k=1)


def stage_blocks(problem: Problem, tile: TileConfig, consumers: int) -> dict[str, StageBlock]:
    """By the names of the kernel's parameters."""
    assert problem.b.quantization
    form, rows = _format(problem), max(1, tile.width // consumers)
    words = problem.b.stored
    elements = words if form.per_element == WORD_BITS else as_elements(words, torch.int16)
    blocks = {
        "a": StageBlock(problem.a, tile.height, tile.block_k),
        "b": StageBlock(elements, rows, tile.block_k // form.per_element, form.planes),
    }
    groups = tile.block_k // (form.group_size or tile.block_k)
    for name, layout in problem.b.quantization.tensors.items():
        lines = max(1, groups, _BLOCK_ALIGNMENT // (rows * layout.dtype.itemsize))
        blocks[name] = StageBlock(layout.transposed, lines, rows, swizzled=False)
    return blocks


def stage_bytes(problem: Problem, tile: TileConfig, consumers: int) -> int:
    blocks = stage_blocks(problem, tile, consumers)
    return blocks.pop("a").nbytes + consumers * sum(block.nbytes for block in blocks.values())


def _regroups_result(problem: Problem, tile: TileConfig) -> bool:
    """Whether to change layout to store. In the MMA's, a 16-bit row fills only half a sector."""
    return tile.height > _SUBTILE and problem.out.dtype.itemsize < 4 and problem.out.rows_vectorized


def _other_bytes(problem: Problem, tile: TileConfig) -> int:
    return _BOOKKEEPING_BYTES + (tile.height > _SUBTILE) * 2 * _SUBTILE * tile.width


def size_config(problem: Problem, config: triton.Config, consumers: int) -> TileConfig:
    least, most = _depths(problem)
    block_k = config.kwargs["BLOCK_K"] // (2 if problem.b.bits > 4 else 1)
    tile = tile_from(config, min(max(block_k, least), most))
    room = problem.gpu.shared_bytes // config.kwargs["OCCUPANCY"] - _other_bytes(problem, tile)
    stages = min(tile.num_stages, max(2, room // stage_bytes(problem, tile, consumers)))
    return dataclasses.replace(tile, num_stages=stages)


def resource_needs(
    problem: Problem, tile: TileConfig, consumers: int, wgmma: bool
) -> ResourceNeeds:
    """Each warp takes 16 or 32 rows of the weights."""
    name = WGMMA.spell(16).replace("N", str(tile.height)) if wgmma else MMA_SYNC.spell(16)
    stages = tile.num_stages * stage_bytes(problem, tile, consumers)
    most_warps = max(1, tile.width // MMA_SYNC.m)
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


def _parts_bytes(problem: Problem, tile: TileConfig) -> int:
    """The shared memory in which a cluster's first program receives the other K splits."""
    return (tile.split_k - 1) * as_run(problem, tile).height * tile.width * 4


def with_cluster_sum(
    problem: Problem,
    tile: TileConfig,
    needs: ResourceNeeds,
    occupancy: Callable[[ResourceNeeds], int],
) -> ResourceNeeds:
    """Has a cluster sum the K splits, if all programs then still fit the GPU at once.

    That depends on M, so batch-invariant mode leaves them to the second kernel.
    """
    gpu, splits, parts = problem.gpu, tile.split_k, _parts_bytes(problem, tile)
    is_whole = gpu.wgmma and problem.splits == 1
    is_whole &= not (problem.invariant or problem.is_gather_scatter)
    summing = needs._replace(shared_bytes=needs.shared_bytes + parts, sums_in_cluster=True)
    if not (is_whole and 1 < splits <= MAX_CLUSTER and parts <= _MOST_PARTS_BYTES):
        return needs
    room = occupancy(summing) * gpu.sms_in_clusters(splits)
    fits = problem.count_tiles(tile.height, tile.width) * splits <= room
    return summing if fits and summing.shared_bytes <= gpu.shared_bytes else needs


def cluster_launch(problem: Problem, tile: TileConfig) -> dict[str, Any]:
    """`Launch`'s keywords where a cluster sums the K splits."""
    more = _parts_bytes(problem, tile) + BARRIER_BYTES.value
    return {
        "programs": problem.count_tiles(tile.height, tile.width) * tile.split_k,
        "cluster": tile.split_k,
        "shared_bytes": lambda tritons: round_up(tritons, VECTOR_BYTES) + more,
    }


def traits(
    problem: Problem, tile: TileConfig, consumers: int, wgmma: bool, **more: Any
) -> WeightOnlyTraits:
    buffers = {name: x.buffer for name, x in stage_blocks(problem, tile, consumers).items()}
    warps, width = tile.num_warps // consumers, tile.width // consumers
    store_layout = None
    if _regroups_result(problem, tile):
        columns = width // 2 if problem.gated else width
        store_layout = tiling.copy_layout(problem.out, _SUBTILE, columns, warps, WARP_THREADS)
    return WeightOnlyTraits(
        **common_traits(problem, tile),
        format=_format(problem),
        a_buffer=buffers["a"],
        b_buffer=buffers["b"],
        scale_buffer=buffers.get("scale"),
        zero_buffer=buffers.get("zero"),
        stages=tile.num_stages,
        consumers=consumers,
        warps=warps,
        uses_wgmma=wgmma,
        lanes_in_a_row=8 if problem.indices.a and tile.height > 16 else WARP_THREADS,
        subtile_m=_SUBTILE,
        store_layout=store_layout,
        **more,
    )


def bind_weight_only(
    kernel: Any, problem: Problem, tile: TileConfig, binders: Mapping[str, Binder], **named: Any
) -> Runner:
    """`binders` has one for each of `stage_blocks`."""
    element = torch.int32 if _format(problem).per_element == WORD_BITS else torch.int16
    bind_scale, bind_zero = binders.get("scale"), binders.get("zero")
    bind_b, bind_out = reinterpreting(binders["b"], element), bind_view(problem.out)

    def tensors(arguments: Arguments) -> Sequence[Any]:
        b = arguments.b  # every binder needs a tensor, even one that ignores it
        scale, zero = b.scale if bind_scale else b.data, b.zero if bind_zero else b.data
        return arguments.a.data, b.data, scale, zero, arguments.out

    return bind_gemm(
        kernel,
        problem._replace(b=problem.b.values),  # the scales are parameters of their own
        tile,
        (binders["a"], bind_b, bind_optional(bind_scale), bind_optional(bind_zero), bind_out),
        tensors=tensors,
        **named,
    )
