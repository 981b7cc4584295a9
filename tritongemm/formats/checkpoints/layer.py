"""What the readers of checkpoints share: fields, groups, scales and checks."""

from typing import Any

import torch

from tritongemm.core.argument_checks import dense_tensor
from tritongemm.core.packing import FLOAT4, PACKED_DTYPES, WORD_BITS
from tritongemm.core.problem import GROUP_MULTIPLE
from tritongemm.core.rounding import ceil_div
from tritongemm.formats.checkpoints.reader import Tensors, typed
from tritongemm.formats.quantized import QuantizedMatrix
from tritongemm.formats.tensor import PackedTensor

Tensor = torch.Tensor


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


def grouping(g_idx: Any, k: int, groups: int) -> tuple[int | None, Tensor | None]:
    """The size of a group, and the order of K that makes each a run."""
    dense_tensor("g_idx", g_idx)
    if g_idx.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"g_idx is {g_idx.dtype}; it must be torch.int32 or torch.int64")
    if g_idx.shape != (k,):
        raise ValueError(f"g_idx has shape {list(g_idx.shape)}; it must be [{k}]")
    ids, order = g_idx.sort(stable=True)
    if ids[0] < 0 or ids[-1] >= groups:
        raise ValueError(f"g_idx runs from {ids[0]} to {ids[-1]}, and scales has {groups} groups")
    size, positions = int((ids == 0).sum()), torch.arange(k, device=ids.device)
    if not size or not torch.equal(ids, positions // size):
        raise ValueError(
            f"g_idx makes groups of {sorted(set(ids.bincount().tolist()))} inputs; all must be "
            "alike, but for a shorter last one"
        )
    perm = None if torch.equal(order, positions) else order.int()
    return checked_group_size(size, k, groups, "g_idx divides"), perm


def by_output(term: Tensor, n: int) -> Tensor:
    """`[1, N]`, from a scale or zero point for the whole matrix, or for each row."""
    row = term.reshape(1, -1)
    return row.expand(1, n) if row.numel() == 1 else row


def nvfp4(tensors: Tensors, name: str, global_scale: Tensor) -> QuantizedMatrix:
    values = PackedTensor.from_bytes(typed(tensors, name, torch.uint8), FLOAT4)
    scale = typed(tensors, "weight_scale", torch.float8_e4m3fn).T
    return QuantizedMatrix(values, scale, group_size=16, global_scale=global_scale.reshape(1))
