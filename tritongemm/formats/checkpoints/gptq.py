"""Reads the tensors of one GPTQ layer."""

from typing import Any

import torch

from tritongemm.core.argument_checks import dense_tensor
from tritongemm.core.packing import PACKED_DTYPES, WORD_BITS
from tritongemm.core.rounding import ceil_div
from tritongemm.formats.checkpoints.layer import (
    CheckpointLayer,
    check_checkpoint_tensors,
    check_columns,
    checked_group_size,
    unpack_fields,
)
from tritongemm.formats.tensor import pack

Tensor = torch.Tensor

ZERO_FORMATS = ("v1", "v1_word", "v1_legacy3", "v2")
_GPTQ_BITS = (2, 3, 4, 8)


def _implied_size(k: int, groups: int) -> int | None:
    """GPTQ's last group may be short, and then only a power of two is likely."""
    sizes = {2**i for i in range(k.bit_length()) if ceil_div(k, 2**i) == groups}
    sizes |= {k // groups} if k % (groups * WORD_BITS) == 0 else set()
    if len(sizes) > 1 and groups > 1:
        raise ValueError(
            f"g_idx is needed: {k} inputs in {groups} groups fit sizes {sorted(sizes)}"
        )
    return checked_group_size(min(sizes, default=0), k, groups, "scales divides")


def _grouping(g_idx: Any, k: int, groups: int) -> tuple[int | None, Tensor | None]:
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


def _gptq_zeros(qzeros: Tensor, bits: int, zero_format: str) -> Tensor:
    if zero_format in ("v1_word", "v1_legacy3"):  # the carries undo the borrows
        ones = torch.ones(qzeros.shape[1] * WORD_BITS // bits, dtype=torch.uint8)
        stream = pack(ones, PACKED_DTYPES[f"uint{bits}"]).to_bytes() if bits < 8 else ones
        subtracted = stream.view(torch.int32).to(qzeros.device)
        # Three words hold a whole number of 3-bit fields, and the older format reverses them.
        qzeros = qzeros + (subtracted if zero_format == "v1_word" else subtracted.flip(0))
    return (unpack_fields(qzeros, bits) + (zero_format == "v1")) & (2**bits - 1)


def _checked_zero_format(zero_format: str | None, bits: int) -> str:
    if zero_format is None and bits == 3:
        raise ValueError(
            "zero_format is needed at 3 bits, where the tensors cannot tell it: 'v1' for "
            "GPTQModel 7.0 and later, 'v1_legacy3' for earlier releases, or 'v2' for gptq_v2"
        )
    if zero_format not in (None, *ZERO_FORMATS):
        raise ValueError(f"zero_format is {zero_format!r}; it can be one of {ZERO_FORMATS}")
    if zero_format == "v1_legacy3" and bits != 3:
        raise ValueError(f"zero_format is 'v1_legacy3', which is for 3 bits; bits is {bits}")
    return zero_format or "v1_word"


def read_gptq(
    qweight: Tensor, qzeros: Tensor, scales: Tensor, g_idx: Any, bits: int, zero_format: str | None
) -> CheckpointLayer:
    if type(bits) is not int or bits not in _GPTQ_BITS:
        raise ValueError(f"bits is {bits!r}; it can be one of {_GPTQ_BITS}")
    zero_format = _checked_zero_format(zero_format, bits)
    check_checkpoint_tensors(qweight=qweight, qzeros=qzeros, scales=scales)
    (k, spare), groups = divmod(qweight.shape[0] * WORD_BITS, bits), scales.shape[0]
    if spare:
        raise ValueError(
            f"qweight has {qweight.shape[0]} rows; for 3 bits it needs a multiple of 3"
        )
    check_columns(qweight.shape[1], qzeros, scales, bits)
    size, perm = (_implied_size(k, groups), None) if g_idx is None else _grouping(g_idx, k, groups)
    codes = unpack_fields(qweight.T, bits)
    if perm is not None:
        codes = codes[:, perm := perm.to(codes.device)]
    return CheckpointLayer(codes, scales, _gptq_zeros(qzeros, bits, zero_format), size, perm)
