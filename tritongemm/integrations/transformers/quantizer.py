"""The quantizer that transformers calls. Importing this registers it."""

import copy
import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils import logging

from tritongemm.integrations.transformers import checkpoint, layers, loading
from tritongemm.integrations.transformers.config import METHOD, TritonGemmConfig, layer_options
from tritongemm.integrations.transformers.published import Published
from tritongemm.integrations.transformers.report import Report, bytes_of
from tritongemm.integrations.transformers.saved import Saved, sentinel
from tritongemm.nn import conversion
from tritongemm.nn.dequantized_weight import DequantizedWeight

_logger = logging.get_logger(f"transformers.{METHOD}")  # so that it follows their verbosity

register_quantization_config(METHOD)(TritonGemmConfig)
TritonGemmConfig.__module__ = str(__package__)
# Some models initialise their layers' weights from the parent, unless they have this mark.
DequantizedWeight._is_hf_initialized = True  # type: ignore[attr-defined]


def _chosen(model: Any, config: TritonGemmConfig) -> dict[str, str | None]:
    for pattern in config.skip or ():
        if not any(layers.matches(name, pattern) for name, _ in model.named_modules()):
            warnings.warn(f"skip has {pattern!r}, which matches no module", stacklevel=2)
    return layers.reasons_to_leave(model, config.skip)


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    quantization_config: TritonGemmConfig
    is_trainable = is_compileable = True

    def __init__(self, config: TritonGemmConfig, **options: Any) -> None:
        super().__init__(config, **options)
        self._reasons: Mapping[str, str | None] = {}
        self._bytes_each: dict[str, float] = {}  # of a weight once it is quantized, by its key
        self._quantizing = loading.Quantizing(layer_options(vars(config)))
        self._unplanned: tuple[Any, Any] | None = None

    def is_serializable(self, *_: Any) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        if getattr(model.config, "distributed_config", None):
            raise ValueError(
                "quantized layers do not load in parallel; load the model, and then shard it with "
                "torch's parallelize_module"
            )
        if self.pre_quantized:  # that must wait until the checkpoint's names are known
            self._unplanned = model, checkpoint.read_headers(options["checkpoint_files"])
            return
        self._reasons = _chosen(model, self.quantization_config)
        wanted = layer_options(vars(self.quantization_config))
        for name in (name for name, reason in self._reasons.items() if not reason):
            self._expect(model, name, bytes_of(layers.blank(model.get_submodule(name), wanted)))

    def _expect(self, model: Any, name: str, size: int) -> None:
        module = model.get_submodule(name)
        each = size / sum(x.numel() for x in layers.matrices(module))
        self._bytes_each |= {f"{name}.{own}": each for own in layers.weight_names(module)}

    def update_weight_conversions(self, conversions: Sequence[Any], *_: Any) -> list[Any]:
        if self._unplanned is None:
            return [*conversions]
        (model, headers), self._unplanned = self._unplanned, None
        config, names = self.quantization_config, checkpoint.Names(model, conversions)
        kind = Published if config.source else Saved
        found = kind(config, model, names, headers)
        for name, keys in found.keys.items():
            self._expect(model, name, sum(headers[key].nbytes for key in keys))
        return [loading.Reading.of(found, model, names), *conversions]

    def param_element_size(self, model: Any, key: str, parameter: torch.Tensor) -> float:
        return self._bytes_each.get(key, parameter.element_size())

    def param_needs_quantization(self, model: Any, key: str, **_: Any) -> bool:
        return not self.pre_quantized and key in self._bytes_each

    def get_quantize_ops(self) -> loading.Quantizing:
        return self._quantizing

    def get_new_dtype(self, converter: Any, *others: Any) -> torch.dtype | None:
        is_ours = isinstance(converter, loading.Reading)
        return None if is_ours else super().get_new_dtype(converter, *others)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        if partial := self._quantizing.arrived:
            raise ValueError(f"the checkpoint has only some of the weights of {min(partial)}")
        loading.finish(model)
        reasons = {name: x or "not in the checkpoint" for name, x in self._reasons.items()}
        model.quantization_report = report = Report.of(model, reasons)
        if self.quantization_config.source or not self.pre_quantized:
            _logger.warning("tritongemm %s", report)
        self._record(model)
        return model

    def _record(self, model: Any) -> dict[str, layers.Quantized]:
        """Puts the layers that the model has now in its config."""
        if not (found := layers.quantized_layers(model)):
            self.remove_quantization_config(model)
            return found
        dtype = model.dtype
        options = {name: layers.options_of(layer, dtype) for name, layer in found.items()}
        self.quantization_config = self.quantization_config.recording(options)
        model.config.quantization_config = self.quantization_config
        # The model's own conversions would cut and join our tensors as if they were floats.
        model._weight_conversions = []
        return found

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        """transformers only warns of a method that it lacks, but refuses a weight's wrong shape."""
        found = self._record(model)
        empty = {f"{name}.{sentinel(x)}": torch.empty(0) for name, x in found.items()}
        return model.state_dict() | empty, {}


