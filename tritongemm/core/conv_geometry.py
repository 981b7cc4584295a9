"""The geometry of a filter, or a pool, that slides over images."""

import math
from typing import NamedTuple

from tritongemm.core.rounding import round_up

Pair = tuple[int, int]  # down, then across

POOL_GROUP = 4  # pools whose corners share 16 rows of a product


class ConvGeometry(NamedTuple):
    images: int
    image: Pair
    size: Pair
    stride: Pair
    padding: Pair
    pool: str | None = None  # of 2x2 positions, in the same kernel

    @property
    def taps(self) -> int:
        return math.prod(self.size)

    @property
    def positions(self) -> Pair:
        axes = zip(self.image, self.size, self.stride, self.padding, strict=True)
        down, across = ((side + 2 * pad - size) // step + 1 for side, size, step, pad in axes)
        return down, across

    @property
    def result(self) -> Pair:
        down, across = self.positions
        return (down // 2, across // 2) if self.pool else (down, across)

    @property
    def result_pixels(self) -> int:
        return self.images * math.prod(self.result)

    @property
    def rows(self) -> int:
        """Of the product."""
        if not self.pool:
            return self.result_pixels
        return round_up(self.result_pixels, POOL_GROUP) * 4
