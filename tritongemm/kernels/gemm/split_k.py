"""Split-K around any loop: spans of K become a batch axis, and one more kernel sums them.

The sum has a fixed order and needs no atomics and no cleared memory. The epilogue follows it.
This is also how a long integer sum stays exact: each span fits int32, and they are added in int64.
"""

import math
from collections.abc import Callable

import triton
import triton.language as tl

from tritongemm.core.layout import Layout
from tritongemm.core.problem import Arguments, Problem, Runner
from tritongemm.core.rounding import ceil_div, round_up
from tritongemm.device.epilogue.apply import Epilogue, finish_and_store, make_scalars
from tritongemm.device.epilogue.packed_io import PACKED_SUBTILE_N
from tritongemm.device.ptx.scalar import pdl_launch_dependents, pdl_wait
from tritongemm.device.scheduler import locate_block
from tritongemm.device.views import View, addresses, round_down
from tritongemm.kernels.common.binding import bind_epilogue, bind_view, triton_dtype
from tritongemm.runtime.launch import Launch, allocate


@triton.jit(do_not_specialize=("spans", "m", "n"))
def split_k_reduce(
    partials: View, out: View, epilogue: Epilogue, alpha: tl.float64, beta: tl.float64,
    span_stride: tl.tensor, spans: tl.tensor, batch: tl.tuple, m: tl.tensor, n: tl.tensor,
    BLOCK_SPANS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, TOTAL: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    tile = locate_block(batch, m, n, BLOCK_M, BLOCK_N, tl.program_id(0))
    rows = tile.row + tl.arange(0, BLOCK_M)[:, None]
    columns = tile.column + tl.arange(0, BLOCK_N)[None, :]
    pointers, mask = addresses(partials, tile.batch, rows, columns, m, n)
    span = tl.arange(0, BLOCK_SPANS)[:, None, None]
    pointers = pointers[None] + span * round_down(span_stride, partials.column_run)

    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    total = tl.sum(tl.load(pointers, mask[None] & (span < spans), other=0).to(TOTAL), 0)
    finish_and_store(total, out, epilogue, make_scalars(alpha, beta), tile, BLOCK_N)


def min_splits(problem: Problem, block_k: int) -> int:
    """With fewer, a span's int32 sum could overflow."""
    if not problem.max_split_length or problem.sums_in_int64:
        return 1
    return ceil_div(problem.count_k_tiles(block_k), max(1, problem.max_split_length // block_k))


def _partials(problem: Problem, spans: int) -> Layout:
    """16 always divides a span's stride, or Triton would compile again as M changes."""
    rows, pitch = round_up(problem.m, 4), round_up(problem.n, 4)
    dense = Layout.dense(problem.accumulator, (*problem.batch, spans), rows, pitch)
    return dense._replace(rows=problem.m, columns=problem.n, zero_padded=True)


def workspace_bytes(problem: Problem, spans: int) -> int:
    partials = _partials(problem, spans)
    return math.prod(problem.batch) * spans * partials.batch_strides[-1] * partials.dtype.itemsize


def partials_problem(problem: Problem, spans: int) -> Problem:
    """What the loop computes: the bare sum over each span."""
    a, b = (x._replace(batch_strides=(*x.batch_strides, 0)) for x in (problem.a, problem.b))
    partials = _partials(problem, spans)
    batch = (*problem.batch, spans)
    bare = Problem(problem.gpu, batch, a, b, partials, problem.precision, partials.dtype)
    reads = problem.indices._replace(out_rows=None, out_columns=None)
    return bare._replace(
        splits=spans,
        path=problem.path,
        indices=reads,
        decoding=problem.decoding,
        max_split_length=problem.max_split_length,
    )


def prepare(problem: Problem, spans: int, prepare_loop: Callable[[Problem], Runner]) -> Runner:
    inner = partials_problem(problem, spans)
    multiply = prepare_loop(inner)
    *batch_strides, span_stride = inner.out.batch_strides
    bind_partials = bind_view(inner.out._replace(batch_strides=tuple(batch_strides)))
    binders, bind_terms = (bind_partials, bind_view(problem.out)), bind_epilogue(problem)

    block_spans = triton.next_power_of_2(spans)
    elements = max(16, 2048 // block_spans)
    block_n = min(elements, max(16, triton.next_power_of_2(problem.n)))
    if problem.out.packing:
        block_n = PACKED_SUBTILE_N.value
    block_m = max(1, elements // block_n)
    tiles = problem.count_tiles(block_m, block_n)
    sizes = (span_stride, spans, problem.batch, problem.m, problem.n)
    total = tl.int64 if problem.max_split_length else triton_dtype(problem.accumulator)
    constants = (block_spans, block_m, block_n, total)
    launch = Launch(split_k_reduce, problem.gpu, tiles, binders, *sizes, *constants, num_warps=4)
    length = workspace_bytes(problem, spans) // inner.out.dtype.itemsize

    def run(arguments: Arguments) -> None:
        a, b, out, _, alpha, beta, _, indices, decoding = arguments
        partials = allocate((length,), (1,), inner.out.dtype, out.device)
        multiply(Arguments(a, b, partials, indices=indices, decoding=decoding))
        launch((partials, out), bind_terms(arguments), alpha, beta)

    return run
