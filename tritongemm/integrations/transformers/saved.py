"""Builds layers from a checkpoint that `save_pretrained` wrote."""

from collections.abc import Mapping
from typing import Any

import torch

from tritongemm.integrations.transformers import layers
from tritongemm.integrations.transformers.checkpoint import Header, Names
from tritongemm.integrations.transformers.config import TritonGemmConfig, layer_options
from tritongemm.nn import QuantExperts

Tensor = torch.Tensor
Tensors = Mapping[str, Tensor]


class Saved:
    """`keys` has the checkpoint's keys for each of the model's layers."""

    def __init__(
        self, config: TritonGemmConfig, model: Any, names: Names, headers: Mapping[str, Header]
    ) -> None:
        self.keys: dict[str, list[str]] = {}
        self._layers: dict[str, tuple[str, dict[str, Any]]] = {}
        for group in config.layers or ():
            for prefix in group["names"]:
                keys = [key for key in headers if key.startswith(f"{prefix}.")]
                if not any(key.endswith(".qdata") for key in keys):
                    raise ValueError(f"the config has {prefix} quantized, and the files do not")
                if (name := names.owner(prefix)) is not None:
                    self.keys[name] = [key for key in keys if key != f"{prefix}.bias"]
                    self._layers[name] = prefix, layer_options(group)
        listed = {key for keys in self.keys.values() for key in keys}
        for key in headers.keys() - listed:
            if key.endswith(".qdata") and names.owner(key.removesuffix(".qdata")):
                raise ValueError(f"the files have {key}, and the config lacks that layer")
        if not config.layers:
            raise ValueError("the files are not quantized; pass the config as quantization_config")

    def build(self, name: str, module: Any, tensors: Tensors) -> layers.Quantized:
        prefix, options = self._layers[name]
        state = {key.removeprefix(f"{prefix}."): x for key, x in tensors.items()}
        state.pop(sentinel(module), None)
        layer = layers.blank(module, options)
        layer.load_state_dict(state, assign=True)
        return layer.to(layers.matrices(module)[0].dtype)


def sentinel(module: Any) -> str:
    """The float parameter that we save empty, so that a float module in its place refuses it."""
    return (
        "down_proj" if isinstance(module, QuantExperts) or layers.is_experts(module) else "weight"
    )
