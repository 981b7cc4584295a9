"""Rebuilds a panel of the result from its residues, by the Chinese remainder theorem."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from tritongemm.core import moduli
from tritongemm.core.layout import Layout
from tritongemm.core.problem import Arguments, Problem
from tritongemm.device.epilogue.apply import Epilogue, make_scalars
from tritongemm.device.epilogue.store import apply_epilogue_and_store
from tritongemm.device.epilogue.triangle import reaches_triangle
from tritongemm.device.modular import load_squared_norms, power_of_2, unit_exponent
from tritongemm.device.ptx.pdl import pdl_launch_dependents, pdl_wait
from tritongemm.device.scheduler import Tile, batch_of
from tritongemm.device.views import View, addresses, positions
from tritongemm.kernels.common.binding import bind_view
from tritongemm.kernels.common.epilogue import bind_epilogue
from tritongemm.kernels.emulation import norms
from tritongemm.kernels.emulation.guard import Verdict
from tritongemm.kernels.emulation.residues import BLOCK
from tritongemm.runtime.launch import Launch

_BLOCK_M = tl.constexpr(16)

# Takes the call; the residues and both operands' squared norms; the verdict; and the panel's matrix
# and corner.
Recombine = Callable[[Arguments, tuple[torch.Tensor, ...], Verdict, int, int, int], None]


@triton.jit
def _add_residue(
    heads: tl.tensor, tails: tl.tensor, residues: View, weights: tl.tensor, i: tl.tensor,
    row: tl.tensor, column: tl.tensor,
) -> tl.tuple:  # fmt: skip
    rows, columns = positions(row, column, heads)
    residue = tl.load(addresses(residues, (i,), rows, columns, 0, 0)[0]).to(tl.float64)
    head, tail = tl.load(weights + 3 + 2 * i), tl.load(weights + 4 + 2 * i)
    return heads + residue * head, tails + residue * tail


@triton.jit(do_not_specialize=("matrix", "top", "left", "m", "n", "across"))
def recombine(
    residues: View, a_squares: View, b_squares: View, out: View,
    epilogue: Epilogue, alpha: tl.float64, beta: tl.float64, count: tl.tensor, weights: tl.tensor,
    matrix: tl.tensor, top: tl.tensor, left: tl.tensor,
    batch: tl.tuple, m: tl.tensor, n: tl.tensor, across: tl.tensor,
    FEWEST: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program sums one tile's weighted residues, scales them back, and runs the epilogue."""
    work, coordinates = tl.program_id(0), batch_of(batch, matrix)
    row, column = work // across * _BLOCK_M, work % across * BLOCK
    corner = top // BLOCK * BLOCK + row, left // BLOCK * BLOCK + column
    tile = Tile(coordinates, corner[0], corner[1], 0, m, n, 0, 0)
    pdl_wait(PDL)
    count = tl.load(count)
    if count == 0 or (epilogue.traits.fill is not None and not reaches_triangle(tile, _BLOCK_M)):
        return

    heads, tails = tl.zeros((_BLOCK_M, BLOCK), tl.float64), tl.zeros((_BLOCK_M, BLOCK), tl.float64)
    for i in tl.static_range(FEWEST):  # unrolled, so that these loads are in flight together
        heads, tails = _add_residue(heads, tails, residues, weights, i, row, column)
    for i in range(FEWEST, count):
        heads, tails = _add_residue(heads, tails, residues, weights, i, row, column)
    pdl_launch_dependents(PDL)
    periods = tl.floor(heads * tl.load(weights + 2) + 0.5)
    heads -= periods * tl.load(weights)  # exactly
    values = heads + (tails - periods * tl.load(weights + 1))

    rows, columns = positions(tile.row, tile.column, values)
    values *= power_of_2(unit_exponent(load_squared_norms(a_squares, coordinates, rows, m)))
    values *= power_of_2(unit_exponent(load_squared_norms(b_squares, coordinates, columns, n)))
    apply_epilogue_and_store(values, out, epilogue, make_scalars(alpha, beta), tile, BLOCK)


def prepare(problem: Problem, residues: Layout) -> Recombine:
    squares = [bind_view(norms.layout(problem, x), broadcast=True) for x in (problem.a, problem.b)]
    binders = (bind_view(residues), *squares, bind_view(problem.out))
    across = residues.columns // BLOCK.value
    launch = Launch(
        recombine, problem.gpu, residues.rows // _BLOCK_M.value * across, binders,
        batch=problem.batch, m=problem.m, n=problem.n, across=across,
        FEWEST=moduli.FORMATS[problem.a.dtype].fewest,
    )  # fmt: skip
    epilogue = bind_epilogue(problem)
    return lambda call, tensors, verdict, *corner: launch(
        (*tensors, call.out), epilogue(call), call.alpha, call.beta,
        verdict.moduli, verdict.weights, *corner,
    )  # fmt: skip
