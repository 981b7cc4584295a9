"""What the readers of checkpoints share: the layer that they give, and their checks."""

from typing import Any, NamedTuple

import torch

from tritongemm.core.argument_checks import dense_tensor
from tritongemm.core.packing import PACKED_DTYPES, WORD_BITS
from tritongemm.core.problem import GROUP_MULTIPLE
from tritongemm.core.rounding import ceil_div
from tritongemm.formats.tensor import PackedTensor

Tensor = torch.Tensor


class CheckpointLayer(NamedTuple):
    codes: Tensor  # uint8 [N, K]
    scale: Tensor  # [groups, N]
    zero: Tensor  # uint8, as scale
    group_size: int | None
    perm: Tensor | None = None  # for each column of `codes`, the input that it multiplies


def unpack_fields(words: Tensor, bits: int) -> Tensor:
    """Each row of words is one stream of bits, also where a field spans two words."""
    # `contiguous` would keep any stride in rows of one word, which `view` refuses.
    stream = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    if bits < 8:
        stream = PackedTensor.from_bytes(stream, PACKED_DTYPES[f"uint{bits}"]).unpack()
    return stream.view(torch.uint8)


def check_checkpoint_tensors(**given: Any) -> None:
    for name, tensor in given.items():
        dense_tensor(name, tensor)
        wanted = "a float type" if name == "scales" else "torch.int32"
        if not (tensor.is_floating_point() if name == "scales" else tensor.dtype == torch.int32):
            raise TypeError(f"{name} is {tensor.dtype}; it must be {wanted}")
        if tensor.ndim != 2 or not tensor.numel():
            raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be a nonempty matrix")
        if tensor.device != given["qweight"].device:
            raise ValueError(f"{name} is on {tensor.device}; it must be on qweight's device")


def check_columns(n: int, qzeros: Tensor, scales: Tensor, bits: int) -> None:
    """Where two tensors agree on N, the third is at fault."""
    fits = qzeros.shape[1] * WORD_BITS == scales.shape[1] * bits
    if scales.shape[1] != n and fits:
        raise ValueError(
            f"qweight holds {n} outputs, and scales and qzeros {scales.shape[1]}; is it in this "
            "format?"
        )
    if scales.shape[1] != n:
        raise ValueError(f"scales has shape {list(scales.shape)}; it must be [groups, {n}]")
    if not fits or qzeros.shape[0] != scales.shape[0]:
        raise ValueError(
            f"qzeros has shape {list(qzeros.shape)}; for scales of shape {list(scales.shape)} and "
            f"{bits} bits it must be [{scales.shape[0]}, {n * bits / WORD_BITS:g}]"
        )


def checked_group_size(size: int, k: int, groups: int, source: str) -> int | None:
    if groups == 1:
        return None
    if not size or size % GROUP_MULTIPLE or ceil_div(k, size) != groups:
        raise ValueError(
            f"{source} {k} inputs into {groups} groups; their size must be one multiple of "
            f"{GROUP_MULTIPLE}"
        )
    return size
