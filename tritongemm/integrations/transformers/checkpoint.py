"""Finds the quantized layers in a checkpoint's headers, and later builds each from its tensors."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from tritongemm.formats.checkpoints.methods import reader_for
from tritongemm.integrations.transformers import layers
from tritongemm.integrations.transformers.config import TritonGemmConfig, layer_options
from tritongemm.integrations.transformers.experts import fused_gate
from tritongemm.nn import QuantExperts, QuantLinear

Tensor = torch.Tensor
Tensors = Mapping[str, Tensor]

_ONE_EXPERT = re.compile(r"(.+)\.(\d+)\.(gate_proj|up_proj|down_proj|w1|w3|w2)")
_ALL_EXPERTS = re.compile(r"(.+\.(?:gate_up_proj|down_proj))(?:_(\w+))?")
_MIXTRAL_NAMES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_STACKED_FIELDS = {None: "weight", "scale_inv": "weight_scale_inv"}


class Header(NamedTuple):
    dtype: str  # as safetensors names it, such as "BF16" or "F8_E4M3"
    shape: list[int]

    @property
    def nbytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return math.prod(self.shape) * (int(bits[0]) if bits else 8) // 8


def read_headers(files: Sequence[str] | None) -> dict[str, Header]:
    if not (files and all(file.endswith(".safetensors") for file in files)):
        raise ValueError("a quantized checkpoint must be safetensors files")
    headers: dict[str, Header] = {}
    for file in files:
        with safe_open(file, "pt") as opened:
            slices = {key: opened.get_slice(key) for key in opened.keys()}  # noqa: SIM118
            headers |= {key: Header(x.get_dtype(), x.get_shape()) for key, x in slices.items()}
    return headers


class Names:
    """Turns a checkpoint's names into the model's, as transformers does."""

    def __init__(self, model: Any, conversions: Sequence[Any]) -> None:
        self._model, self._state = model, model.state_dict()
        self._renamings = [x for x in conversions if isinstance(x, WeightRenaming)]
        self._converters = [x for x in conversions if isinstance(x, WeightConverter)]

    def _of(self, key: str, converters: Sequence[Any]) -> str:
        prefix = self._model.base_model_prefix
        name = rename_source_key(key, self._renamings, converters, prefix, self._state)[0]
        return key if name not in self._state and key in self._state else name

    def renamed(self, key: str) -> str:
        """The key as converters get it."""
        return rename_source_key(key, self._renamings, [])[0]

    def owner(self, prefix: str) -> str | None:
        """The module that the checkpoint calls this, if the model has one with weights."""
        names = (self._of(f"{prefix}.{weight}", []) for weight in ("weight", "down_proj"))
        return next((name.rpartition(".")[0] for name in names if name in self._state), None)

    def target(self, key: str) -> Tensor | None:
        """What transformers would load this key into."""
        return self._state.get(self._of(key, self._converters))

    def is_within_model(self, prefix: str) -> bool:
        """False for the parts of a checkpoint that this model lacks, such as another head."""
        parent = self._of(f"{prefix}.weight", []).rsplit(".", 2)[0]
        return any(f".{parent}." in f".{key}" for key in self._state) and "." in prefix


class Saved:
    """A checkpoint that `save_pretrained` wrote. `keys` has those of each layer."""

    def __init__(self, config: TritonGemmConfig, model: Any, names: Names, headers: Any) -> None:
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


def _split(key: str) -> tuple[str, str]:
    """The name of a matrix, and which of its tensors this is."""
    if stacked := _ALL_EXPERTS.fullmatch(key):
        return stacked[1], _STACKED_FIELDS.get(stacked[2], stacked[2])
    prefix, _, field = key.rpartition(".")
    return prefix, field


class Published:
    """Another maker's checkpoint. Its tensors tell which layers are quantized; its config, how."""

    def __init__(self, config: TritonGemmConfig, model: Any, names: Names, headers: Any) -> None:
        self._reader = reader = reader_for(config.source or {})
        self.keys: dict[str, list[str]] = {}
        fields: dict[str, dict[str, str]] = {}
        for key in headers:
            prefix, field = _split(key)
            fields.setdefault(prefix, {})[field] = key
        for prefix, keys in fields.items():
            if keys.keys() & reader.markers and (name := self._owner(prefix, model, names)):
                if unknown := keys.keys() - {*reader.markers, *reader.others, "bias"}:
                    raise ValueError(f"tritongemm does not know what {keys[min(unknown)]} is for")
                if not layers.is_experts(model.get_submodule(name)):
                    keys.pop("bias", None)
                self.keys.setdefault(name, []).extend(keys.values())
        if not self.keys:
            raise ValueError("the config says that it is quantized, and no layer has such tensors")
        for key in headers.keys() - {key for keys in self.keys.values() for key in keys}:
            is_float = headers[key].dtype in ("F16", "BF16", "F32", "F64")
            if not is_float and (x := names.target(key)) is not None and x.is_floating_point():
                raise ValueError(f"{key} is {headers[key].dtype}, and has no scales that we know")

    def _owner(self, prefix: str, model: Any, names: Names) -> str | None:
        """The module that this matrix is part of. None if the model has no such part."""
        expert = _ONE_EXPERT.fullmatch(prefix)
        parent = expert[1] if expert else prefix.rpartition(".")[0]
        name = names.owner(prefix)
        if name is None and (expert or _ALL_EXPERTS.fullmatch(prefix)):
            name = names.owner(parent)
        if name is None:
            if names.target(f"{prefix}.weight") is None and not names.is_within_model(prefix):
                return None
            raise ValueError(f"{prefix} is quantized, and is not one linear layer of the model")
        module = model.get_submodule(name)
        if obstacle := layers.obstacle(module):
            raise ValueError(f"{prefix} is quantized, which tritongemm cannot run: {obstacle}")
        if layers.is_experts(module) and self._reader.reorders_inputs:
            raise ValueError(f"{prefix} has act-order, which tritongemm lacks for experts")
        return name

    def _read(self, prefix: str, tensors: Tensors, like: Tensor, parts: int = 1) -> Any:
        try:
            matrix = self._reader.read(prefix, tensors)
        except KeyError as error:
            raise ValueError(f"{prefix} has no {error.args[0]}") from None
        shape = [like.shape[-2] // parts, like.shape[-1]]
        if (found := list(matrix.values.shape)) != shape:
            raise ValueError(f"{prefix} holds {found} weights, and the model has {shape}")
        return matrix

    def build(self, name: str, module: Any, tensors: Tensors) -> layers.Quantized:
        by_matrix: dict[str, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            prefix, field = _split(key)
            by_matrix.setdefault(prefix, {})[field] = tensor
        if layers.is_experts(module):
            return self._experts(module, by_matrix)
        ((prefix, own),), (weight,) = by_matrix.items(), layers.matrices(module)
        return QuantLinear._from_matrix(self._read(prefix, own, weight), weight.dtype)

    def _experts(self, module: Any, by_matrix: Mapping[str, Tensors]) -> QuantExperts:
        gate_up, down = layers.matrices(module)[:2]
        found: dict[tuple[str, int], tuple[str, Tensors]] = {}
        for prefix, own in by_matrix.items():
            if one := _ONE_EXPERT.fullmatch(prefix):
                found[_MIXTRAL_NAMES.get(one[3], one[3]), int(one[2])] = prefix, own
                continue
            for expert in range(min(map(len, own.values()))):
                sliced = {field: x[expert] for field, x in own.items()}
                found[prefix.rpartition(".")[2], expert] = prefix, sliced
        gate = fused_gate(module) or {}
        parts = ["gate_proj", "up_proj"] if gate["gated"] else ["up_proj"]
        parts = ["gate_up_proj"] if ("gate_up_proj", 0) in found else parts
        experts = range(len(down))
        for part, expert in found.keys() ^ {(x, i) for x in (*parts, "down_proj") for i in experts}:
            raise ValueError(f"only one of the model and the files has expert {expert}'s {part}")

        def bias(parts: Sequence[str]) -> Tensor | None:
            if not module.has_bias:
                return None
            rows = [torch.stack([found[x, i][1]["bias"] for i in experts]) for x in parts]
            joined = torch.stack(rows, 2 if gate["gated"] == "interleaved" else 1).flatten(1)
            return joined.to(down.dtype).requires_grad_()

        return QuantExperts._from_matrices(
            [[self._read(*found[x, i], gate_up, len(parts)) for x in parts] for i in experts],
            [self._read(*found["down_proj", i], down) for i in experts],
            bias(parts), bias(["down_proj"]), down.dtype, **gate,
        )  # fmt: skip
