"""Reads the tensors of one GPTQ or AWQ layer."""

from typing import Any, NamedTuple

import torch

from tritongemm.core.argument_checks import dense_tensor
from tritongemm.core.packing import PACKED_DTYPES, WORD_BITS
from tritongemm.core.problem import GROUP_MULTIPLE
from tritongemm.core.rounding import ceil_div
from tritongemm.formats.tensor import PackedTensor, pack

Tensor = torch.Tensor

ZERO_FORMATS = ("v1", "v1_word", "v1_legacy3", "v2")
_GPTQ_BITS = (2, 3, 4, 8)
_AWQ_FIELDS = (0, 4, 1, 5, 2, 6, 3, 7)  # a word holds columns 0, 2, 4, 6, 1, 3, 5, 7


class Layer(NamedTuple):
    codes: Tensor  # uint8 [N, K]
    scale: Tensor  # [groups, N]
    zero: Tensor  # uint8, as scale
    group_size: int | None
    perm: Tensor | None = None  # for each column of `codes`, the input that it multiplies


def _fields(words: Tensor, bits: int) -> Tensor:
    """Each row of words is one stream of bits, also where a field spans two words."""
    # `contiguous` would keep any stride in rows of one word, which `view` refuses.
    stream = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    if bits < 8:
        stream = PackedTensor.from_bytes(stream, PACKED_DTYPES[f"uint{bits}"]).unpack()
    return stream.view(torch.uint8)


def _check_tensors(**given: Any) -> None:
    for name, tensor in given.items():
        dense_tensor(name, tensor)
        wanted = "a float type" if name == "scales" else "torch.int32"
        if not (tensor.is_floating_point() if name == "scales" else tensor.dtype == torch.int32):
            raise TypeError(f"{name} is {tensor.dtype}; it must be {wanted}")
        if tensor.ndim != 2 or not tensor.numel():
            raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be a nonempty matrix")
        if tensor.device != given["qweight"].device:
            raise ValueError(f"{name} is on {tensor.device}; it must be on qweight's device")


def _check_columns(n: int, qzeros: Tensor, scales: Tensor, bits: int) -> None:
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


def _checked_size(size: int, k: int, groups: int, source: str) -> int | None:
    if groups == 1:
        return None
    if not size or size % GROUP_MULTIPLE or ceil_div(k, size) != groups:
        raise ValueError(
            f"{source} {k} inputs into {groups} groups; their size must be one multiple of "
            f"{GROUP_MULTIPLE}"
        )
    return size


def _implied_size(k: int, groups: int) -> int | None:
    """GPTQ's last group may be short, and then only a power of two is likely."""
    sizes = {2**i for i in range(k.bit_length()) if ceil_div(k, 2**i) == groups}
    sizes |= {k // groups} if k % (groups * GROUP_MULTIPLE) == 0 else set()
    if len(sizes) > 1 and groups > 1:
        raise ValueError(
            f"g_idx is needed: {k} inputs in {groups} groups fit sizes {sorted(sizes)}"
        )
    return _checked_size(min(sizes, default=0), k, groups, "scales divides")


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
    return _checked_size(size, k, groups, "g_idx divides"), perm


def _gptq_zeros(qzeros: Tensor, bits: int, zero_format: str) -> Tensor:
    if zero_format in ("v1_word", "v1_legacy3"):  # the carries undo the borrows
        ones = torch.ones(qzeros.shape[1] * WORD_BITS // bits, dtype=torch.uint8)
        stream = pack(ones, PACKED_DTYPES[f"uint{bits}"]).to_bytes() if bits < 8 else ones
        subtracted = stream.view(torch.int32).to(qzeros.device)
        # Three words hold a whole number of 3-bit fields, and the older format reverses them.
        qzeros = qzeros + (subtracted if zero_format == "v1_word" else subtracted.flip(0))
    return (_fields(qzeros, bits) + (zero_format == "v1")) & (2**bits - 1)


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
) -> Layer:
    if type(bits) is not int or bits not in _GPTQ_BITS:
        raise ValueError(f"bits is {bits!r}; it can be one of {_GPTQ_BITS}")
    zero_format = _checked_zero_format(zero_format, bits)
    _check_tensors(qweight=qweight, qzeros=qzeros, scales=scales)
    (k, spare), groups = divmod(qweight.shape[0] * WORD_BITS, bits), scales.shape[0]
    if spare:
        raise ValueError(
            f"qweight has {qweight.shape[0]} rows; for 3 bits it needs a multiple of 3"
        )
    _check_columns(qweight.shape[1], qzeros, scales, bits)
    size, perm = (_implied_size(k, groups), None) if g_idx is None else _grouping(g_idx, k, groups)
    codes = _fields(qweight.T, bits)
    if perm is not None:
        codes = codes[:, perm := perm.to(codes.device)]
    return Layer(codes, scales, _gptq_zeros(qzeros, bits, zero_format), size, perm)


def read_awq(qweight: Tensor, qzeros: Tensor, scales: Tensor) -> Layer:
    _check_tensors(qweight=qweight, qzeros=qzeros, scales=scales)
    _check_columns(8 * qweight.shape[1], qzeros, scales, 4)
    k, groups = qweight.shape[0], scales.shape[0]
    size = _checked_size(k // groups, k, groups, "scales divides")
    codes, zero = (
        _fields(words, 4).unflatten(1, (-1, 8))[..., _AWQ_FIELDS].flatten(1)
        for words in (qweight, qzeros)
    )
    return Layer(codes.T, scales, zero, size)
