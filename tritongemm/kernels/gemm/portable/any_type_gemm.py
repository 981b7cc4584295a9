"""The portable GEMM, in plain Triton: every type and layout, on every GPU and in the interpreter.

It is the main kernel for fp16, int8 and fp64 before sm_90, and the twin that tests hold every
inline-asm path against.
"""

import triton
import triton.language as tl

from tritongemm.autotune.hooks import PRUNE, do_bench
from tritongemm.device.dot import multiply, multiply_float8, multiply_weighted
from tritongemm.device.epilogue.apply import Epilogue, Scalars, make_scalars
from tritongemm.device.epilogue.gating import rows_of_b
from tritongemm.device.epilogue.store import apply_epilogue_and_store
from tritongemm.device.indexing import Block, block_at, first_block
from tritongemm.device.loaders import load_strided
from tritongemm.device.mainloop_inputs import MainloopInputs
from tritongemm.device.ptx.pdl import pdl_launch_dependents, pdl_wait
from tritongemm.device.scheduler import Schedule, Tile, for_each_tile
from tritongemm.device.subbyte.bit_planes import count_passes, doublings, first_pair, next_pair
from tritongemm.device.subbyte.dequantize import block_scales, dequantize_block
from tritongemm.device.subbyte.minifloats import values_of
from tritongemm.device.views import View, with_plane
from tritongemm.kernels.gemm.portable import configs, host
from tritongemm.kernels.gemm.spec import SIZES, gemm_kernel


@triton.jit
def _mainloop(
    a: View, b: View, inputs: MainloopInputs, tile: Tile, pair: tl.tuple, a_first: Block,
    b_first: Block, TRAITS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One pass over K. With bit planes, it multiplies this pair of them."""
    acc = tl.zeros((TRAITS.block_m, TRAITS.block_n), TRAITS.accumulator)
    a_batch, b_batch = with_plane(tile.batch, pair[0]), with_plane(tile.batch, pair[1])
    for k_tile in range(tile.k_tiles):
        k = tile.k + k_tile * TRAITS.block_k
        a_block = TRAITS.load_a(a, a_batch, block_at(inputs.a.gather, a_first, k))
        b_block = TRAITS.load_b(b, b_batch, block_at(inputs.b.gather, b_first, k))
        a_block, b_block = values_of(a_block, a), values_of(b_block, b)
        if TRAITS.dequantizes:
            place = block_at(None, b_first, k)
            b_block = dequantize_block(b_block, inputs.b, tile.batch, place, a_block.dtype)
        if TRAITS.is_float8:
            scales = block_scales(inputs, tile.batch, a_first, b_first, k)
            acc = multiply_float8(a_block, b_block, scales, acc, TRAITS.promotes)
        elif inputs.k_weights is None:
            acc = multiply(a_block, b_block, acc, TRAITS.precision)
        else:
            row = Block(tl.zeros((1, 1), tl.int32), a_first.depth, k, 1, tile.k_end)
            weights = load_strided(inputs.k_weights, (), row)
            acc = multiply_weighted(a_block, weights, b_block, acc, TRAITS.precision)
    return acc


@triton.jit
def _compute_tile(
    a: View, b: View, out: View, inputs: MainloopInputs, epilogue: Epilogue, scalars: Scalars,
    schedule: Schedule, tile: Tile, TRAITS: tl.constexpr,
) -> None:  # fmt: skip
    rows = tile.row + tl.arange(0, TRAITS.block_m)[:, None]
    columns = rows_of_b(tile, tl.arange(0, TRAITS.block_n)[None, :], TRAITS.gate_run, b.row_run)
    depth = tl.arange(0, TRAITS.block_k)
    pdl_wait(TRAITS.pdl)
    a_first = first_block(inputs.a.gather, rows, depth[None, :], tile.m, tile.k_end)
    b_first = first_block(inputs.b.gather, columns, depth[:, None], tile.n, tile.k_end)

    pair = first_pair(schedule)
    acc = tl.zeros((TRAITS.block_m, TRAITS.block_n), TRAITS.accumulator)
    for _ in range(count_passes(schedule)):
        part = _mainloop(a, b, inputs, tile, pair, a_first, b_first, TRAITS)
        following = next_pair(schedule, pair)
        # Each pass sums by itself, because `tl.dot` saturates where Horner's rule must wrap.
        acc = part if schedule.planes is None else (acc + part) << doublings(pair, following)
        pair = following

    pdl_launch_dependents(TRAITS.pdl)
    apply_epilogue_and_store(acc, out, epilogue, scalars, tile, TRAITS.subtile_n)


@triton.autotune(configs.CONFIGS, key=["key"], prune_configs_by=PRUNE, do_bench=do_bench)
@gemm_kernel(host.SPEC)
@triton.jit(do_not_specialize=SIZES)
def pointer_gemm(
    a: View, b: View, out: View, inputs: MainloopInputs, epilogue: Epilogue,
    alpha: tl.float64, beta: tl.float64, batch: tl.tuple, split_k_tiles: tl.tensor,
    m: tl.tensor, n: tl.tensor, k: tl.tensor, planes: tl.tuple, TRAITS: tl.constexpr,
) -> None:  # fmt: skip
    """Computes `out = epilogue(a @ b.T)` with pointer loads and `tl.dot`.

    `a` is `[M, K]` and `b` is `[N, K]`, with any strides. Packed integers are unpacked to int8 in
    registers, quantized weights are dequantized there, and so is float8 on a GPU that lacks it. A
    program computes one tile, and all of its warps both load and multiply, in the software pipeline
    that Triton builds.
    """
    m, n, k = m.to(TRAITS.index_dtype), n.to(TRAITS.index_dtype), k.to(TRAITS.index_dtype)
    for_each_tile(
        _compute_tile,
        (a, b, out, inputs, epilogue, make_scalars(alpha, beta)),
        Schedule(
            batch=batch, m=m, n=n, k=k, split_k_tiles=split_k_tiles,
            block_m=TRAITS.block_m, block_n=TRAITS.block_n, block_k=TRAITS.block_k,
            planes=planes, row_offsets=inputs.row_offsets, k_offsets=inputs.k_offsets,
            triangle=inputs.triangle, limit=inputs.limit,
        ),
        TRAITS,
    )  # fmt: skip
