"""Converts between floats and the codes of `float4`, which are stored as `uint4` is."""

import torch

from tritongemm.formats.conversions import is_capturing
from tritongemm.runtime.operators import traceable


def values_of(codes: torch.Tensor) -> torch.Tensor:
    """In float32. As in `device/subbyte/minifloats.py`, they pass through float16's bits."""
    codes = codes.to(torch.int16)
    return ((codes & 7) << 9 | codes >> 3 << 15).view(torch.float16).float() * 2**14


def _codes(x: torch.Tensor, check_range: bool) -> torch.Tensor:
    values = x.to(torch.float64 if x.itemsize == 8 else torch.float32)
    size = values.nan_to_num(0).abs().clamp(max=6)
    # The steps are a half up to 2, one up to 4, and two above.
    steps = torch.where(size < 2, 2 * size, torch.where(size < 4, size + 2, size / 2 + 4))
    codes = steps.round().to(torch.int8) | values.signbit().to(torch.int8) << 3
    if check_range and not (x.is_meta or is_capturing(x)):
        for index in (values_of(codes) != values).nonzero()[:1].tolist():
            raise ValueError(
                f"x{index} is {values[*index].item()}; float4 holds only 0, 0.5, 1, 1.5, 2, 3, 4, "
                "6 and their negatives, so quantize it first"
            )
    return codes.contiguous()


codes_of = traceable("float4_codes", _codes, lambda x, _: x.new_empty(x.shape, dtype=torch.int8))
