"""`Linear`, a drop-in `torch.nn.Linear`."""

from typing import Any, Self

import torch

from tritongemm.nn import conversion, nested
from tritongemm.ops.common import autocast
from tritongemm.ops.dense.api import gemm
from tritongemm.ops.dense.short_path import Form, product

_WITHOUT_BIAS, _WITH_BIAS = Form(is_weight=True), Form(has_bias=True, is_weight=True)


class Linear(torch.nn.Linear):
    """`torch.nn.Linear`, with the same arguments and `state_dict`, on these kernels.

    Example:
        >>> tg.nn.Linear(4, 2, device="cuda")(torch.ones(3, 4, device="cuda")).shape
        torch.Size([3, 2])
    """

    @classmethod
    def from_linear(cls, linear: torch.nn.Linear) -> Self:
        """A layer with the hooks of `linear`. It shares the parameters, so tied weights stay tied.

        Example:
            >>> linear = torch.nn.Linear(4, 2)
            >>> tg.nn.Linear.from_linear(linear).weight is linear.weight
            True
        """
        check_linear(linear)
        if torch.nn.utils.parametrize.is_parametrized(linear):
            raise conversion.NotConvertible(
                "it is parametrized, so it has no weight to share; parametrize the new layer"
            )
        layer = cls(linear.in_features, linear.out_features, bias=False, device="meta")
        layer.weight, layer.bias = linear.weight, linear.bias
        conversion.carry_over(linear, layer)
        return layer

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if getattr(input, "is_nested", False):
            return nested.over_rows(Linear.forward, self, input)
        # Autocast shares the casts of a parameter, and not those of its views.
        (x, weight), bias = autocast.operands(input, self.weight), self.bias
        y = product(_WITHOUT_BIAS if bias is None else _WITH_BIAS, x, weight, bias)
        return gemm(x, weight.T, bias=bias) if y is None else y


def check_linear(linear: Any) -> None:
    conversion.check_plain(linear, (torch.nn.Linear.forward, Linear.forward))
