"""A checkpoint's keys and types, and the model's names for them. It reads no weight."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

Tensor = torch.Tensor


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
        if not (above := [prefix[:i] for i, each in enumerate(prefix) if each == "."]):
            return False
        parent = self._of(f"{prefix}.weight", []).rsplit(".", 2)[0]
        return any(f".{parent}." in f".{key}" for key in self._state) or any(map(self.owner, above))
