"""Checks on the arguments that are not tensors."""

import numbers
from typing import Any, NoReturn

import torch

from tritongemm.core.packing import PackedDtype
from tritongemm.core.problem import GROUP_MULTIPLE
from tritongemm.core.tile_config import TileConfig
from tritongemm.device.epilogue.activation import Activation, activation_named
from tritongemm.device.epilogue.activations import ACTIVATIONS

GATED = (None, "halves", "interleaved")
SYMBOLIC = (torch.SymInt, torch.SymFloat)


def is_number(value: Any) -> bool:
    return isinstance(value, (int, float, *SYMBOLIC, numbers.Real))


def check_integer_scalars(
    alpha: float, beta: float, names: tuple[str, str] = ("alpha", "beta")
) -> None:
    if max(abs(alpha), abs(beta)) >= 2**31:
        alpha_name, beta_name = names
        raise ValueError(
            f"{alpha_name} is {alpha} and {beta_name} is {beta}; an integer epilogue needs both "
            "within int32, so pass larger ones as floats"
        )


def check_beta(beta: Any, c: object, out: object) -> None:
    """BLAS scales its output by beta. Here that is `c`, and without one `out` would be lost."""
    if c is None and out is not None and beta != 0 and beta != 1:
        raise ValueError(
            f"beta is {beta} and there is no c, so out would be overwritten; to add beta * x to "
            "the product in place, pass c=x as well as out=x"
        )


def refuse_out_with_gradients() -> NoReturn:
    raise ValueError("out cannot record gradients; leave it out, or use torch.no_grad()")


def activation_name(activation: Any) -> str | None:
    """The name by which options and operators know it."""
    if isinstance(activation, Activation):
        return activation.name
    if activation not in (known := (None, *ACTIVATIONS)):
        raise ValueError(f"activation must be one of {known} or an Activation, got {activation!r}")
    return activation


def check_gate(activation: str | None, gated: Any) -> None:
    if gated not in GATED:
        raise ValueError(f"gated must be one of {GATED}, got {gated!r}")
    if activation and activation_named(activation).blocks == 2 and not gated:
        raise ValueError(
            f"activation {activation!r} takes (gate, up); pass gated='halves' or 'interleaved'"
        )


def check_derivative(activation: str | None) -> None:
    if activation and activation_named(activation).derivative is None:
        raise ValueError(
            f"activation {activation!r} has no derivative, and this call needs gradients; give "
            "Activation one, or use torch.no_grad()"
        )


def check_options(out_dtype: Any, precision: Any, config: Any) -> None:
    if out_dtype is not None and not isinstance(out_dtype, (torch.dtype, PackedDtype)):
        raise TypeError(f"out_dtype must be a torch.dtype or a packed type, got {out_dtype!r}")
    if precision is not None and not isinstance(precision, str):
        raise TypeError(f"precision must be a string such as 'ieee', got {precision!r}")
    if config is not None and not isinstance(config, TileConfig):
        raise TypeError(f"config must be a tritongemm.TileConfig, got {config!r}")


def check_group_size(group_size: Any, multiple: int = GROUP_MULTIPLE) -> None:
    if group_size is None:
        return
    if not isinstance(group_size, int) or isinstance(group_size, bool):
        raise TypeError(f"group_size must be an int or None, got {group_size!r}")
    if group_size <= 0 or group_size % multiple:
        raise ValueError(
            f"group_size is {group_size}; it must be a positive multiple of {multiple}"
        )
