"""What a conversion converted and what it left."""

import dataclasses
import re
from collections import Counter
from collections.abc import Mapping
from typing import Self

import torch

from tritongemm.core.dtypes import type_name
from tritongemm.integrations.transformers import layers
from tritongemm.nn.quant_weights import QuantWeights


def bytes_of(module: torch.nn.Module) -> int:
    return sum(x.nbytes for x in (*module.parameters(), *module.buffers()))


def _scheme(layer: layers.Quantized) -> str:
    groups = f" in groups of {layer.group_size}" if layer.group_size else ""
    inputs = f", by {type_name(dtype)} activations" if (dtype := layer.activation_dtype) else ""
    return f"{type_name(layer.weight_dtype)}{groups}{inputs}"


def _lines(title: str, notes: Mapping[str, str]) -> list[str]:
    """Names that differ only in their numbers share a line."""
    counts = Counter((re.sub(r"\b\d+\b", "*", name), note) for name, note in notes.items())
    lines = [f"  {count:4} {name}: {note}" for (name, note), count in counts.items()]
    return [f"{title}: {len(notes)}", *lines]


@dataclasses.dataclass(frozen=True)
class Report:
    converted: dict[str, str]  # each layer's scheme
    left: dict[str, str]  # for each other module that holds a matrix, the reason
    bytes_before: int  # the model's, with float weights
    bytes_after: int

    @classmethod
    def of(cls, model: torch.nn.Module, reasons: Mapping[str, str | None]) -> Self:
        converted = {name: _scheme(x) for name, x in layers.quantized_layers(model).items()}
        left = {
            name: reasons.get(name) or layers.obstacle(module) or "not quantized in the checkpoint"
            for name, module in model.named_modules()
            if any(x.ndim > 1 for x in module.parameters(recurse=False))
        }
        saved = sum(
            x.in_features * x.out_features * x.float_dtype.itemsize
            - sum(buffer.nbytes for buffer in x.buffers())
            for x in model.modules()
            if isinstance(x, QuantWeights)
        )
        return cls(converted, left, bytes_of(model) + saved, bytes_of(model))

    def __str__(self) -> str:
        before, after = (
            f"{size / 2**20:,.1f} MiB" for size in (self.bytes_before, self.bytes_after)
        )
        lines = [*_lines("converted", self.converted), *_lines("left as floats", self.left)]
        return "\n".join([*lines, f"memory: {before} as floats, {after} now"])
