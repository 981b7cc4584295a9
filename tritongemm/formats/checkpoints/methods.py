"""Chooses the reader for a checkpoint's `quantization_config`."""

from tritongemm.formats.checkpoints import awq, compressed_tensors, fp8, gptq, modelopt, mxfp4
from tritongemm.formats.checkpoints.reader import Config, Reader, require

_READERS = {
    "gptq": gptq.reader,
    "awq": awq.reader,
    "compressed-tensors": compressed_tensors.reader,
    "fp8": fp8.reader,
    "mxfp4": mxfp4.reader,
    "modelopt": modelopt.reader,
}


def reader_for(config: Config) -> Reader:
    """Raises `ValueError` for a scheme that we lack."""
    require("quantized", "quant_method", method := config.get("quant_method"), _READERS)
    try:
        return _READERS[str(method)](config)
    except KeyError as error:
        raise ValueError(f"this {method} checkpoint's config has no {error}") from None