def with_scheme(config: Any, scheme: dict[str, Any]) -> Any:
    """A copy of a model's config with this `quantization_config`, and no other."""
    config = copy.deepcopy(config)
    vars(config.get_text_config(decoder=True)).pop("quantization_config", None)
    config.quantization_config = scheme
    return config


def quantize_in_place(model: Any, config: TritonGemmConfig) -> Any:
    if not (isinstance(model, PreTrainedModel) and isinstance(config, TritonGemmConfig)):
        raise TypeError(
            f"model is a {type(model).__name__} and config a {type(config).__name__}; they must be "
            "a PreTrainedModel and a TritonGemmConfig"
        )
    quantizer, options = Quantizer(config, pre_quantized=False), layer_options(vars(config))
    quantizer._reasons = _chosen(model, config)
    chosen = [name for name, reason in quantizer._reasons.items() if not reason]
    for name in chosen:  # first, so that a refusal leaves the model unchanged
        try:
            conversion.check_wrappers(module := model.get_submodule(name))
            layers.blank(module, options)
            for weight in layers.matrices(module):
                conversion.check_weight(weight)
        except conversion.NotConvertible as error:
            raise ValueError(f"cannot convert {name}: {error}. The model is unchanged") from None
    for name in chosen:
        module = model.get_submodule(name)
        layers.put_in_place(model, name, layers.rounded(module, layers.matrices(module), options))
    model.hf_quantizer, model.is_quantized, model.quantization_method = quantizer, True, METHOD
    return quantizer.postprocess_model(model)


def warn_of_other_layers(model: torch.nn.Module) -> None:
    """After `replace_linears`, which offers only `torch.nn.Linear`."""
    left = [
        x for x in model.modules() if not (layers.obstacle(x) or isinstance(x, torch.nn.Linear))
    ]
    if kinds := sorted({type(module).__name__ for module in left}):
        warnings.warn(
            f"replace_linears left {len(left)} layers of {' and '.join(kinds)} as floats; "
            "tritongemm.integrations.transformers.quantize_model converts those too",
            stacklevel=4,
        )


def _recording_our_layers(save: Any) -> Any:
    """`replace_linears` may be given any part of a model, so a model learns of us only here."""

    @functools.wraps(save)
    def save_pretrained(model: Any, *arguments: Any, **options: Any) -> Any:
        if getattr(model, "hf_quantizer", None) or not layers.quantized_layers(model):
            return save(model, *arguments, **options)
        model.hf_quantizer = Quantizer(TritonGemmConfig())
        return save(model, *arguments, **options)

    return save_pretrained


PreTrainedModel.save_pretrained = _recording_our_layers(PreTrainedModel.save_pretrained)
