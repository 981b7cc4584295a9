"""`QuantWeights`: a quantized matrix and its bias, which the quantized layers are made of."""

from collections.abc import Iterable
from typing import Any, Literal

import torch

from tritongemm.core.dtypes import FLOAT8_DTYPES, FLOAT_DTYPES
from tritongemm.core.packing import PACKED_DTYPES, PackedDtype
from tritongemm.core.problem import FLOAT8_GROUP_MULTIPLE
from tritongemm.core.rounding import ceil_div
from tritongemm.formats.tensor import from_content, plain
from tritongemm.nn.conversion import NotConvertible
from tritongemm.nn.quant_state import QuantState
from tritongemm.nn.quantization import packed_type, quantize_weights
from tritongemm.ops.common import checks, unfused
from tritongemm.ops.common.tensor_info import Dtype, Operand
from tritongemm.runtime.torch_internals import buffers_of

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


def _finite(weight: Tensor) -> Tensor:
    if weight.is_complex() or not (weight.is_meta or weight.isfinite().all()):
        raise NotConvertible(
            "it has weights that are complex, infinite or NaN, which no scale fits"
        )
    return weight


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
        if scale_dtype not in (None, *FLOAT_DTYPES, torch.float8_e8m0fnu):
            raise TypeError(
                f"scale_dtype is {scale_dtype!r}; it must be a float type of 16 bits or more, "
                "torch.float8_e8m0fnu or None"
            )
        self.in_features, self.out_features = in_features, out_features
        self.weight_dtype, self.activation_dtype = weight_dtype, activation_dtype
        self.group_size = resolved_group_size(group_size, activation_dtype)
        zeros = torch.zeros(out_features, device=device, dtype=dtype)
        self.register_parameter("bias", torch.nn.Parameter(zeros) if bias else None)
        # The kernel reads the scales of blocks as float32.
        if scale_dtype := scale_dtype or (torch.float32 if self.block_rows > 1 else None):
            self._own_dtype = zeros.dtype
        groups = ceil_div(in_features, self.group_size or in_features)
        scale = zeros.new_zeros(groups, ceil_div(out_features, self.block_rows), dtype=scale_dtype)
        values = zeros.new_zeros((), dtype=torch.int8).expand(out_features, in_features)
        self._hold_signed(values, scale)

    @property
    def block_rows(self) -> int:
        """The outputs that share a scale."""
        return self.group_size if self.group_size and self.activation_dtype else 1

    def _hold_signed(self, values: Tensor, scale: Tensor) -> None:
        if (kind := packed_type(self.weight_dtype)).signed:
            self._hold(values, scale, None, None)
        else:
            middle = 2 ** (kind.bits - 1)
            self._hold(
                values + middle, scale, torch.full_like(scale, middle, dtype=torch.uint8), None
            )

    def _round(self, pieces: Iterable[Tensor]) -> None:
        """Takes the nearest values to these runs of rows of floats, on their device."""
        form = self.weight_dtype, self.group_size, self.block_rows, self.scale.dtype
        rounded = [quantize_weights(_finite(piece), *form) for piece in pieces]
        values, scales = zip(*rounded, strict=True)
        self._hold_signed(torch.cat(values), torch.cat(scales, 1))

    @property
    def qweight(self) -> Operand:
        """The values, `[N, K]`: a view of the layer's memory. With `perm`, in that order."""
        return self._values(transposed=False, is_private=False)

    def _values(self, transposed: bool, is_private: bool = True) -> Operand:
        """A view that no module will hold can share this layer's `format`."""
        buffers, dtype = buffers_of(self), self.weight_dtype  # attributes would slow every call
        qdata, sums = buffers["qdata"], buffers["sums"]
        if isinstance(dtype, PackedDtype):
            form = buffers["format"] if is_private else None
            return from_content(qdata, sums, dtype, self.in_features, transposed, form)
        values = qdata if dtype is torch.int8 else qdata.view(dtype)
        return values.T if transposed else values

    def dequantize(self) -> Tensor:
        """The weights as floats of the layer's dtype, `[N, K]`.

        Example:
            >>> linear = torch.nn.Linear(2, 1)
            >>> linear.weight.data[0] = torch.tensor([3.5, -1.1])
            >>> tg.nn.QuantLinear.from_linear(linear, tg.int4).dequantize().tolist()
            [[3.5, -1.0]]
        """
        wide, terms = unfused.widened(self.float_dtype), (self.scale, self.zero, self.group_size)
        weights = unfused.dequantized(plain(self.qweight).T, wide, *terms).T.to(self.float_dtype)
        return (weights if self.perm is None else weights[:, self.perm.argsort()]).contiguous()

    def extra_repr(self) -> str:
        names = ("in_features", "out_features", "weight_dtype", "group_size", "activation_dtype")
        fields = {name: getattr(self, name) for name in names} | {"bias": self.bias is not None}
        return ", ".join(f"{name}={value}" for name, value in fields.items())
