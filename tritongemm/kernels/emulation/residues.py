"""Turns a panel of an operand into int8: its residues, or for the guard its magnitudes."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from tritongemm.core import moduli
from tritongemm.core.layout import CACHE_LINE_BYTES, Layout
from tritongemm.core.problem import Problem
from tritongemm.core.rounding import ceil_div
from tritongemm.device.modular import load_squared_norms, power_of_2, unit_exponent
from tritongemm.device.ptx.pdl import pdl_launch_dependents, pdl_wait
from tritongemm.device.scheduler import batch_of
from tritongemm.device.views import View, addresses
from tritongemm.kernels.common.binding import bind_view
from tritongemm.kernels.emulation import norms
from tritongemm.kernels.emulation.guard import Verdict
from tritongemm.runtime.launch import Launch

BLOCK = tl.constexpr(128)  # along K. Panels start and end on multiples of it, along every axis

# Squared norms are compared by their bits, which also puts NaN out of range.
_LEAST, _GREATEST = (
    tl.constexpr(torch.tensor(x, dtype=torch.float64, device="cpu").view(torch.int64).item())
    for x in moduli.SQUARED_NORMS
)

# Takes an operand, its squared norms and the target; any verdict; the panel's matrix, row and k.
Convert = Callable[[tuple[torch.Tensor, ...], Verdict | None, int, int, int], None]


@triton.jit
def _rounded(values: tl.tensor) -> tl.tuple:
    """The nearest integers: as floats, and as words whose lowest byte is right."""
    ROUNDER: tl.constexpr = 1.5 * 2**values.dtype.fp_mantissa_width
    shifted = values + ROUNDER
    WHOLE: tl.constexpr = tl.int64 if values.dtype == tl.float64 else tl.int32
    return shifted - ROUNDER, shifted.to(WHOLE, bitcast=True).to(tl.int32)


@triton.jit
def _scaled(values: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    if values.dtype == tl.float32:  # one float32 lacks the range
        values *= power_of_2(exponent >> 1, tl.float32)
        exponent -= exponent >> 1
    return values * power_of_2(exponent, values.dtype)


@triton.jit
def _store_residues(
    values: tl.tensor, pointers: tl.tensor, stride: tl.tensor, divisors: tl.tensor,
    count: tl.tensor, CUT: tl.constexpr,
) -> None:  # fmt: skip
    """Rounds to integers and stores their residues. A residue is a byte, so low bytes suffice."""
    high, high_word = _rounded(values * 2.0**-CUT)
    low, low_word = _rounded(values - high * 2.0**CUT)
    for i in range(count):
        modulus, weight = tl.load(divisors + 3 * i).to(tl.int32), tl.load(divisors + 3 * i + 1)
        _, quotient = _rounded((high * weight + low) * tl.load(divisors + 3 * i + 2))
        residue = high_word * weight.to(tl.int32) + low_word - quotient * modulus
        tl.store(pointers + i * tl.cast(stride, tl.int64), residue.to(tl.int8))


@triton.jit
def _magnitudes(values: tl.tensor, squares: tl.tensor) -> tl.tensor:
    """A line of zeros has no error, so it must not be the least. One out of range must be."""
    bits = squares.to(tl.int64, bitcast=True)
    magnitudes = tl.minimum(tl.abs(values), 127).to(tl.int8)
    fixed = tl.where(bits == 0, 127, 0).to(tl.int8)
    return tl.where((bits >= _LEAST) & (bits <= _GREATEST), magnitudes, fixed)


@triton.jit(do_not_specialize=("matrix", "top", "left", "m", "k", "bits", "across", "every"))
def to_bytes(
    operand: View, squared_norms: View, target: View, count: tl.tensor, divisors: tl.tensor,
    matrix: tl.tensor, top: tl.tensor, left: tl.tensor,
    batch: tl.tuple, m: tl.tensor, k: tl.tensor, bits: tl.tensor, across: tl.tensor,
    every: tl.tensor, BLOCK_M: tl.constexpr, CUT: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program converts one block, scaled to units of 2^-bits of each row's norm.

    It takes one in `every` blocks along K. With a verdict, that has the bits.
    """
    work, coordinates = tl.program_id(0), batch_of(batch, matrix)
    rows = work // across * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    block, offsets = work % across, tl.arange(0, BLOCK)[None, :]
    lines, depths = top // BLOCK * BLOCK + rows, (left // BLOCK + block * every) * BLOCK + offsets

    pdl_wait(PDL)
    if count is not None:
        count = tl.load(count)
        if count == 0:
            return
        bits = tl.load(divisors).to(tl.int32)
    squares = load_squared_norms(squared_norms, coordinates, lines, m)
    pointers, mask = addresses(operand, coordinates, lines, depths, m, k)
    values = _scaled(tl.load(pointers, mask, other=0), bits - unit_exponent(squares))
    pdl_launch_dependents(PDL)
    pointers = addresses(target, (0,), rows, block * BLOCK + offsets, 0, 0)[0]
    if divisors is None:
        tl.store(pointers, _magnitudes(values, squares))
    else:
        _store_residues(values, pointers, target.batch_strides[0], divisors + 1, count, CUT)


def prepare(problem: Problem, operand: Layout, target: Layout, for_guard: bool) -> Convert:
    """The guard's magnitudes are of blocks from all along K."""
    across = target.columns // BLOCK.value
    every = ceil_div(operand.columns, BLOCK.value) // across if for_guard else 1
    block_m = CACHE_LINE_BYTES // operand.dtype.itemsize if operand.row_stride == 1 else 16
    squares = bind_view(norms.layout(problem, operand), broadcast=True)
    binders = bind_view(operand), squares, bind_view(target)
    launch = Launch(
        to_bytes, problem.gpu, target.rows // block_m * across, binders,
        batch=problem.batch, m=operand.rows, k=operand.columns,
        bits=moduli.magnitude_bits(problem.k), across=across, every=every,
        BLOCK_M=block_m, CUT=moduli.FORMATS[operand.dtype].cut,
    )  # fmt: skip
    return lambda tensors, verdict, *corner: launch(
        tensors, verdict and verdict.moduli, verdict and verdict.divisors, *corner
    )
