"""The epilogue, which every GEMM kernel and the split-K reduction end in.

It is a list of steps, each a function of `steps.py`, which `kernels/common/epilogue.py` puts
together for a problem. Kernels apply it to one subtile of the accumulator at a time, since a whole
tile would spill registers. It runs under Triton's layouts and under Gluon's.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tritongemm.core.packing import Packing
from tritongemm.device.epilogue.gating import result_tile, split_pairs
from tritongemm.device.im2col import Im2col
from tritongemm.device.indexing import Index
from tritongemm.device.scheduler import Tile, resized
from tritongemm.device.traits import Traits
from tritongemm.device.views import DescriptorOrView


class Step(Traits):
    apply: Any  # `apply(values, inputs, context, OPTION)` gives the new values
    prefetch: Any = None  # `prefetch(inputs, tile, rows, columns)` runs before the main loop
    option: Any = None


class EpilogueTraits(Traits):
    steps: tuple[Step, ...]
    count: int  # of the steps
    dtype: tl.dtype  # that the steps compute in
    out_dtype: tl.dtype
    packing: Packing | None  # the result's
    atomic_add: bool
    keeps_best: bool  # only the least value in each row of a subtile is stored
    gated: str | None  # see `gating.py`
    gate_step: int  # if gated, the step that takes the gates and their partners
    pooled: bool  # a step pools 2x2 pixels, which leaves a quarter of the rows
    fill: str | None  # these two are those of a `Triangle`. See `triangle.py`
    skew: bool


class Epilogue(NamedTuple):
    # What each step reads at run time, or a constexpr 0. The last step reads nothing, which suits
    # Triton 3.6: it loses the constants in a nested tuple unless a constexpr follows that tuple.
    inputs: tl.tuple
    out_rows: Index | None
    out_columns: Index | None
    im2col: Im2col | None
    traits: tl.constexpr


class Scalars(NamedTuple):
    alpha: tl.tensor
    beta: tl.tensor


class Context(NamedTuple):
    """What every step may use."""

    tile: Tile  # with the subtile's corner
    epilogue: Epilogue
    scalars: Scalars


class Output(NamedTuple):
    """Where a kernel's results go, and by which epilogue."""

    target: DescriptorOrView
    matrix_strides: tl.tuple | None  # None if the target is a `View`
    epilogue: Epilogue
    scalars: Scalars


@triton.jit
def make_scalars(alpha: tl.tensor, beta: tl.tensor) -> Scalars:
    # The interpreter passes Python floats, which it would otherwise round to float32.
    return Scalars(alpha=tl.full((), alpha, tl.float64), beta=tl.full((), beta, tl.float64))


@triton.jit
def split_subtiles(values: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """Cuts a tile into subtiles of WIDTH columns, without moving data between threads."""
    if values.shape[1] <= WIDTH:
        return (values,)
    else:
        halves = values.reshape(values.shape[0], 2, values.shape[1] // 2)
        left, right = halves.permute(0, 2, 1).split()
        return split_subtiles(left, WIDTH) + split_subtiles(right, WIDTH)


@triton.jit
def prefetch_epilogue(epilogue: Epilogue, tile: Tile, rows: tl.tensor, columns: tl.tensor) -> None:
    """Prefetches scales, biases and sums into L1. Otherwise each subtile would wait for L2."""
    rows, columns = tl.minimum(rows, tile.m - 1), tl.minimum(columns, tile.n - 1)
    if epilogue.traits.gated == "halves":
        columns = columns // 2 + columns // 8 % 2 * epilogue.inputs[epilogue.traits.gate_step]
    for i in tl.static_range(epilogue.traits.count):
        if epilogue.traits.steps[i].prefetch is not None:
            epilogue.traits.steps[i].prefetch(epilogue.inputs[i], tile, rows, columns)


@triton.jit
def _apply_steps(
    values: tl.tensor, epilogue: Epilogue, scalars: Scalars, tile: Tile, FIRST: tl.constexpr,
    END: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    for i in tl.static_range(FIRST, END):
        values = epilogue.traits.steps[i].apply(
            values,
            epilogue.inputs[i],
            Context(tile=tile, epilogue=epilogue, scalars=scalars),
            epilogue.traits.steps[i].option,
        )
    return values


@triton.jit
def apply_epilogue(
    values: tl.tensor, epilogue: Epilogue, scalars: Scalars, tile: Tile
) -> tl.tensor:
    """Turns one subtile of the accumulator, whose corner `tile` gives, into values to store."""
    GATED: tl.constexpr = epilogue.traits.gated
    GATE: tl.constexpr = epilogue.traits.gate_step
    result = result_tile(tile, GATED)
    if GATED is None:
        blocks = values
    elif GATED == "interleaved":
        blocks = split_pairs(_apply_steps(values, epilogue, scalars, tile, 0, GATE), GATED)
    else:
        half = epilogue.inputs[GATE]
        partners = resized(result, result.row, result.column + half, result.m, result.n + half)
        gate, up = split_pairs(values, GATED)
        blocks = (
            _apply_steps(gate, epilogue, scalars, result, 0, GATE),
            _apply_steps(up, epilogue, scalars, partners, 0, GATE),
        )
    return _apply_steps(blocks, epilogue, scalars, result, GATE, epilogue.traits.count)
