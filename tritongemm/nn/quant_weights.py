"""`QuantWeights`: a quantized matrix and its bias, which the quantized layers are made of."""

from typing import Any, Literal

import torch

from tritongemm.core.dtypes import FLOAT8_DTYPES, FLOAT_DTYPES
from tritongemm.core.minifloats import MINIFLOATS
from tritongemm.core.packing import FLOAT4, PACKED_DTYPES, PackedDtype
from tritongemm.core.problem import FLOAT8_GROUP_MULTIPLE
from tritongemm.core.rounding import ceil_div
from tritongemm.formats.quantized import QuantizedMatrix, as_values, from_stored, packed_type
from tritongemm.formats.tensor import plain
from tritongemm.nn.quant_state import QuantState, can_cast
from tritongemm.ops.common import checks, unfused
from tritongemm.ops.common.tensor_info import Dtype, Operand

Tensor = torch.Tensor
GroupSize = int | Literal["auto"] | None

INT4 = PACKED_DTYPES["int4"]


def _check_types(weight_dtype: Any, activation_dtype: Any) -> None:
    given = {"weight_dtype": weight_dtype}
    given |= {} if activation_dtype is None else {"activation_dtype": activation_dtype}
    for name, dtype in given.items():
        if not isinstance(dtype, PackedDtype) and dtype not in (torch.int8, *FLOAT8_DTYPES):
            raise TypeError(
                f"{name} is {dtype!r}; it must be torch.int8, torch.float8_e4m3fn, "
                "torch.float8_e5m2 or a packed type"
            )
        kind = packed_type(dtype)
        if not kind.signed and (kind.bits == 1 or activation_dtype is not None):
            raise ValueError(f"{name} is {dtype}, which cannot be symmetric; use int{kind.bits}")
    has_floats = any(dtype.is_floating_point for dtype in given.values())
    if activation_dtype and has_floats and not all(x in FLOAT8_DTYPES for x in given.values()):
        raise TypeError(
            f"weight_dtype is {weight_dtype} and activation_dtype is {activation_dtype}; both must "
            "be integers or both float8, unless activation_dtype is None"
        )


def resolved_group_size(group_size: Any, activation_dtype: Dtype | None) -> int | None:
    if group_size == "auto":
        return 128 if activation_dtype is None else None
    if group_size in (None, -1):
        return None
    checks.check_group_size(group_size)
    if activation_dtype in FLOAT8_DTYPES:
        checks.check_group_size(group_size, FLOAT8_GROUP_MULTIPLE)
    elif activation_dtype is not None:
        raise ValueError(
            f"group_size is {group_size}; with an integer activation_dtype it must be None"
        )
    return group_size


def _check_scale_dtype(scale_dtype: Any, weight_dtype: Dtype, group_size: int | None) -> None:
    is_nvfp4 = scale_dtype == torch.float8_e4m3fn and weight_dtype == FLOAT4 and group_size
    if not (is_nvfp4 or scale_dtype in (None, *FLOAT_DTYPES, torch.float8_e8m0fnu)):
        raise TypeError(
            f"scale_dtype is {scale_dtype!r}; it must be a float type of 16 bits or more, "
            "torch.float8_e8m0fnu, None or, for float4 in groups, torch.float8_e4m3fn"
        )


def options_of(matrix: QuantizedMatrix, dtype: torch.dtype) -> dict[str, Any]:
    """The arguments of a layer of `dtype` that can hold this matrix.

    Weight-only kernels are fastest with group scales of the input's type. Other scales keep theirs.
    """
    follows = matrix.group_size and not matrix.activation_dtype
    keeps = matrix.scale.dtype in MINIFLOATS or not (follows or matrix.scale.dtype == dtype)
    is_blocks = matrix.group_size and matrix.activation_dtype
    return {
        "weight_dtype": matrix.values.dtype, "group_size": matrix.group_size,
        "activation_dtype": matrix.activation_dtype,
        "scale_dtype": matrix.scale.dtype if keeps and not is_blocks else None,
    }  # fmt: skip


