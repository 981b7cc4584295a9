"""What the Hopper kernel can implement, and how it is launched."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from tritongemm.core.hardware import WARP_THREADS, WGMMA
from tritongemm.core.layout import Layout
from tritongemm.core.problem import Arguments, Problem, Runner
from tritongemm.core.rounding import ceil_div
from tritongemm.core.tile_config import TileConfig
from tritongemm.device.loaders import copy_strided, copy_swizzled, copy_tma, copy_tma_bits
from tritongemm.device.views import MatrixStrides
from tritongemm.kernels.common.binding import bind_optional, bind_view, triton_dtype
from tritongemm.kernels.common.tensor_map import Buffer, TensorMap, shared_layout
from tritongemm.kernels.convert.repack import aligned_layout
from tritongemm.kernels.gemm import integer_mma, tiling
from tritongemm.kernels.gemm.sm90_wgmma import multicast_boxes, resources
from tritongemm.kernels.gemm.sm90_wgmma.epilogue_store import STACK
from tritongemm.kernels.gemm.sm90_wgmma.pipeline import OperandTraits, StoreTraits, WgmmaTraits
from tritongemm.kernels.gemm.spec import KernelSpec, bind_gemm, block_k_of, common_traits, tile_from
from tritongemm.runtime.triton_internals import Binder

_LANES_IN_A_ROW = 8  # 128 bytes. With more, a thread would keep the addresses of more rows


def _can_implement(problem: Problem) -> bool:
    typed = problem.a.bits <= 16 or problem.precision == "tf32"
    typed &= problem.path in (None, "planes", "int8")
    sized = problem.k > 0 and not problem.needs_int64
    readable = (
        _can_gather(problem)
        if problem.is_gather_scatter
        else not problem.conv or _can_convolve(problem)
    )
    return problem.gpu.wgmma and typed and sized and readable


def _flat_filters(problem: Problem, b: Layout) -> Layout | None:
    """The filters as a matrix for TMA, one in each row; None unless their taps are contiguous."""
    length, per_element = problem.tap_length, b.per_element
    if not b.rows_vectorized or b.row_stride * per_element != length:
        return None
    return b._replace(rows=problem.n, columns=problem.k, row_stride=problem.k // per_element)


def _can_convolve(problem: Problem) -> bool:
    b = problem.b if problem.b.packing else aligned_layout(problem.b, problem.batch)
    return _flat_filters(problem, b) is not None


def _can_read(problem: Problem, operand: Layout) -> bool:
    if problem.conv:
        return _flat_filters(problem, operand) is not None
    return problem.is_gather_scatter or tiling.tma_can_read(problem, operand)


def _can_gather(problem: Problem) -> bool:
    """Gathered operands are never copied first, so the kernel must read them as they lie."""
    a, b = problem.a, problem.b
    in_vectors = [
        x.rows_vectorized or (x.dtype.itemsize == 2 and x.transposed.rows_vectorized)
        if gathered
        else tiling.tma_can_read(problem, x)
        for x, gathered in zip((a, b), resources.gathered(problem), strict=True)
    ]
    return all(in_vectors) and not problem.indices.k_weights


def _bind(tensor_map: TensorMap, dtype: torch.dtype) -> Binder:
    return tensor_map.bind(TensorDescriptor, shared_layout(dtype, tensor_map.length))


def _size_config(problem: Problem, config: triton.Config) -> TileConfig:
    bits = integer_mma.operand_bits(problem)
    if not integer_mma.needs_inline_asm(problem):
        return tile_from(config, block_k_of(config, bits))
    # The asm's k-tile is at most one swizzle wide. More stages keep the same bytes in flight.
    parts = ceil_div(config.kwargs["K_BYTES"], resources.ASM_LINE_BYTES)
    return tile_from(config, block_k_of(config, bits) // parts, config.num_stages * parts)


class _Operand(NamedTuple):
    bind: Binder
    tensor_map: TensorMap
    buffer: Buffer
    traits: OperandTraits
    matrix_strides: tuple[int, ...] | None


def _operand(
    problem: Problem, layout: Layout, rows: int, block_k: int, gathered: bool = False
) -> _Operand:
    tensor_map = TensorMap.of(layout, problem.batch, rows, block_k)
    buffer = Buffer.of(layout.dtype, tensor_map.lines, tensor_map.length)
    if gathered:
        layout, depth = layout.stored, block_k // layout.per_element
        lanes = tiling.copy_layout(layout, rows, depth, WGMMA.warps, _LANES_IN_A_ROW)
        copy = copy_swizzled if integer_mma.needs_inline_asm(problem) else copy_strided
        bind, strides = bind_view(layout), None
    else:
        lanes, copy = None, copy_tma_bits if layout.packing else copy_tma
        bind, strides = _bind(tensor_map, layout.dtype), tensor_map.matrix_strides
    transposed = tensor_map.transposed
    traits = OperandTraits(copy=copy, buffer=buffer, transposed=transposed, copy_layout=lanes)
    return _Operand(bind, tensor_map, buffer, traits, strides)


def _result(
    problem: Problem, tile: TileConfig
) -> tuple[Binder, tuple[int, ...] | None, StoreTraits]:
    """The result's binder, its matrix strides if TMA stores it, and the way that it leaves."""
    rows, width = resources.warpgroup_rows(tile), resources.subtile_n(problem, tile)
    buffers, out = resources.count_buffers(problem, tile), problem.out
    traits = functools.partial(StoreTraits, subtile_n=width)
    if resources.stores_from_registers(problem):
        return bind_view(out), None, traits()
    if resources.has_store_warps(problem):
        stacks = (buffers, rows * width // STACK.value, STACK.value)
        unswizzled = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
        return bind_view(out), None, traits(buffer_shape=stacks, buffer_layout=unswizzled)
    shape, swizzled = (buffers, 1, rows, width), shared_layout(out.dtype, width)
    traits = functools.partial(traits, buffer_shape=shape, buffer_layout=swizzled)
    if resources.is_scattered(problem):
        lanes = tiling.copy_layout(out, rows, width, WGMMA.warps, WARP_THREADS)
        return bind_view(out), None, traits(scatter_layout=lanes)
    tensor_map = TensorMap.of(out, problem.batch, rows, width)
    return _bind(tensor_map, out.dtype), tensor_map.matrix_strides, traits()


def _mmas_in_flight(problem: Problem, tile: TileConfig) -> int:
    # Several consumers with large tiles cover each other's waits, so each can release its stage
    # at once. A convolution's k-tiles are too short for that.
    shared = tile.height > resources.warpgroup_rows(tile)
    covered = shared and tile.height * tile.width >= 128 * 128 and not problem.conv
    # A producer that rounds to TF32 holds one stage back. Of two, that would leave none to fill.
    rounds = any(resources.gathered(problem)) and problem.precision == "tf32"
    return 0 if covered or (rounds and tile.num_stages == 2) else 1


def _warp_roles(problem: Problem, tile: TileConfig) -> dict[str, Any]:
    """The traits that lay out the warps: consumers, any store warps, the producer, any spares."""
    roles = resources.warp_roles(problem, tile)
    others = resources.count_consumers(tile) - 1  # the first consumer is Gluon's default partition
    helpers = roles.helper_warps + (multicast_boxes.SPARE_WARPS if tile.cluster > 1 else ())
    return {
        "warpgroups": tile.height // resources.warpgroup_rows(tile),
        "ping_pong": tile.teams,
        "roles": 1 + others + len(helpers),
        "producer_role": others + len(roles.helper_warps),
        "worker_warps": (WGMMA.warps,) * others + helpers,
        "worker_registers": (roles.registers,) * others + (roles.helper_registers,) * len(helpers),
    }


def _tensors(arguments: Arguments) -> Sequence[torch.Tensor]:
    """Each panel of B has its own descriptor."""
    return arguments.a.data, arguments.b.data, arguments.b.data, arguments.out


def _prepare(kernel: Any, problem: Problem, tile: TileConfig) -> Runner:
    a_rows, b_rows, extra_rows = resources.warpgroup_rows(tile), tile.block_n, tile.extra_n
    asm_types = None
    if integer_mma.needs_inline_asm(problem):
        asm_types = integer_mma.operand_types(problem)
        a_rows = b_rows = resources.asm_block_lines(tile)
        extra_rows = 0
    gathers_a, gathers_b = gathered = resources.gathered(problem)
    b_layout = (problem.conv and _flat_filters(problem, problem.b)) or problem.b
    a = _operand(problem, problem.a, a_rows, tile.block_k, gathers_a)
    b = _operand(problem, b_layout, b_rows, tile.block_k, gathers_b)
    extra = _operand(problem, b_layout, extra_rows or b_rows, tile.block_k)
    bind_out, out_strides, store = _result(problem, tile)
    traits = WgmmaTraits(
        **common_traits(problem, tile),
        **_warp_roles(problem, tile),
        a=a.traits,
        b=b.traits,
        extra_buffer=extra.buffer,
        store=store,
        deferred_subtiles=resources.deferred_subtiles(problem, tile),
        stages=tile.num_stages,
        a_rows=a_rows,
        stage_k=a.buffer.lines if a.tensor_map.transposed else a.buffer.length,
        producer_arrivals=(not all(gathered)) + any(gathered) * WGMMA.warps * WARP_THREADS,
        accumulator=triton_dtype(problem.accumulator),
        max_mma_n=resources.max_mma_n(problem, tile),
        mmas_in_flight=_mmas_in_flight(problem, tile),
        asm_types=asm_types,
        cluster=tile.cluster,
        multicast=multicast_boxes.loads(problem, tile) if tile.cluster > 1 else None,
    )
    return bind_gemm(
        kernel,
        problem,
        tile,
        (a.bind, b.bind, bind_optional(extra.bind if extra_rows else None), bind_out),
        tensors=_tensors,
        strides=MatrixStrides(a=a.matrix_strides, b=b.matrix_strides, out=out_strides),
        TRAITS=traits,
        programs=tiling.persistent_programs(problem, tile),
        chunks=tiling.launch_chunks(problem, tile),
        cluster=tile.cluster,
        static_bytes=resources.static_bytes(problem, tile),
        tf32=problem.precision == "tf32",
        a_per_element=problem.a.per_element,
        num_warps=WGMMA.warps,
    )


SPEC = KernelSpec(
    name="wgmma",
    can_implement=_can_implement,
    requirements="planes, bytes, float16, bfloat16 or TF32 on sm_90, and sizes from 1 to 2^30. "
    "With indices: no k_weights, and aligned lines along K, or for 16-bit types along either axis. "
    "To convolve: filters of one plane, or of bytes in over 8 channels",
    can_read=_can_read,
    size_config=_size_config,
    resource_needs=resources.resource_needs,
    prepare=_prepare,
    variant=resources.deferred_subtiles,
)
