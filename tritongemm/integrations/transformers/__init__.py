"""Quantized models and mixtures of experts in transformers, which is imported on first use."""

import importlib
import importlib.util
import json
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from packaging.version import Version

from tritongemm.formats.checkpoints.methods import reader_for
from tritongemm.integrations.transformers.experts import experts_forward
from tritongemm.nn import QuantLinear, replace

__all__ = ["TritonGemmConfig", "from_pretrained", "quantize_model", "register"]

_FOR_EXPERTS, _FOR_QUANTIZER = "5.7", "5.17"  # the first releases of transformers that take them
_FOR_ADAPTERS = "0.22"  # of peft. Earlier ones refuse our layers themselves
_HUB_OPTIONS = (
    "cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token",
)  # fmt: skip


def _has(release: str, package: str = "transformers") -> bool:
    return Version(importlib.import_module(package).__version__) >= Version(release)


def _require(release: str, feature: str) -> None:
    if not _has(release):
        found = sys.modules["transformers"].__version__
        raise ImportError(f"{feature} need transformers {release} or later, and this is {found}")


def _quantizer() -> ModuleType:
    """Importing it registers it."""
    _require(_FOR_QUANTIZER, "quantized models")
    return importlib.import_module(f"{__name__}.quantizer")


def register() -> None:
    """Lets transformers load the quantized models that we saved, and peft adapt our layers.

    Models can then also take `experts_implementation="tritongemm"`. That needs transformers 5.7,
    and the rest 5.17. The other names of this module call it themselves.

    Example:
        >>> from transformers import AutoModelForCausalLM, MixtralConfig
        >>> tg.integrations.transformers.register()
        >>> config = MixtralConfig(hidden_size=64, intermediate_size=32, num_hidden_layers=1)
        >>> model = AutoModelForCausalLM.from_config(config, experts_implementation="tritongemm")
    """
    _require(_FOR_EXPERTS, "the experts")
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register("tritongemm", experts_forward)
    if _has(_FOR_QUANTIZER):
        _quantizer()
        if importlib.util.find_spec("peft") and _has(_FOR_ADAPTERS, "peft"):
            importlib.import_module("tritongemm.integrations.peft")


def __getattr__(name: str) -> Any:
    if name != "TritonGemmConfig":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    register()
    return _quantizer().TritonGemmConfig


def _scheme_of(name: Any, config: Any, hub: dict[str, Any]) -> dict[str, Any] | None:
    """The checkpoint's `quantization_config`. Older makers keep it in a file of its own."""
    from transformers.utils import cached_file

    for each in (config, config.get_text_config(decoder=True)):
        if scheme := getattr(each, "quantization_config", None):
            return scheme if isinstance(scheme, dict) else json.loads(scheme.to_json_string(False))
    for file, method in (("hf_quant_config.json", "modelopt"), ("quantize_config.json", "gptq")):
        if path := cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub):
            return {"quant_method": method} | json.loads(Path(path).read_bytes())
    return None


def from_pretrained(name_or_folder: str | Path, model_class: Any = None, **options: Any) -> Any:
    """Loads a model into our layers, from a published quantized checkpoint or one that we saved.

    It reads GPTQ, AWQ, compressed-tensors, block-scaled float8, gpt-oss's MXFP4 and ModelOpt's
    NVFP4, with no other package. Any other scheme is a `ValueError`, before any weight is read.

    Args:
        model_class: by default `AutoModelForCausalLM`.
        options: as for transformers' `from_pretrained`, such as `device_map` and `dtype`. A float
            checkpoint takes a `quantization_config`.

    Example:
        >>> from tritongemm.integrations.transformers import from_pretrained
        >>> model = from_pretrained("Qwen/Qwen3-8B-AWQ", device_map="cuda")  # doctest: +SKIP
    """
    register()
    quantizer = _quantizer()
    from transformers import AutoConfig, AutoModelForCausalLM

    hub = {name: options[name] for name in _HUB_OPTIONS if name in options}
    # A config would take these for its own.
    apart: dict[str, Any] = {
        name: options.pop(name)
        for name in ("dtype", "torch_dtype", "quantization_config")
        if name in options
    }
    apart |= {name: options[name] for name in options.keys() & {"trust_remote_code"}}
    config = options.pop("config", None) or name_or_folder
    if isinstance(config, str | Path):
        config, options = AutoConfig.from_pretrained(config, return_unused_kwargs=True, **options)
    scheme = _scheme_of(name_or_folder, config, hub)
    if scheme and scheme.get("quant_method") != quantizer.METHOD:
        reader_for(scheme)
        if apart.get("quantization_config"):
            raise ValueError(
                f"{name_or_folder} is quantized already; leave quantization_config out"
            )
        # Its own method's name stays with transformers, for every other call.
        config = quantizer.with_scheme(config, {"quant_method": quantizer.METHOD, "source": scheme})
    options = options | hub | apart | {"config": config}
    return (model_class or AutoModelForCausalLM).from_pretrained(name_or_folder, **options)


def quantize_model(model: Any, config: Any) -> Any:
    """Quantizes a model that is in memory, as loading it with this `TritonGemmConfig` would.

    It works in place, a layer at a time, and returns the model.

    Example:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> from tritongemm.integrations.transformers import TritonGemmConfig, quantize_model
        >>> model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=64, n_head=1))
        >>> report = quantize_model(model, TritonGemmConfig("int8")).quantization_report
        >>> len(report.converted), report.left["lm_head"]
        (4, 'tied to other weights')
    """
    register()
    return _quantizer().quantize_in_place(model, config)


def _after_replacing(model: torch.nn.Module) -> None:
    """`save_pretrained` must now record our layers, or the model would load with random ones."""
    is_ours = any(isinstance(module, QuantLinear) for module in model.modules())
    if is_ours and "transformers.modeling_utils" in sys.modules and _has(_FOR_QUANTIZER):
        _quantizer().warn_of_other_layers(model)


replace.observers.append(_after_replacing)
