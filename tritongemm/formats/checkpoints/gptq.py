"""Reads GPTQ."""

import re
from typing import Any

import torch

from tritongemm.core.packing import PACKED_DTYPES, WORD_BITS
from tritongemm.core.problem import GROUP_MULTIPLE
from tritongemm.core.rounding import ceil_div
from tritongemm.formats.checkpoints.layer import (
    check_checkpoint_tensors,
    check_columns,
    checked_group_size,
    grouping,
    unpack_fields,
)
from tritongemm.formats.checkpoints.reader import Config, Reader, Tensors, require
from tritongemm.formats.quantized import QuantizedMatrix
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
) -> QuantizedMatrix:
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
    size, perm = (_implied_size(k, groups), None) if g_idx is None else grouping(g_idx, k, groups)
    codes = unpack_fields(qweight.T, bits)
    if perm is not None:
        codes = codes[:, perm := perm.to(codes.device)]
    zero = _gptq_zeros(qzeros, bits, zero_format)
    return QuantizedMatrix.of_codes(codes, bits, scales, zero, size)._replace(perm=perm)


def _zero_format_of(config: Config, layout: str, bits: int) -> str:
    if layout == "gptq_v2":
        return "v2"
    if bits != 3:
        return "v1_word"
    writer = re.search(r"gptqmodel:(\d+)", str((config.get("meta") or {}).get("quantizer")))
    return "v1_legacy3" if writer and int(writer[1]) < 7 else "v1"


def _of_layer(config: Config, name: str) -> Config:
    """GPTQModel's `dynamic` changes the settings of the layers that a pattern matches."""
    for pattern, changes in (config.get("dynamic") or {}).items():
        if not pattern.startswith("-:") and re.match(pattern.removeprefix("+:"), name):
            return {**config, **changes}
    return config


def reader(config: Config) -> Reader:
    layout = config.get("checkpoint_format") or config.get("format") or "gptq"
    layout = "marlin" if config.get("is_marlin_format") else layout
    require("gptq", "format", layout, ["gptq", "gptq_v2"])
    require("gptq", "pack_dtype", config.get("pack_dtype", "int32"), ["int32"])
    for name in ("rotation", "adapter"):
        require("gptq", name, config.get(name), [None])
    variants = [config, *({**config, **(x or {})} for x in (config.get("dynamic") or {}).values())]
    for each in variants:
        require("gptq", "bits", each.get("bits"), _GPTQ_BITS)
        if (size := each.get("group_size", -1)) % GROUP_MULTIPLE:
            require("gptq", "group_size", size, [-1, f"a multiple of {GROUP_MULTIPLE}"])

    def read(name: str, tensors: Tensors) -> QuantizedMatrix:
        own, qweight, g_idx = _of_layer(config, name), tensors["qweight"], tensors.get("g_idx")
        bits, size = own["bits"], own.get("group_size", -1)
        if g_idx is None and size > 0 and not own.get("desc_act"):
            g_idx = torch.arange(len(qweight) * WORD_BITS // bits) // size
        elif own.get("desc_act"):
            g_idx = tensors["g_idx"]
        zero_format = _zero_format_of(config, layout, bits)
        return read_gptq(qweight, tensors["qzeros"], tensors["scales"], g_idx, bits, zero_format)

    reorders = any(
        x.get("desc_act") and not x.get("static_groups") and x.get("group_size", -1) > 0
        for x in variants
    )
    return Reader(("qweight", "qzeros", "scales"), ("g_idx",), read, reorders)