class QuantWeights(QuantState):
    """It takes `QuantLinear`'s arguments, and starts as zeros."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        weight_dtype: Dtype = INT4,
        group_size: GroupSize = "auto",
        activation_dtype: Dtype | None = None,
        scale_dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        _check_types(weight_dtype, activation_dtype)
        if in_features < 1 or out_features < 0:
            raise ValueError(
                f"in_features is {in_features} and out_features {out_features}; they must be at "
                "least 1 and 0"
            )
        if dtype not in (None, *FLOAT_DTYPES):
            raise TypeError(
                f"dtype is {dtype}; it must be a float type. Did you mean weight_dtype?"
            )
        self.in_features, self.out_features = in_features, out_features
        self.weight_dtype, self.activation_dtype = weight_dtype, activation_dtype
        self.group_size = resolved_group_size(group_size, activation_dtype)
        _check_scale_dtype(scale_dtype, weight_dtype, self.group_size)
        zeros = torch.zeros(out_features, device=device, dtype=dtype)
        self.register_parameter("bias", torch.nn.Parameter(zeros) if bias else None)
        # The kernel reads the scales of blocks as float32.
        if scale_dtype := scale_dtype or (torch.float32 if self.block_rows > 1 else None):
            self._own_dtype = zeros.dtype
        groups = ceil_div(in_features, self.group_size or in_features)
        scale = zeros.new_zeros(groups, ceil_div(out_features, self.block_rows), dtype=scale_dtype)
        kind = packed_type(weight_dtype)
        middle = 0 if kind.signed else 2 ** (kind.bits - 1)
        values = zeros.new_full((), middle, dtype=torch.int8).expand(out_features, in_features)
        matrix = QuantizedMatrix(as_values(values, weight_dtype), scale)
        if not kind.signed:
            matrix = matrix._replace(zero=torch.full_like(scale, middle, dtype=torch.uint8))
        if scale_dtype == torch.float8_e4m3fn:
            ones = zeros.new_ones(self._global_scales, dtype=torch.float32)
            matrix = matrix._replace(global_scale=ones)
        self._hold(matrix)

    @property
    def block_rows(self) -> int:
        """The outputs that share a scale."""
        return self.group_size if self.group_size and self.activation_dtype else 1

    @property
    def _global_scales(self) -> int:
        return 1

    @property
    def _options(self) -> dict[str, Any]:
        """The arguments that, with its sizes and dtype, make a layer like this."""
        return {
            "weight_dtype": self.weight_dtype, "group_size": self.group_size,
            "activation_dtype": self.activation_dtype,
            "scale_dtype": self.scale.dtype if self._own_dtype else None,
        }  # fmt: skip

    def _take(self, matrix: QuantizedMatrix) -> None:
        """Holds a matrix that was made elsewhere, with its own copies of the scales."""
        shape, dtype = self.scale.shape, self.scale.dtype
        for name, term in (("scales", matrix.scale), ("zero points", matrix.zero)):
            if term is not None and term.shape != shape:
                raise ValueError(
                    f"the {name} are for {list(term.shape)} groups and outputs; weights of "
                    f"{list(matrix.values.shape)} in groups of {self.group_size} need {list(shape)}"
                )
        scale, zero = (
            x if x is None else x.detach().clone(memory_format=torch.contiguous_format)
            for x in (matrix.scale, matrix.zero)
        )
        assert scale is not None
        scale = scale.to(dtype) if self._own_dtype or can_cast(scale, dtype) else scale
        self._hold(matrix._replace(scale=scale, zero=zero))

    @property
    def qweight(self) -> Operand:
        """The values, `[N, K]`: a view of the layer's memory. With `perm`, in that order."""
        return from_stored(self.qdata, self.sums, self.weight_dtype, self.in_features)

    def dequantize(self) -> Tensor:
        """The weights as floats of the layer's dtype, `[N, K]`.

        Example:
            >>> linear = torch.nn.Linear(2, 1)
            >>> linear.weight.data[0] = torch.tensor([4.0, -1.0])
            >>> tg.nn.QuantLinear.from_linear(linear, tg.int4).dequantize().tolist()
            [[4.0, -1.0]]
        """
        wide = unfused.widened(self.float_dtype)
        scale = self.scale if self.global_scale is None else self.scale.to(wide) * self.global_scale
        terms = scale, self.zero, self.group_size
        weights = unfused.dequantized(plain(self.qweight).T, wide, *terms).T.to(self.float_dtype)
        return (weights if self.perm is None else weights[:, self.perm.argsort()]).contiguous()

    def extra_repr(self) -> str:
        names = ("in_features", "out_features", "weight_dtype", "group_size", "activation_dtype")
        fields = {name: getattr(self, name) for name in names} | {"bias": self.bias is not None}
        return ", ".join(f"{name}={value}" for name, value in fields.items())
