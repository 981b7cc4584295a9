"""Remembers which scales a CUDA graph reads, so that their layer does not swap its buffers.

The mark is on the memory. So it also reaches a compiled layer, and leaves a copy of one unmarked.
"""

from typing import Any

import torch

from tritongemm.formats.conversions import is_capturing


def note(scale: torch.Tensor) -> None:
    if is_capturing(scale):
        storage: Any = scale.untyped_storage()
        storage.tritongemm_captured = True


def has_captured(scale: torch.Tensor) -> bool:
    return hasattr(scale.untyped_storage(), "tritongemm_captured")
