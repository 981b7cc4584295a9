"""Reads DeepSeek's and Qwen's float8, which has a scale for each block."""

import torch

from tritongemm.formats.checkpoints.layer import by_output
from tritongemm.formats.checkpoints.reader import Config, Reader, Tensors, require, typed
from tritongemm.formats.quantized import QuantizedMatrix

_E4M3 = torch.float8_e4m3fn
SQUARE_BLOCKS = [[side, side] for side in (128, 32, 64, 256)]


def reader(config: Config) -> Reader:
    block = config.get("weight_block_size", SQUARE_BLOCKS[0])
    require("fp8", "weight_block_size", block and list(block), [*SQUARE_BLOCKS, None])
    require("fp8", "fmt", config.get("fmt", "e4m3"), ["e4m3"])
    require("fp8", "expert_dtype", config.get("expert_dtype", "fp8"), ["fp8"])

    def read(_: str, tensors: Tensors) -> QuantizedMatrix:
        values = typed(tensors, "weight", _E4M3)
        # It multiplies, despite its name. Checkpoints without blocks may have the plain name.
        scale = tensors["weight_scale" if "weight_scale" in tensors else "weight_scale_inv"]
        if scale.dtype == torch.uint8:
            scale = scale.view(torch.float8_e8m0fnu)
        scale = scale.float().T if block else by_output(scale, len(values))
        return QuantizedMatrix(values, scale, group_size=block and block[0], activation_dtype=_E4M3)

    static = "input_scale", "activation_scale", "k_scale", "v_scale"
    return Reader(("weight_scale_inv", "weight_scale"), ("weight", *static), read)
