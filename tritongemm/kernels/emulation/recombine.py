"""From a panel of a product's residues to its value, by the Chinese remainder theorem."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from tritongemm.core import moduli
from tritongemm.core.layout import Layout
from tritongemm.core.problem import Arguments, Problem
from tritongemm.device.epilogue.apply import Epilogue, finish_and_store, make_scalars
from tritongemm.device.modular import load_squared_norms, power_of_2, unit_exponent
from tritongemm.device.ptx.scalar import pdl_launch_dependents, pdl_wait
from tritongemm.device.scheduler import Tile, batch_of
from tritongemm.device.views import View, addresses, positions
from tritongemm.kernels.common.binding import bind_epilogue, bind_view
from tritongemm.kernels.emulation import norms
from tritongemm.kernels.emulation.residues import BLOCK
from tritongemm.runtime.launch import Launch

_BLOCK_M = tl.constexpr(16)

# Of the call, the residues and both operands' squared norms; then the panel's matrix and corner.
Recombine = Callable[[Arguments, tuple[torch.Tensor, ...], int, int, int], None]


@triton.jit(do_not_specialize=("matrix", "top", "left", "m", "n", "across"))
def recombine(
    residues: View, a_squares: View, b_squares: View, out: View,
    epilogue: Epilogue, alpha: tl.float64, beta: tl.float64,
    matrix: tl.tensor, top: tl.tensor, left: tl.tensor,
    batch: tl.tuple, m: tl.tensor, n: tl.tensor, across: tl.tensor,
    HEADS: tl.constexpr, TAILS: tl.constexpr, COUNT: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The period's head and tail come after those of the COUNT weights."""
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
    finish_and_store(values, out, epilogue, make_scalars(alpha, beta), tile, BLOCK)


def prepare(problem: Problem, residues: Layout, count: int) -> Recombine:
    squares = [bind_view(norms.layout(problem, x), broadcast=True) for x in (problem.a, problem.b)]
    binders = (bind_view(residues), *squares, bind_view(problem.out))
    across, basis = residues.columns // BLOCK.value, moduli.basis(count)
    heads, tails = zip(*basis.weights, basis.period, strict=True)
    fixed = (problem.batch, problem.m, problem.n, across, heads, tails, count)
    programs = residues.rows // _BLOCK_M.value * across
    launch, epilogue = (
        Launch(recombine, problem.gpu, programs, binders, *fixed),
        bind_epilogue(problem),
    )
    return lambda call, tensors, *corner: launch(
        (*tensors, call.out), epilogue(call), call.alpha, call.beta, *corner
    )
