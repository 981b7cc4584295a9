"""The steps that transformers' loader runs for us. Each puts a whole layer of ours in its place.

The model keeps its float modules, on meta, until their tensors arrive. The loader then moves or
offloads the new layer's tensors, as it does any others.
"""

from collections.abc import Mapping
from typing import Any, Self

import torch
from transformers.core_model_loading import ConversionOps, WeightConverter

from tritongemm.integrations.transformers import layers
from tritongemm.integrations.transformers.checkpoint import Names
from tritongemm.integrations.transformers.published import Published
from tritongemm.integrations.transformers.saved import Saved
from tritongemm.nn.quant_state import BUFFERS
from tritongemm.nn.quant_weights import QuantWeights
from tritongemm.runtime.torch_internals import buffers_of, parameters_of, set_buffers

Tensor = torch.Tensor

_TARGET = "quantized"  # an empty buffer, where the loader sends all of a module's stored tensors


def _install(
    model: Any, name: str, layer: layers.Quantized, missing: set[str]
) -> dict[str, Tensor]:
    """Gives the layer's tensors, for the loader to set, and leaves meta parameters instead.

    accelerate would keep buffers on the GPU where it offloads parameters.
    """
    old = model.get_submodule(name)
    tensors: dict[str, Tensor] = {}
    missing -= {f"{name}.{each}" for each in (*layers.weight_names(old), _TARGET)}
    buffers_of(old).pop(_TARGET, None)
    for prefix, module in layer.named_modules(prefix=name):
        held = buffers_of(module) | parameters_of(module)
        for own, tensor in ((own, x) for own, x in held.items() if x is not None):
            buffers_of(module).pop(own, None)
            tensors[f"{prefix}.{own}"] = torch.nn.Parameter(tensor.detach(), tensor.requires_grad)
            parameters_of(module)[own] = torch.nn.Parameter(tensor.to("meta"), tensor.requires_grad)
    layers.put_in_place(model, name, layer)
    _untie(model, f"{name}.weight")
    return tensors


def _untie(model: Any, key: str) -> None:
    """A checkpoint may hold a quantized copy of tied weights."""
    if model.all_tied_weights_keys.pop(key, None):
        for prefix, owner in model.named_modules():
            if tied := getattr(owner, "_tied_weights_keys", None):
                kept = {x: tied[x] for x in tied if f"{prefix}.{x}".lstrip(".") != key}
                owner._tied_weights_keys = kept


def finish(model: torch.nn.Module) -> None:
    """Makes buffers of them again, and has any offloading go on fetching them."""
    for module in (x for x in model.modules() if isinstance(x, QuantWeights)):
        parameters = parameters_of(module)
        moved = {name: parameters.pop(name).data for name in BUFFERS & parameters.keys()}
        set_buffers(module, dict.fromkeys(BUFFERS) | buffers_of(module) | moved)
        hook = getattr(module, "_hf_hook", None)
        for each in getattr(hook, "hooks", [hook] if hook else []):
            each.offload_buffers = True


class Quantizing(ConversionOps):
    """Takes a float checkpoint's tensors, after any conversions of the model's own."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = options
        self.arrived: dict[str, dict[str, Tensor]] = {}

    def convert(
        self, tensors: Mapping[str, Any], *, model: Any, missing_keys: set[str], **_: Any
    ) -> dict[str, Tensor]:
        results: dict[str, Tensor] = {}
        for key, given in tensors.items():
            name, _dot, own = key.rpartition(".")
            module, tensor = model.get_submodule(name), given[0] if type(given) is list else given
            if tensor.shape != (shape := getattr(module, own).shape):
                raise ValueError(f"{key} is {list(tensor.shape)}; the model's is {list(shape)}")
            self.arrived.setdefault(name, {})[own] = tensor
            if len(self.arrived[name]) == len(layers.weight_names(module)):
                weights = layers.matrices(module, self.arrived.pop(name))
                layer = layers.rounded(module, weights, self._options)
                results |= _install(model, name, layer, missing_keys)
        return results


class Reading(WeightConverter):
    """Takes a quantized checkpoint's tensors. It goes by a table of keys, where others match."""

    def __init__(self, checkpoint: Saved | Published, table: Mapping[str, str]) -> None:
        super().__init__(_TARGET, _TARGET, [None])
        self._checkpoint, self._table = checkpoint, table

    @classmethod
    def of(cls, checkpoint: Saved | Published, model: Any, names: Names) -> Self:
        for name in checkpoint.keys:
            model.get_submodule(name).register_buffer(_TARGET, torch.empty(0, device="meta"))
        keys = checkpoint.keys.items()
        return cls(checkpoint, {names.renamed(key): name for name, each in keys for key in each})

    def __deepcopy__(self, _: Any) -> Self:  # the loader makes one for every key
        return type(self)(self._checkpoint, self._table)

    def rename_source_key(self, key: str) -> tuple[str, str | None]:
        return (f"{self._table[key]}.{_TARGET}", _TARGET) if key in self._table else (key, None)

    def add_tensor(self, target: str, key: str, pattern: str, tensor: Any) -> None:
        self.collected_tensors[key].append(tensor)

    def convert(self, target: str, *, model: Any, loading_info: Any, **_: Any) -> dict[str, Tensor]:
        name = target.rpartition(".")[0]
        tensors = {key: x for key, (x,) in self.materialize_tensors().items()}
        try:
            layer = self._checkpoint.build(name, model.get_submodule(name), tensors)
        except torch.OutOfMemoryError:
            raise
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"cannot load {name}: {error}") from error
        return _install(model, name, layer, loading_info.missing_keys)
