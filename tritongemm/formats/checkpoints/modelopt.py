"""Reads ModelOpt's NVFP4."""

from tritongemm.formats.checkpoints.layer import nvfp4
from tritongemm.formats.checkpoints.reader import Config, Reader, Tensors, require
from tritongemm.formats.quantized import QuantizedMatrix


def _read(_: str, tensors: Tensors) -> QuantizedMatrix:
    return nvfp4(tensors, "weight", tensors["weight_scale_2"].float())


def reader(config: Config) -> Reader:
    config = config.get("quantization", config)  # as hf_quant_config.json nests it
    require("modelopt", "quant_algo", config.get("quant_algo"), ["NVFP4", "W4A16_NVFP4"])
    require("modelopt", "group_size", config.get("group_size", 16), [16])
    static = "input_scale", "k_scale", "v_scale"
    return Reader(("weight_scale", "weight_scale_2"), ("weight", *static), _read)
