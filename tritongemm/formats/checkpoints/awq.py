"""Reads AWQ."""

import torch

from tritongemm.formats.checkpoints.layer import (
    check_checkpoint_tensors,
    check_columns,
    checked_group_size,
    unpack_fields,
)
from tritongemm.formats.checkpoints.reader import Config, Reader, Tensors, require
from tritongemm.formats.quantized import QuantizedMatrix

Tensor = torch.Tensor
_AWQ_FIELDS = (0, 4, 1, 5, 2, 6, 3, 7)  # a word holds columns 0, 2, 4, 6, 1, 3, 5, 7


def read_awq(qweight: Tensor, qzeros: Tensor, scales: Tensor) -> QuantizedMatrix:
    check_checkpoint_tensors(qweight=qweight, qzeros=qzeros, scales=scales)
    check_columns(8 * qweight.shape[1], qzeros, scales, 4)
    k, groups = qweight.shape[0], scales.shape[0]
    size = checked_group_size(k // groups, k, groups, "scales divides")
    codes, zero = (
        unpack_fields(words, 4).unflatten(1, (-1, 8))[..., _AWQ_FIELDS].flatten(1)
        for words in (qweight, qzeros)
    )
    return QuantizedMatrix.of_codes(codes.T, 4, scales, zero, size)


def _read(_: str, tensors: Tensors) -> QuantizedMatrix:
    return read_awq(tensors["qweight"], tensors["qzeros"], tensors["scales"])


def reader(config: Config) -> Reader:
    layout = config.get("version") or config.get("format") or "gemm"
    layout = "llm-awq" if config.get("backend") == "llm-awq" else layout.lower()
    require("awq", "version", layout, ["gemm"])
    require("awq", "bits", config.get("bits", 4), [4])
    return Reader(("qweight", "qzeros", "scales"), (), _read)
