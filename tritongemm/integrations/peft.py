"""LoRA on `QuantLinear`. Importing this adds it to peft, which has no registry of layers."""

from typing import Any

import torch
from peft.tuners import lora, tuners_utils
from peft.utils import transformers_weight_conversion

from tritongemm.integrations.transformers import layers
from tritongemm.nn import QuantLinear


class LoraQuantLinear(lora.Linear):
    """Merging gives a float layer.

    The weights lie on their grid, and most of an adapter is less than half a step, so rounding the
    sum would undo it.
    """

    base_layer: Any

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.fan_in_fan_out = False  # also in the place of a Conv1D
        self._unmerged: list[QuantLinear] = []  # a list, so that the state leaves it out

    def _get_in_out_features(self, module: QuantLinear) -> tuple[int, int]:
        return module.in_features, module.out_features

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        if not self._unmerged:
            if self.base_layer.qdata.is_meta:
                raise ValueError(
                    "cannot merge into an offloaded QuantLinear; load it on one device"
                )
            self._unmerged, self.base_layer = [self.base_layer], layers.as_floats(self.base_layer)
        try:
            super().merge(safe_merge, adapter_names)
        finally:
            self._restore_if_unmerged()

    def unmerge(self) -> None:
        super().unmerge()
        self._restore_if_unmerged()

    def _restore_if_unmerged(self) -> None:
        if self._unmerged and not self.merged:
            self.base_layer = self._unmerged.pop().to(self.base_layer.weight)

    def unload_and_optionally_merge_module(
        self, merge: bool, safe_merge: bool, adapter_names: list[str] | None
    ) -> torch.nn.Module:
        if merge:
            self.merge(safe_merge, adapter_names)
        return (
            layers.as_it_was(self.base_layer, *self._unmerged) if self.merged else self.base_layer
        )


_dispatch_default = lora.model.dispatch_default
_include_all_linear_layers = tuners_utils._maybe_include_all_linear_layers


def _dispatch(target: torch.nn.Module, *arguments: Any, **options: Any) -> Any:
    make = LoraQuantLinear if isinstance(target, QuantLinear) else _dispatch_default
    return make(target, *arguments, **options)


def _include_our_layers_too(config: Any, model: Any) -> Any:
    """peft's "all-linear" is every `torch.nn.Linear` but the output layer."""
    wants_all = str(getattr(config, "target_modules", None)).lower() == "all-linear"
    config = _include_all_linear_layers(config, model)
    if wants_all:
        output = getattr(model, "get_output_embeddings", lambda: None)()
        config.target_modules |= {
            name
            for name, module in model.named_modules()
            if isinstance(module, QuantLinear)
            and module is not output
            and not name.endswith(".base_layer")
        }
    return config


lora.model.dispatch_default = _dispatch
for _user in (tuners_utils, transformers_weight_conversion):
    _user._maybe_include_all_linear_layers = _include_our_layers_too
