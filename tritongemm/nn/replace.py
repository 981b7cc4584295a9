"""`replace_linears`, which converts a whole model."""

import warnings
from collections.abc import Callable
from typing import TypeVar, cast

import torch

from tritongemm.nn import conversion
from tritongemm.nn.linear import Linear

Model = TypeVar("Model", bound=torch.nn.Module)
Convert = Callable[[str, torch.nn.Linear], torch.nn.Module | None]

_CONVERTIBLE = (torch.nn.Linear, Linear)

# Each is given a model that `replace_linears` has changed. Integrations add to them.
observers: list[Callable[[torch.nn.Module], None]] = []


def _converted(convert: Convert, name: str, linear: torch.nn.Linear) -> torch.nn.Module | None:
    try:
        new = convert(name, linear)
        if isinstance(new, torch.nn.Module):
            conversion.check_replacement(linear, new)
    except conversion.NotConvertible as error:
        raise ValueError(
            f"cannot convert {name}: {error}. Or let convert give None for it. The model is "
            "unchanged"
        ) from None
    if not isinstance(new, torch.nn.Module | None):
        kind = type(new).__name__
        raise TypeError(f"convert gave {kind} for {name}; it must give a Module or None")
    return None if new is linear else new


def _warn_of_nothing(model: torch.nn.Module, offered: int) -> None:
    kinds = {type(x).__name__ for x in model.modules() if isinstance(x, torch.nn.Linear)}
    reason = "the model has no torch.nn.Linear"
    if offered:
        reason = "convert kept every layer"
    elif kinds:
        reason = f"it skips subclasses of torch.nn.Linear, here {', '.join(sorted(kinds))}"
    warnings.warn(f"replace_linears converted nothing: {reason}", stacklevel=3)


def replace_linears(model: Model, convert: Convert) -> Model:
    """Puts `convert(name, linear)` in the place of each linear layer, unless it gives None.

    It takes `torch.nn.Linear` and our `Linear`, and skips other subclasses. A layer that stands in
    several places is converted once, under its first name. Hooks move to the new layer. If any
    layer cannot be converted, the model is left unchanged.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.ReLU())
        >>> _ = tg.nn.replace_linears(model, lambda name, linear: tg.nn.Linear.from_linear(linear))
        >>> isinstance(model[0], tg.nn.Linear)
        True
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if type(model) in _CONVERTIBLE:
        raise ValueError("model is itself a Linear, which nothing holds; convert it directly")
    places: dict[torch.nn.Linear, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if type(module) in _CONVERTIBLE:
            places.setdefault(cast(torch.nn.Linear, module), []).append(name)
    results = {old: _converted(convert, names[0], old) for old, names in places.items()}
    replacements = {old: new for old, new in results.items() if new is not None}
    if not replacements:
        _warn_of_nothing(model, len(places))
    for old, new in replacements.items():
        conversion.hand_over_hooks(old, new)
        for name in places[old]:
            owner = model.get_submodule(name.rpartition(".")[0])
            if isinstance(owner, torch.nn.TransformerEncoderLayer):
                # This flag only admits torch's fused layer, which would never call the new one.
                owner.activation_relu_or_gelu = 0
            model.set_submodule(name, new)
    for observe in observers if replacements else ():
        observe(model)
    return model
