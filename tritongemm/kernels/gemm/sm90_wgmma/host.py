"""What the Hopper kernel can implement, and how it is launched."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from tritongemm.core import symbolic
from tritongemm.core.hardware import WARP_THREADS, WGMMA
from tritongemm.core.layout import Layout
from tritongemm.core.problem import Arguments, Problem, Runner
from tritongemm.core.rounding import ceil_div
from tritongemm.core.tile_config import TileConfig
from tritongemm.device.loaders import copy_pixels, copy_to_addresses
from tritongemm.device.ptx.wgmma import SharedOperand, Wgmma
from tritongemm.device.scheduler import RASTER_GROUP_ROWS
from tritongemm.device.views import MatrixStrides, encode_size
from tritongemm.kernels.common.binding import bind_optional, bind_view, triton_dtype
from tritongemm.kernels.common.tensor_map import TensorMap, shared_layout
from tritongemm.kernels.convert.repack import aligned_layout
from tritongemm.kernels.gemm import integer_mma, tiling
from tritongemm.kernels.gemm.sm90_wgmma import float8_host, resources, tile_space
from tritongemm.kernels.gemm.sm90_wgmma.epilogue_store import STACK
from tritongemm.kernels.gemm.sm90_wgmma.pipeline import (
    OperandTraits,
    StoreTraits,
    TileSizes,
    WgmmaTraits,
)
from tritongemm.kernels.gemm.spec import KernelSpec, bind_gemm, block_k_of, tile_from
from tritongemm.runtime.parameters import Binder

# The producer of a, and the rest of its warpgroup, which copies any block scales.
_LAST_WARPS = (1, 2)
_EPILOGUE_VECTORS = 2  # that a store warp's thread takes at once. More would spill
_DESCRIPTOR_PARAMETERS = 7  # in PTX: the tensor map, three sizes and three strides
_FLOAT_TYPES = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "tf32"}
_LANES_IN_A_ROW = 8  # 128 bytes. With more, a thread would keep the addresses of more rows


def _can_implement(problem: Problem) -> bool:
    typed = problem.a.bits <= 16 or problem.precision == "tf32"
    typed &= problem.path in (None, "planes", "int8")
    typed &= not problem.is_weight_only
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


def _size_config(problem: Problem, config: triton.Config) -> TileConfig:
    bits = integer_mma.operand_bits(problem)
    if not integer_mma.needs_inline_asm(problem):
        return tile_from(config, block_k_of(config, bits))
    # A k-tile of planes or uint8 is at most one swizzle wide.
    # More stages keep the same bytes in flight.
    parts = ceil_div(config.kwargs["K_BYTES"], resources.SWIZZLE_BYTES)
    return tile_from(config, block_k_of(config, bits) // parts, config.num_stages * parts)


class _Operand(NamedTuple):
    bind: Binder | None  # if TMA loads it, as are `matrix_strides`
    traits: OperandTraits
    shared: SharedOperand
    bind_edge: Binder
    matrix_strides: tuple[int, ...] | None = None


def _operand(
    problem: Problem, tile: TileConfig, is_b: bool, descriptors: tuple[str, ...]
) -> _Operand:
    layout, rows = (problem.b, tile.width) if is_b else (problem.a, tile.height)
    if is_b and problem.conv:
        layout = _flat_filters(problem, layout) or layout
    size, line_bytes = layout.dtype.itemsize, resources.slice_bytes(problem, tile)
    slice_k = line_bytes // size
    tensor_map = TensorMap.of(layout, problem.batch, rows, slice_k * layout.per_element)
    run = resources.gate_run(problem, tile) * is_b
    if transposed := tensor_map.transposed:
        line_bytes = math.gcd((run or rows) * size, resources.SWIZZLE_BYTES)
    shared, length = SharedOperand(line_bytes, transposed), line_bytes // size
    traits = functools.partial(
        OperandTraits,
        transposed=transposed,
        line_bytes=line_bytes,
        line_length=length,
        gate_run=run,
    )
    bind_copied = None
    if resources.gathered(problem)[is_b]:
        depth = tile.block_k // layout.per_element
        lanes = tiling.copy_layout(layout.stored, rows, depth, WGMMA.warps, _LANES_IN_A_ROW)
        copy = copy_pixels if problem.conv else copy_to_addresses
        traits = functools.partial(traits, copy=copy, copy_layout=lanes, rows=rows)
        bind_copied, descriptors = bind_view(layout.stored), descriptors[:1]
        if not resources.loaded_by_tma(problem)[is_b]:
            return _Operand(None, traits(), shared, bind_copied)

    is_wide = is_b != tile.swap and resources.max_n(problem, tile) > resources.MAX_BOX
    boxes = 1 + (is_wide and not transposed)
    bind = functools.partial(
        tensor_map._replace(block=[1, WGMMA.n, length]).bind,
        TensorDescriptor,
        shared_layout(layout.dtype, length),
        tf32=problem.precision == "tf32",
    )
    lines = slice_k if transposed else run or rows // boxes
    edge_lines = lines if transposed or run else (layout.rows - 1) % lines + 1
    # An epilogue that combines columns needs the zeros, and groups start their tiles anywhere.
    stops_at_edge = not (problem.reduces if is_b else problem.row_groups)
    return _Operand(
        bind(box=(1, lines, length)),
        traits(descriptors=descriptors, boxes=boxes, stops_at_edge=stops_at_edge),
        shared,
        bind_copied or bind(box=(1, edge_lines, length)),
        tensor_map.matrix_strides,
    )


class _Result(NamedTuple):
    bind: Binder
    traits: StoreTraits
    bind_edge: Binder | None = None  # these two if TMA stores it
    matrix_strides: tuple[int, ...] | None = None


def _result(problem: Problem, tile: TileConfig) -> _Result:
    subtile, out = resources.subtile(problem, tile), problem.out
    halves_differ = resources.halves_differ(problem)
    traits = functools.partial(StoreTraits, subtile=subtile, halves_differ=halves_differ)
    if resources.stores_from_registers(problem):
        return _Result(bind_view(out), traits(reduces=problem.reduces))
    buffers = resources.count_buffers(problem, tile)
    rows, columns = (resources.consumer_rows(tile), subtile)[:: -1 if tile.swap else 1]
    rest = tile.mma_n % subtile or subtile
    if problem.gated:
        columns, rest = columns // 2, rest if tile.swap else rest // 2
    if resources.has_store_warps(problem) and not problem.derivative:
        stacks = (buffers, rows * columns // STACK.value, STACK.value)
        unswizzled = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
        warps, *_ = resources.warp_roles(problem, tile).helper_warps
        return _Result(
            bind_view(out), traits(buffer_shape=stacks, buffer_layout=unswizzled, warps=warps)
        )
    shape, swizzled = (buffers, 1, rows, columns), shared_layout(out.dtype, columns)
    traits = functools.partial(traits, buffer_shape=shape, buffer_layout=swizzled)
    if problem.derivative:
        warps, *_ = resources.warp_roles(problem, tile).helper_warps
        vectors = out._replace(zero_padded=True, row_stride=0)
        lanes = tiling.copy_layout(vectors, rows, columns, warps, WARP_THREADS)
        taken = min(rows, _EPILOGUE_VECTORS * warps * lanes.threads_per_warp[0])
        return _Result(
            bind_view(out), traits(warps=warps, epilogue_layout=lanes, epilogue_rows=taken)
        )
    lanes = tiling.copy_layout(out, rows, columns, WGMMA.warps, WARP_THREADS)
    if resources.is_scattered(problem):
        return _Result(bind_view(out), traits(scatter_layout=lanes))
    tensor_map = TensorMap.of(out, problem.batch, rows, columns)
    line = min(columns, resources.SWIZZLE_BYTES // out.dtype.itemsize)
    bind = functools.partial(tensor_map.bind, TensorDescriptor, swizzled)
    if problem.row_groups:
        grouped = traits(scatter_layout=lanes, grouped=True)
        return _Result(bind(), grouped, bind_view(out), tensor_map.matrix_strides)
    if problem.triangle:
        cut = traits(scatter_layout=lanes)
        return _Result(bind(), cut, bind_view(out), tensor_map.matrix_strides)
    edge = bind(box=(1, rest, line) if tile.swap else (1, rows, min(rest, line)))
    return _Result(bind(), traits(), edge, tensor_map.matrix_strides)


def _mma(problem: Problem, tile: TileConfig, a: SharedOperand, b: SharedOperand) -> Wgmma:
    bits, slice_bytes = integer_mma.operand_bits(problem), resources.slice_bytes(problem, tile)
    if name := _FLOAT_TYPES.get(problem.a.dtype):
        types = ["f32", name, name]
    elif problem.is_float8:
        types = ["f32", *resources.float8_types(problem).split(".")[:: -1 if tile.swap else 1]]
    else:
        types = ["s32", *integer_mma.operand_types(problem).split(".")[:: -1 if tile.swap else 1]]
    step = resources.n_step(problem, tile.swap) if problem.is_plain else tile.mma_n
    step = max(step, 2 * resources.gate_run(problem, tile))
    return Wgmma(
        types=".".join(types),
        depth=WGMMA.depth(bits),
        rows=resources.consumer_rows(tile),
        widths=range(step, resources.max_n(problem, tile) + 1, step),
        max_n=resources.warp_roles(problem, tile).widest,
        a=b if tile.swap else a,
        b=a if tile.swap else b,
        slices=tile.block_k * bits // 8 // slice_bytes,
        slice_bytes=slice_bytes,
        a_pitch=tile.mma_m * slice_bytes,
        promotion=float8_host.promotion(problem, tile),
    )


def _mmas_in_flight(problem: Problem, tile: TileConfig) -> int:
    # Several consumers with large tiles cover each other's waits, so each can release its stage
    # at once. A convolution's k-tiles are too short for that.
    is_large = tile.mma_m * resources.max_n(problem, tile) > 128 * 128
    covered = resources.count_warpgroups(tile) > 1 and is_large and not problem.conv
    # A producer that rounds to TF32 holds one stage back. Of two, that would leave none to fill.
    rounds = any(resources.gathered(problem)) and problem.precision == "tf32"
    if covered or (rounds and tile.num_stages == 2):
        return 0
    return 0 if resources.fragment_registers(problem, tile) else 1  # the next k-tile reuses those


def _warp_roles(problem: Problem, tile: TileConfig) -> dict[str, Any]:
    """The traits that lay out the warps: consumers, any store warps, the producer, any spares."""
    roles, gathers = resources.warp_roles(problem, tile), resources.gathered(problem)
    others = resources.count_consumers(tile) - 1  # the first consumer is Gluon's default partition
    helpers = roles.helper_warps + (() if any(gathers) else _LAST_WARPS)
    tma_loads = sum(resources.loaded_by_tma(problem))
    registers = [roles.registers] * others + [roles.helper_registers] * len(helpers)
    if roles.epilogue_registers:
        registers[others : 2 * others + 1] = [roles.epilogue_registers] * (others + 1)
    copying_warps = WGMMA.warps if any(gathers) else _LAST_WARPS[-1] * bool(problem.group_size)
    return {
        "gathers": any(gathers),
        "rounds_to_tf32": any(gathers) and problem.precision == "tf32",
        "producer_arrivals": tma_loads + copying_warps * WARP_THREADS,
        "warpgroups": resources.count_warpgroups(tile),
        "ping_pong": tile.teams,
        "roles": 1 + others + len(helpers),
        "producer_role": others + len(roles.helper_warps),
        "worker_warps": (WGMMA.warps,) * others + helpers,
        "worker_registers": tuple(registers),
    }


def _sizes(problem: Problem, tile: TileConfig, splits: int) -> TileSizes:
    height, width = tile.height * tile.cluster, tile.width * tile.cluster_n
    down, raster_group = ceil_div(problem.m, height), ceil_div(RASTER_GROUP_ROWS.value, height)
    # A large b that is read in one pass would only push a and the result out of L2.
    a_bytes, b_bytes = (x.count_bytes(problem.batch) for x in (problem.a, problem.b))
    is_large = b_bytes > problem.gpu.l2_bytes // 8 and b_bytes > 2 * a_bytes
    return TileSizes(
        mma_n=tile.mma_n,
        stages=tile.num_stages,
        log_cluster_m=tile.cluster.bit_length() - 1,
        log_cluster_n=tile.cluster_n.bit_length() - 1,
        splits=splits,
        clusters_down=down,
        clusters_across=ceil_div(problem.n, width),
        raster_group=symbolic.apply(min, down, raster_group),
        first_row=sum(1 << across * tile.cluster for across in range(tile.cluster_n)),
        streams_b=is_large and down <= raster_group and problem.is_plain,
    )


def _a_first(arguments: Arguments) -> Sequence[torch.Tensor]:
    a, b, out = arguments.a.data, arguments.b.data, arguments.out
    return a, b, a, b, out, out


def _b_first(arguments: Arguments) -> Sequence[torch.Tensor]:
    a, b, out = arguments.a.data, arguments.b.data, arguments.out
    return b, a, b, a, out, out


def _prepare(kernel: Any, problem: Problem, tile: TileConfig) -> Runner:
    gathers_a, gathers_b = resources.gathered(problem)
    names = tuple(f"{kernel.__name__}_param_{i * _DESCRIPTOR_PARAMETERS}" for i in range(6))
    by_tma = resources.loaded_by_tma(problem)
    first, second = names[: 2 * sum(by_tma) : max(1, sum(by_tma))], names[1:4:2]
    is_b_first = not by_tma[0]
    a = _operand(problem, tile, False, first)
    b = _operand(problem, tile, True, first if is_b_first else second)
    result, mma = _result(problem, tile), _mma(problem, tile, a.shared, b.shared)
    splits = tile.split_k if resources.sums_splits(problem, tile) else 1
    count = 4 + (result.bind_edge is not None) * (
        1 if problem.row_groups or problem.triangle else 2
    )
    descriptors = () if gathers_a or gathers_b else names[:count]
    a_scales, b_scales = float8_host.scale_traits(problem, tile)
    scale_bytes = resources.scale_bytes(problem, tile)
    traits = WgmmaTraits(
        **_warp_roles(problem, tile),
        a=a.traits,
        b=b.traits,
        a_scales=a_scales,
        b_scales=b_scales,
        scale_bytes=scale_bytes,
        store=result.traits,
        deferred_subtiles=resources.deferred_subtiles(problem, tile),
        swap=tile.swap,
        mma=mma,
        mma_m=tile.mma_m,
        consumer_rows=mma.rows,
        n_step=mma.widths.step,
        max_n=resources.max_n(problem, tile),
        accumulator=triton_dtype(problem.accumulator),
        mmas_in_flight=_mmas_in_flight(problem, tile),
        block_k=tile.block_k,
        slices=mma.slices,
        slice_bytes=mma.slice_bytes,
        slice_k=mma.slice_bytes // problem.a.dtype.itemsize,
        per_element=problem.a.per_element,
        pdl=problem.gpu.pdl,
        sums_splits=splits > 1,
        descriptors=descriptors,
    )
    programs = tiling.persistent_programs(problem, tile)
    chunks = tiling.launch_chunks(problem, tile)
    if splits > 1:  # each program has one tile
        programs = splits * problem.count_tiles(
            tile.height, tile.width, tile.cluster, tile.cluster_n
        )
        chunks = [(0, programs)]
    operands = (b, a) if is_b_first else (a, b)
    binders = [*(x.bind for x in operands), *(x.bind_edge for x in operands)]
    return bind_gemm(
        kernel,
        problem,
        tile,
        [bind_optional(bind) for bind in (*binders, result.bind, result.bind_edge)],
        tensors=_b_first if is_b_first else _a_first,
        strides=MatrixStrides(a=a.matrix_strides, b=b.matrix_strides, out=result.matrix_strides),
        encoded_sizes=TileSizes._make(map(encode_size, _sizes(problem, tile, splits))),
        TRAITS=traits,
        programs=programs,
        chunks=chunks,
        cluster=tile.cluster_size * splits,
        shared_bytes=functools.partial(
            resources.launch_bytes,
            resources.pipeline_bytes(problem, tile),
            tile.num_stages * scale_bytes,
        ),
        a_per_element=problem.a.per_element,
        num_warps=WGMMA.warps,
        maxnreg=resources.warp_roles(problem, tile).average,
    )


SPEC = KernelSpec(
    name="wgmma",
    can_implement=_can_implement,
    requirements="planes, bytes, float8, float16, bfloat16 or TF32 on sm_90, and sizes from 1 to "
    "2^30. "
    "With indices: no k_weights, and aligned lines along K, or for 16-bit types along either axis. "
    "To convolve: filters of one plane, or of bytes in over 8 channels",
    can_read=_can_read,
    can_transpose=resources.can_transpose,
    size_config=_size_config,
    resource_needs=resources.resource_needs,
    prepare=_prepare,
    compiled_as=resources.compiled_as,
    sums_splits=resources.sums_splits,
    pairs_halves=lambda problem: not problem.has_unaligned_halves,
    rank=tile_space.rank,
    sums_in_order=True,
    quick_tile=tile_space.quick_tile,
    scales_as_read=float8_host.scales_as_read,
)
