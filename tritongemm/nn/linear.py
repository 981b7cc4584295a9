"""`Linear` and `replace_linears`."""

from collections.abc import Callable
from typing import Self, TypeVar, cast

import torch

from tritongemm.ops.dense import gemm

Model = TypeVar("Model", bound=torch.nn.Module)


def check_linear(linear: object) -> None:
    if not isinstance(linear, torch.nn.Linear):
        raise TypeError(f"linear must be a torch.nn.Linear, got {type(linear).__name__}")


class Linear(torch.nn.Linear):
    """`torch.nn.Linear`, with the same arguments and `state_dict`, on these kernels.

    Example:
        >>> tg.nn.Linear(4, 2, device="cuda")(torch.ones(3, 4, device="cuda")).shape
        torch.Size([3, 2])
    """

    @classmethod
    def from_linear(cls, linear: torch.nn.Linear) -> Self:
        """A layer that shares the parameters of `linear`, so tied weights stay tied.

        Example:
            >>> linear = torch.nn.Linear(4, 2)
            >>> tg.nn.Linear.from_linear(linear).weight is linear.weight
            True
        """
        check_linear(linear)
        layer = cls(linear.in_features, linear.out_features, bias=False, device="meta")
        layer.weight, layer.bias = linear.weight, linear.bias
        return layer.train(linear.training)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return gemm(input, self.weight.T, bias=self.bias)


def replace_linears(
    model: Model, convert: Callable[[str, torch.nn.Linear], torch.nn.Module | None]
) -> Model:
    """Puts `convert(name, linear)` in the place of each `torch.nn.Linear`, unless it gives None.

    Subclasses are skipped, since their owners may read `.weight`. A layer that stands in several
    places is converted once, under its first name.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.ReLU())
        >>> _ = tg.nn.replace_linears(model, lambda name, linear: tg.nn.Linear.from_linear(linear))
        >>> isinstance(model[0], tg.nn.Linear)
        True
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if type(model) is torch.nn.Linear:
        raise ValueError("model is itself a Linear, which nothing holds; convert it directly")
    places: dict[int, list[str]] = {}  # names alone, so that each old layer is freed in turn
    for name, module in model.named_modules(remove_duplicate=False):
        if type(module) is torch.nn.Linear:
            places.setdefault(id(module), []).append(name)
    for names in places.values():
        converted = convert(names[0], cast(torch.nn.Linear, model.get_submodule(names[0])))
        if not isinstance(converted, torch.nn.Module | None):
            kind = type(converted).__name__
            raise TypeError(f"convert gave {kind} for {names[0]}; it must give a Module or None")
        if converted is not None:
            for name in names:
                model.set_submodule(name, converted)
    return model
