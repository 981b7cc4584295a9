"""What a main loop reads besides its operands' values. Whatever is None costs nothing."""

from typing import NamedTuple

import triton.language as tl

from tritongemm.device.indexing import Index
from tritongemm.device.views import View


class OperandInputs(NamedTuple):
    """How one operand is gathered, and how it is dequantized."""

    gather: Index | None  # or an `Im2col`
    scale: View | None
    zero: View | None
    group_size: tl.constexpr  # of the scales and zero points; 0 for all of K
    block_rows: tl.constexpr  # that share a scale


class MainloopInputs(NamedTuple):
    a: OperandInputs
    b: OperandInputs
    row_offsets: Index | None  # where each group of rows ends
    k_offsets: Index | None  # or each group of K
    k_weights: View | None
    triangle: tl.tensor | None  # these two are as in `Schedule`
    limit: tl.tensor | None
    grouped: tl.constexpr  # there are offsets of either kind
