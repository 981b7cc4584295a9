"""Turns a panel of a float64 operand into int8: its residues, or for the guard its magnitudes."""

import functools
from collections.abc import Callable

import torch
import triton
import triton.language as tl

from tritongemm.core.layout import Layout
from tritongemm.core.moduli import MODULI
from tritongemm.core.problem import Problem
from tritongemm.core.rounding import ceil_div
from tritongemm.device.modular import load_squared_norms, power_of_2, unit_exponent
from tritongemm.device.ptx.pdl import pdl_launch_dependents, pdl_wait
from tritongemm.device.scheduler import batch_of
from tritongemm.device.views import View, addresses
from tritongemm.kernels.common.binding import bind_view
from tritongemm.kernels.emulation import norms
from tritongemm.runtime.launch import Launch

BLOCK = tl.constexpr(128)  # along K. Panels start and end on multiples of it, along every axis

_BLOCK_M = tl.constexpr(16)
_HIGH = tl.constexpr(2**35)  # integers reach 2^70, so they are cut in two here
_ROUNDER = tl.constexpr(1.5 * 2**52)  # adding it rounds, and leaves the integer in the lowest bits

# Takes an operand, its squared norms and the target; then the panel's matrix, row and k.
Convert = Callable[[tuple[torch.Tensor, torch.Tensor, torch.Tensor], int, int, int], None]


@functools.cache
def _table(device: torch.device) -> torch.Tensor:
    """The moduli's constants. As constexprs they would unroll the loop, which spills."""
    rows = [(modulus, _HIGH.value % modulus, 1 / modulus) for modulus in MODULI]
    return torch.tensor(rows, dtype=torch.float64, device=device)


@triton.jit
def _low_word(rounded: tl.tensor) -> tl.tensor:
    return rounded.to(tl.int64, bitcast=True).to(tl.int32)


@triton.jit
def _store_residues(
    values: tl.tensor, pointers: tl.tensor, stride: tl.tensor, table: tl.tensor, count: tl.tensor
) -> None:
    """Rounds to integers and stores their residues. A residue is a byte, so low words suffice."""
    high = values * (1 / _HIGH) + _ROUNDER
    high_word, high = _low_word(high), high - _ROUNDER
    low = values - high * _HIGH + _ROUNDER
    low_word, low = _low_word(low), low - _ROUNDER
    for i in range(count):
        modulus, weight = tl.load(table + 3 * i).to(tl.int32), tl.load(table + 3 * i + 1)
        quotient = _low_word((high * weight + low) * tl.load(table + 3 * i + 2) + _ROUNDER)
        residue = high_word * weight.to(tl.int32) + low_word - quotient * modulus
        tl.store(pointers + i * tl.cast(stride, tl.int64), residue.to(tl.int8))


@triton.jit(
    do_not_specialize=("matrix", "top", "left", "m", "k", "bits", "across", "every", "count")
)
def to_bytes(
    operand: View, squared_norms: View, target: View, table: tl.tensor,
    matrix: tl.tensor, top: tl.tensor, left: tl.tensor,
    batch: tl.tuple, m: tl.tensor, k: tl.tensor, bits: tl.tensor, across: tl.tensor,
    every: tl.tensor, count: tl.tensor,
    MAGNITUDES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program converts one block, scaled to units of 2^-bits of each row's norm.

    It takes one in `every` blocks along K.
    """
    work, coordinates = tl.program_id(0), batch_of(batch, matrix)
    rows = work // across * _BLOCK_M + tl.arange(0, _BLOCK_M)[:, None]
    block, offsets = work % across, tl.arange(0, BLOCK)[None, :]
    lines, depths = top // BLOCK * BLOCK + rows, (left // BLOCK + block * every) * BLOCK + offsets

    pdl_wait(PDL)
    squares = load_squared_norms(squared_norms, coordinates, lines, m)
    pointers, mask = addresses(operand, coordinates, lines, depths, m, k)
    values = tl.load(pointers, mask, other=0) * power_of_2(bits - unit_exponent(squares))
    pdl_launch_dependents(PDL)
    pointers = addresses(target, (0,), rows, block * BLOCK + offsets, 0, 0)[0]
    if MAGNITUDES:  # a line of zeros has no error, and so must not be the least
        magnitudes = tl.where(squares == 0, 127, tl.minimum(tl.abs(values), 127))
        tl.store(pointers, magnitudes.to(tl.int8))
    else:
        _store_residues(values, pointers, target.batch_strides[0], table, count)


def prepare(problem: Problem, operand: Layout, target: Layout, bits: int, count: int) -> Convert:
    """A `count` of no moduli gives magnitudes, of blocks from all along K."""
    across = target.columns // BLOCK.value
    every = 1 if count else ceil_div(operand.columns, BLOCK.value) // across
    squares = bind_view(norms.layout(problem, operand), broadcast=True)
    binders = bind_view(operand), squares, bind_view(target)
    launch = Launch(
        to_bytes, problem.gpu, target.rows // _BLOCK_M.value * across, binders,
        batch=problem.batch, m=operand.rows, k=operand.columns, bits=bits, across=across,
        every=every, count=count, MAGNITUDES=count == 0,
    )  # fmt: skip
    return lambda tensors, *corner: launch(tensors, _table(tensors[0].device), *corner)
