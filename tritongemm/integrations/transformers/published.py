"""Builds layers from another maker's checkpoint."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tritongemm.formats.checkpoints.methods import reader_for
from tritongemm.integrations.transformers import layers
from tritongemm.integrations.transformers.checkpoint import Header, Names
from tritongemm.integrations.transformers.config import TritonGemmConfig
from tritongemm.integrations.transformers.experts import fused_gate
from tritongemm.nn import QuantExperts, QuantLinear

Tensor = torch.Tensor
Tensors = Mapping[str, Tensor]

_ONE_EXPERT = re.compile(r"(.+)\.(\d+)\.(gate_proj|up_proj|down_proj|w1|w3|w2)")
_ALL_EXPERTS = re.compile(r"(.+\.(?:gate_up_proj|down_proj))(?:_(\w+))?")
_MIXTRAL_NAMES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_STACKED_FIELDS = {None: "weight", "scale_inv": "weight_scale_inv"}


def _split(key: str) -> tuple[str, str]:
    """The name of a matrix, and which of its tensors this is."""
    if stacked := _ALL_EXPERTS.fullmatch(key):
        return stacked[1], _STACKED_FIELDS.get(stacked[2], stacked[2])
    prefix, _, field = key.rpartition(".")
    return prefix, field


class Published:
    """As `Saved`. The tensors tell which layers are quantized, and the config tells how."""

    def __init__(
        self, config: TritonGemmConfig, model: Any, names: Names, headers: Mapping[str, Header]
    ) -> None:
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
