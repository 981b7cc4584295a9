"""`Triangle`: a square product of which only the lower triangle is computed."""

import functools
from typing import NamedTuple

from tritongemm.core.rounding import ceil_div

FILLS = ("both", "lower", "upper")


class Triangle(NamedTuple):
    fill: str  # the part of the result that is written. The upper triangle mirrors the lower
    # The product is skew-symmetric, as a Hermitian one's imaginary part is. Otherwise b is a.
    skew: bool = False

    @property
    def transposed(self) -> "Triangle":
        return self._replace(fill={"lower": "upper", "upper": "lower"}.get(self.fill, self.fill))


@functools.lru_cache(maxsize=4096)
def count_tiles(height: int, width: int, side: int) -> int:
    """The tiles that reach the lower triangle of a matrix with this side."""
    return sum(ceil_div(min(side, top + height), width) for top in range(0, side, height))
