"""Rebuilds a panel of the float64 result from its residues, by the Chinese remainder theorem."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from tritongemm.core import moduli
from tritongemm.core.layout import Layout
from tritongemm.core.problem import Arguments, Problem
from tritongemm.device.epilogue.apply import Epilogue, make_scalars
from tritongemm.device.epilogue.store import apply_epilogue_and_store
from tritongemm.device.modular import load_squared_norms, power_of_2, unit_exponent
from tritongemm.device.ptx.pdl import pdl_launch_dependents, pdl_wait
from tritongemm.device.scheduler import Tile, batch_of
from tritongemm.device.views import View, addresses, positions
from tritongemm.kernels.common.binding import bind_view
from tritongemm.kernels.common.epilogue import bind_epilogue
from tritongemm.kernels.emulation import norms
from tritongemm.kernels.emulation.residues import BLOCK
from tritongemm.runtime.launch import Launch

_BLOCK_M = tl.constexpr(16)

# Takes the call; the residues and both operands' squared norms; and the panel's matrix and corner.
Recombine = Callable[[Arguments, tuple[torch.Tensor, ...], int, int, int], None]


@triton.jit(do_not_specialize=("matrix", "top", "left", "m", "n", "across"))
def recombine(
    residues: View, a_squares: View, b_squares: View, out: View,
    epilogue: Epilogue, alpha: tl.float64, beta: tl.float64,
    matrix: tl.tensor, top: tl.tensor, left: tl.tensor,
    batch: tl.tuple, m: tl.tensor, n: tl.tensor, across: tl.tensor,
    HEADS: tl.constexpr, TAILS: tl.constexpr, COUNT: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program sums one tile's COUNT weighted residues, scales them back, and runs the epilogue.

    HEADS and TAILS hold the weights, and then the moduli's product.
    """
    work, coordinates = tl.program_id(0), batch_of(batch, matrix)
    row, column = work // across * _BLOCK_M, work % across * BLOCK
    heads, tails = tl.zeros((_BLOCK_M, BLOCK), tl.float64), tl.zeros((_BLOCK_M, BLOCK), tl.float64)
    rows, columns = positions(row, column, heads)

    pdl_wait(PDL)
    for i in tl.static_range(COUNT):
        residue = tl.load(addresses(residues, (i,), rows, columns, 0, 0)[0]).to(tl.float64)
        heads += residue * HEADS[i]
        tails += residue * TAILS[i]
    pdl_launch_dependents(PDL)
    periods = tl.floor(heads * (1 / HEADS[COUNT]) + 0.5)
    heads -= periods * HEADS[COUNT]  # exactly
    values = heads + (tails - periods * TAILS[COUNT])

    row, column = top // BLOCK * BLOCK + row, left // BLOCK * BLOCK + column
    rows, columns = positions(row, column, values)
    values *= power_of_2(unit_exponent(load_squared_norms(a_squares, coordinates, rows, m)))
    values *= power_of_2(unit_exponent(load_squared_norms(b_squares, coordinates, columns, n)))
    tile = Tile(coordinates, row, column, 0, m, n, 0, 0)
    apply_epilogue_and_store(values, out, epilogue, make_scalars(alpha, beta), tile, BLOCK)


def prepare(problem: Problem, residues: Layout, count: int) -> Recombine:
    squares = [bind_view(norms.layout(problem, x), broadcast=True) for x in (problem.a, problem.b)]
    binders = (bind_view(residues), *squares, bind_view(problem.out))
    across, basis = residues.columns // BLOCK.value, moduli.basis(count)
    heads, tails = zip(*basis.weights, basis.period, strict=True)
    launch = Launch(
        recombine, problem.gpu, residues.rows // _BLOCK_M.value * across, binders,
        batch=problem.batch, m=problem.m, n=problem.n, across=across,
        HEADS=heads, TAILS=tails, COUNT=count,
    )  # fmt: skip
    epilogue = bind_epilogue(problem)
    return lambda call, tensors, *corner: launch(
        (*tensors, call.out), epilogue(call), call.alpha, call.beta, *corner
    )
