"""The geometry of a convolution's filter or of a pooling window, for im2col."""

import math
from typing import NamedTuple

from tritongemm.core.rounding import round_up

Pair = tuple[int, int]  # height, then width

POOL_GROUP = 4  # this many 2x2 pools share 16 rows of the GEMM


class ConvGeometry(NamedTuple):
    images: int
    image: Pair
    size: Pair
    stride: Pair
    padding: Pair
    pool: str | None = None  # "max" or "avg", for a 2x2 pool that the epilogue fuses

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
        """The GEMM's M."""
        if not self.pool:
            return self.result_pixels
        return round_up(self.result_pixels, POOL_GROUP) * 4
