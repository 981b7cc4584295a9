"""What `FlopCounterMode` counts for each operator: two for each multiply-add, as for torch's."""

import math
from collections.abc import Callable
from typing import Any

from torch.utils.flop_counter import register_flop_formula

from tritongemm.ops.common.shapes import product_sizes


def register(operator: Any, parse: Callable[..., Any], count: Callable[[Any, Any], int]) -> None:
    """`count` gives the multiply-adds, from the tensors and the options that `parse` finds."""

    @register_flop_formula(operator.overloadpacket, get_raw=True)
    def formula(*arguments: Any, out_val: Any) -> int:
        return 2 * count(*parse(*arguments))


def dense(given: Any, _: Any) -> int:
    batch, m, n, k = product_sizes(*given[:2])
    return math.prod(batch) * m * n * k


def indexed(given: Any, _: Any) -> int:
    """Rows past the last offset count too, since only the GPU knows it."""
    m = (given.a if given.a_rows is None else given.a_rows).shape[0]
    n = given.b.shape[-1] if given.b_cols is None else given.b_cols.shape[0]
    return m * n * (given.b.shape[-2] if given.b_rows is None else given.b_rows.shape[0])


def binary(given: Any, _: Any) -> int:
    return given[0].shape[0] * math.prod(given[1].shape)
