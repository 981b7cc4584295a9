"""Split-K around any GEMM kernel: the K splits become a batch axis, and a second kernel adds them.

That reduction has a fixed order, and needs no atomics and no cleared memory. It also runs the
epilogue.

This is also how a long integer sum stays exact: each split fits int32, and they are added in int64.
"""

import math
from collections.abc import Callable

import triton
import triton.language as tl

from tritongemm.core.layout import Layout
from tritongemm.core.problem import Arguments, Problem, Runner
from tritongemm.core.rounding import ceil_div, next_power_of_2, round_up
from tritongemm.core.triangle import Triangle
from tritongemm.device.epilogue.apply import Epilogue, make_scalars
from tritongemm.device.epilogue.gating import rows_of_b
from tritongemm.device.epilogue.packed_io import PACKED_SUBTILE_N
from tritongemm.device.epilogue.store import apply_epilogue_and_store
from tritongemm.device.ptx.pdl import pdl_launch_dependents, pdl_wait
from tritongemm.device.scheduler import load_limit, locate_block
from tritongemm.device.views import View, addresses, round_down
from tritongemm.kernels.common.binding import bind_view, triton_dtype
from tritongemm.kernels.common.epilogue import bind_epilogue
from tritongemm.runtime.launch import Launch
from tritongemm.runtime.recording import allocate


@triton.jit(do_not_specialize=("splits", "m", "n"))
def split_k_reduce(
    partials: View, out: View, epilogue: Epilogue, alpha: tl.float64, beta: tl.float64,
    limit: tl.tensor, split_stride: tl.tensor, splits: tl.tensor, batch: tl.tuple,
    m: tl.tensor, n: tl.tensor,
    BLOCK_SPLITS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, TOTAL: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """`out = epilogue(partials.sum(splits))`. A program loads every split of one small tile at
    once.
    """
    tile = locate_block(batch, m, n, BLOCK_M, BLOCK_N, tl.program_id(0))
    if limit is not None and tile.batch[0] >= load_limit(limit, PDL):
        return
    rows = tile.row + tl.arange(0, BLOCK_M)[:, None]
    RUN: tl.constexpr = BLOCK_N // 2 if epilogue.traits.gated == "halves" else 0
    columns = rows_of_b(tile, tl.arange(0, BLOCK_N)[None, :], RUN, partials.column_run)
    pointers, mask = addresses(partials, tile.batch, rows, columns, m, n)
    split = tl.arange(0, BLOCK_SPLITS)[:, None, None]
    pointers = pointers[None] + split * round_down(split_stride, partials.column_run)

    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    total = tl.sum(tl.load(pointers, mask[None] & (split < splits), other=0).to(TOTAL), 0)
    apply_epilogue_and_store(total, out, epilogue, make_scalars(alpha, beta), tile, BLOCK_N)


def min_splits(problem: Problem, block_k: int) -> int:
    """The fewest K splits in which no int32 sum can overflow."""
    if not problem.max_split_length or problem.sums_in_int64:
        return 1
    each = max(1, problem.max_split_length // block_k)
    return int(ceil_div(problem.count_k_tiles(block_k), each))


def _partials(problem: Problem, splits: int) -> Layout:
    """The workspace. Its splits lie a multiple of 16 apart, or Triton would recompile with M."""
    rows, pitch = round_up(problem.m, 4), round_up(problem.n, 4)
    dense = Layout.dense(problem.accumulator, (*problem.batch, splits), rows, pitch)
    return dense._replace(rows=problem.m, columns=problem.n, zero_padded=True)


def workspace_bytes(problem: Problem, splits: int) -> int:
    partials = _partials(problem, splits)
    each = round_up(problem.m, 4) * partials.row_stride * partials.dtype.itemsize
    return math.prod(problem.batch) * splits * each


def partials_problem(problem: Problem, splits: int) -> Problem:
    """What the GEMM kernel computes: the bare sum over each K split, with no epilogue."""
    a, b = (x._replace(batch_strides=(*x.batch_strides, 0)) for x in (problem.a, problem.b))
    partials = _partials(problem, splits)
    return Problem(
        gpu=problem.gpu,
        batch=(*problem.batch, splits),
        a=a,
        b=b,
        out=partials,
        precision=problem.precision,
        epilogue_dtype=partials.dtype,
        splits=splits,
        path=problem.path,
        indices=problem.indices._replace(out_rows=None, out_columns=None),
        max_split_length=problem.max_split_length,
        invariant=problem.invariant,
        triangle=problem.triangle and Triangle("lower"),
        limited=problem.limited,
    )


def prepare(problem: Problem, splits: int, prepare_gemm: Callable[[Problem], Runner]) -> Runner:
    inner = partials_problem(problem, splits)
    multiply = prepare_gemm(inner)
    *batch_strides, split_stride = inner.out.batch_strides
    is_unaligned = problem.has_unaligned_halves
    bind_partials = bind_view(
        inner.out._replace(batch_strides=tuple(batch_strides), indexed_columns=is_unaligned)
    )
    binders, epilogue = (bind_partials, bind_view(problem.out)), bind_epilogue(problem)

    block_splits = next_power_of_2(splits)
    elements = max(16, 2048 // block_splits)
    block_n = int(min(elements, max(16, next_power_of_2(problem.n))))
    if problem.out.packing:
        block_n = PACKED_SUBTILE_N.value
    block_m = max(1, elements // block_n)
    tiles = problem._replace(triangle=None).count_tiles(block_m, block_n)
    launch = Launch(
        split_k_reduce, problem.gpu, tiles, binders,
        split_stride=split_stride, splits=splits, batch=problem.batch, m=problem.m, n=problem.n,
        BLOCK_SPLITS=block_splits, BLOCK_M=block_m, BLOCK_N=block_n,
        TOTAL=tl.int64 if problem.max_split_length else triton_dtype(problem.accumulator),
    )  # fmt: skip
    length = workspace_bytes(problem, splits) // inner.out.dtype.itemsize

    def run(arguments: Arguments) -> None:
        a, b, out, _, alpha, beta, indices, limit = arguments
        partials = allocate(out, (length,), inner.out.dtype)
        multiply(Arguments(a, b, partials, indices=indices, limit=limit))
        launch((partials, out), epilogue(arguments), alpha, beta, limit)

    return run
