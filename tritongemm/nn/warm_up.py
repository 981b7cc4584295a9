"""`warm_up`, which compiles and plans for a model's layers ahead of their first calls."""

from concurrent.futures import as_completed
from typing import Any, get_args

import torch
from rich.console import Console
from rich.progress import Progress

from tritongemm.autotune import keys
from tritongemm.core.argument_checks import count
from tritongemm.kernels.dispatch import precompile
from tritongemm.nn.linear import Linear
from tritongemm.nn.quant_experts import QuantExperts
from tritongemm.nn.quant_linear import QuantLinear
from tritongemm.runtime.operators import PLAIN_TYPES

Layer = Linear | QuantLinear | QuantExperts


def _floats_of(layer: Layer) -> torch.Tensor:
    """A tensor with the dtype and device that the layer's input should have."""
    if isinstance(layer, Linear):
        return layer.weight
    return (layer.down if isinstance(layer, QuantExperts) else layer).like_input()


def _kind(layer: Layer) -> tuple[Any, ...]:
    """Equal for layers that run the same kernels."""
    tensors = dict(layer.named_parameters()) | dict(layer.named_buffers())
    described = [
        (name, x.shape, x.stride(), x.dtype, x.device, x.requires_grad)
        for name, x in tensors.items()
    ]
    return type(layer), layer.extra_repr(), tuple(described)


def _run(layer: Layer, rows: int, top: int, backward: bool) -> None:
    """Calls no hook, and leaves every `grad` as it is."""
    like, routing = _floats_of(layer).detach(), []
    forward: Any = next(kind for kind in get_args(Layer) if isinstance(layer, kind)).forward
    if isinstance(layer, QuantExperts):
        x, weights = like.new_zeros(rows, layer.hidden_size), like.new_zeros(rows, top)
        routing = [weights.long(), weights]
    else:
        x = like.new_zeros(rows, layer.in_features)
    with torch.no_grad():
        forward(layer, x, *routing)
    if backward:
        # On this thread, so that a dry run covers it.
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            inputs = [each.requires_grad_() for each in (x, *routing[1:])]
            y = forward(layer, x, *routing)
            trained = [each for each in layer.parameters() if each.requires_grad]
            torch.autograd.grad(y, inputs + trained, torch.zeros_like(y), allow_unused=True)


def _distinct_layers(model: torch.nn.Module) -> list[Layer]:
    layers = {}
    for name, layer in model.named_modules():
        if isinstance(layer, Layer):
            if (weight := _floats_of(layer)).is_meta or type(weight) not in PLAIN_TYPES:
                raise ValueError(
                    f"layer {name!r} has weights that are on meta or of a tensor subclass; warm_up "
                    "needs plain tensors on their GPU"
                )
            layers[_kind(layer)] = layer
    return list(layers.values())


def warm_up(model: torch.nn.Module, tokens: int, *, backward: bool = False, top: int = 8) -> None:
    """Compiles what the model's `Linear`, `QuantLinear` and `QuantExperts` need, on all cores.

    It does not run the model. Each kind of layer multiplies zeros, which plans its calls too.
    Call it under the autocast, precision and batch invariance that the model will run with.

    Args:
        tokens: the most rows that a layer's input will have. Every count from 1 is covered.
        backward: also for the gradients.
        top: the experts that each token takes.

    Example:
        >>> tg.nn.warm_up(tg.nn.Linear(16, 16, device="cuda"), 4)
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    tokens, top = count("tokens", tokens), count("top", top)
    if not (layers := _distinct_layers(model)):
        raise ValueError(
            "model has no tritongemm.nn.Linear, QuantLinear or QuantExperts; replace_linears "
            "converts a model"
        )
    # The largest come first, since their kernels take longest to compile.
    calls = [(layer, rows) for rows in keys.row_counts(tokens)[::-1] for layer in layers]
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        compiles = set()
        for layer, rows in progress.track(calls, description="choosing tiles"):
            with precompile.collecting() as jobs:
                _run(layer, rows, top, backward)
            compiles |= {precompile.request(*job) for job in jobs}
        futures = [future for future in compiles if future]
        for _ in progress.track(as_completed(futures), len(futures), description="compiling"):
            pass
        for layer, rows in progress.track(calls, description="planning"):
            # A call that times tiles is not recorded, and one whose rows equal another of its
            # sizes has a plan of its own. A second call makes up for both.
            for each in (rows, max(1, rows - 1)):
                _run(layer, each, top, backward)
