"""Reads gpt-oss's MXFP4."""

import torch

from tritongemm.core.packing import FLOAT4
from tritongemm.formats.checkpoints.reader import Config, Reader, Tensors, typed
from tritongemm.formats.quantized import QuantizedMatrix
from tritongemm.formats.tensor import PackedTensor


def _read(_: str, tensors: Tensors) -> QuantizedMatrix:
    blocks, scales = (typed(tensors, name, torch.uint8) for name in ("blocks", "scales"))
    values = PackedTensor.from_bytes(blocks.flatten(1), FLOAT4)
    return QuantizedMatrix(values, scales.view(torch.float8_e8m0fnu).T, group_size=32)


def reader(_: Config) -> Reader:
    return Reader(("blocks", "scales"), (), _read)
