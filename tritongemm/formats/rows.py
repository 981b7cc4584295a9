"""A tensor whose last axis holds rows of integers, packed or plain."""

from typing import NamedTuple

import torch

from tritongemm.core.packing import Packing


class Rows(NamedTuple):
    data: torch.Tensor
    length: int  # of a row, in values
    packing: Packing | None = None

    def new(self, packing: Packing | None) -> "Rows":
        """Room for the same values in another packing, or for None as int8."""
        size, dtype = self.length, torch.int8
        if packing:
            size = packing.row_size(self.length)
            dtype = torch.uint8 if packing.is_stream else torch.int32
        data = torch.empty((*self.data.shape[:-1], size), dtype=dtype, device=self.data.device)
        return Rows(data, self.length, packing)
