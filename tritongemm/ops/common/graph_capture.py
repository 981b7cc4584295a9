"""Records which scales a CUDA graph reads, so that their layer does not replace its buffers.

The mark is on the storage. So it also reaches a compiled layer, and a copy of a layer is not
marked.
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
