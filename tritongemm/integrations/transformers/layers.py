"""Which of a model's modules we can stand in for, and the layers that do."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from tritongemm.integrations.transformers.experts import fused_gate
from tritongemm.nn import Linear, QuantExperts, QuantLinear, conversion
from tritongemm.nn.quant_weights import QuantWeights
from tritongemm.runtime.torch_internals import copy_hooks

Module = torch.nn.Module
Tensor = torch.Tensor
Quantized = QuantLinear | QuantExperts


def is_linear(module: Module) -> bool:
    return type(module) in (torch.nn.Linear, Linear, Conv1D)


def is_experts(module: Module) -> bool:
    """Whether it has transformers' interface for experts, whose weights are stacked."""
    return hasattr(module, "is_transposed") and hasattr(module, "down_proj")


def obstacle(module: Module) -> str | None:
    """Why no layer of ours can take its place."""
    if is_experts(module):
        return None if fused_gate(module) else "experts with a gate or a norm that moe lacks"
    if is_linear(module):
        return None
    return "an embedding" if isinstance(module, torch.nn.Embedding) else type(module).__name__


def weight_names(module: Any) -> list[str]:
    """The parameters that a layer of ours takes in. A linear layer's bias it only shares."""
    if not is_experts(module):
        return ["weight"]
    names = ["gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"]
    return names + [f"{name}_bias" for name in names if module.has_bias]


def matrices(module: Any, tensors: Mapping[str, Tensor] | None = None) -> list[Tensor]:
    """Its weights, or these tensors in their place, as `[..., N, K]`. Any biases follow."""
    is_transposed = isinstance(module, Conv1D) or getattr(module, "is_transposed", False)
    found = {x: tensors[x] if tensors else getattr(module, x) for x in weight_names(module)}
    return [x.mT if is_transposed and "bias" not in name else x for name, x in found.items()]


def blank(module: Any, options: Mapping[str, Any]) -> Quantized:
    """A layer on meta, in the place of this module."""
    weights = matrices(module)
    shared = {**options, "device": "meta", "dtype": weights[0].dtype}
    if not is_experts(module):
        return QuantLinear(weights[0].shape[1], weights[0].shape[0], False, **shared)
    biases = dict.fromkeys(("gate_up_bias", "down_bias"), module.has_bias)
    (experts, hidden, inner), gate = weights[1].shape, fused_gate(module) or {}
    return QuantExperts(experts, hidden, inner, **biases, **gate, **shared)


def rounded(module: Any, weights: Sequence[Tensor], options: Mapping[str, Any]) -> Quantized:
    """A layer in the place of this module, from what `matrices` gives."""
    if is_experts(module):
        (gate_up, down, *biases), gate = weights, fused_gate(module) or {}
        named: dict[str, Any] = dict(zip(("gate_up_bias", "down_bias"), biases, strict=False))
        return QuantExperts.from_weights(gate_up, down, **options, **named, **gate)
    return QuantLinear._from_weight(weights[0], **options)


def put_in_place(model: Any, name: str, new: Quantized) -> None:
    old = model.get_submodule(name)
    if isinstance(new, QuantLinear):
        new.bias = old.bias
        conversion.carry_over(old, new)
    conversion.hand_over_hooks(old, new)
    model.set_submodule(name, new.train(old.training))
    for module in new.modules():
        module._is_hf_initialized = True  # type: ignore[assignment]


def as_floats(layer: QuantLinear) -> torch.nn.Linear:
    linear: Any = torch.nn.Linear(layer.in_features, layer.out_features, False, "meta")
    linear.weight, linear.bias = torch.nn.Parameter(layer.dequantize(), False), layer.bias
    copy_hooks(layer, linear)
    return linear.train(layer.training)


def as_it_was(linear: torch.nn.Linear, layer: QuantLinear) -> Module:
    """`linear`, as the kind of module that `layer` replaced, since the model saves that kind."""
    if not hasattr(layer, "nf"):
        return linear
    with torch.device("meta"):
        conv = Conv1D(linear.out_features, linear.in_features)
    conv.weight, conv.bias = torch.nn.Parameter(linear.weight.T.contiguous(), False), linear.bias
    copy_hooks(linear, conv)
    return conv.train(linear.training)


def quantized_layers(model: Module) -> dict[str, Quantized]:
    return {name: x for name, x in model.named_modules() if isinstance(x, Quantized)}


def options_of(layer: Quantized, dtype: torch.dtype) -> dict[str, Any]:
    """Those that give the same scales in a model of this dtype."""
    weights = next(x for x in layer.modules() if isinstance(x, QuantWeights))
    is_unusual = weights.scale.dtype != dtype
    return weights._options | ({"scale_dtype": weights.scale.dtype} if is_unusual else {})


def matches(name: str, pattern: str) -> bool:
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def reasons_to_leave(model: Any, skip: Sequence[str] | None) -> dict[str, str | None]:
    """For each module that we could replace, why it should stay as floats. None if it need not."""
    tied = {key.rpartition(".")[0] for pair in model.all_tied_weights_keys.items() for key in pair}
    in_float32 = model._get_dtype_plan(model.dtype)
    output = model.get_output_embeddings()

    def reason(name: str, module: Module) -> str | None:
        siblings = model.get_submodule(name.rpartition(".")[0]).children()
        if name in tied:
            return "tied to other weights"
        if module is output if skip is None else any(matches(name, each) for each in skip):
            return "the output layer" if skip is None else "in skip"
        if any(re.search(each, name) for each in in_float32):
            return "kept in float32 by the model"
        if is_linear(module) and any(
            is_experts(x) or isinstance(x, QuantExperts) for x in siblings
        ):
            return "beside experts, as their router is"
        return None

    return {name: reason(name, x) for name, x in model.named_modules() if not obstacle(x)}
