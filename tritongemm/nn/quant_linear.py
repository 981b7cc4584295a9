"""`QuantLinear`, a linear layer with integer weights."""

from typing import Any, Literal, Self

import torch

from tritongemm.core.argument_checks import dense_tensor
from tritongemm.core.dtypes import FLOAT_DTYPES
from tritongemm.core.packing import PACKED_DTYPES, PackedDtype
from tritongemm.core.rounding import ceil_div
from tritongemm.formats.checkpoints.awq import read_awq
from tritongemm.formats.checkpoints.gptq import read_gptq
from tritongemm.formats.checkpoints.layer import CheckpointLayer
from tritongemm.formats.tensor import from_content, plain
from tritongemm.nn import conversion, dequantized_weight, nested
from tritongemm.nn.linear import check_linear
from tritongemm.nn.quant_short_path import prepare_layer
from tritongemm.nn.quant_state import QuantState
from tritongemm.nn.quantization import integer_type, multiply_quantized, quantize_weights
from tritongemm.ops.common import autocast, checks, unfused
from tritongemm.ops.common.short_path import short_call
from tritongemm.ops.common.tensor_info import Dtype, Operand
from tritongemm.ops.dense.api import weight_only_linear
from tritongemm.runtime.torch_internals import buffers_of

Tensor = torch.Tensor
GroupSize = int | Literal["auto"] | None

_INT4 = PACKED_DTYPES["int4"]


def _check_types(weight_dtype: Any, activation_dtype: Any) -> None:
    given = {"weight_dtype": weight_dtype}
    given |= {} if activation_dtype is None else {"activation_dtype": activation_dtype}
    for name, dtype in given.items():
        if dtype is not torch.int8 and not isinstance(dtype, PackedDtype):
            raise TypeError(f"{name} is {dtype!r}; it must be torch.int8 or a packed type")
        kind = integer_type(dtype)
        if not kind.signed and (kind.bits == 1 or activation_dtype is not None):
            raise ValueError(f"{name} is {dtype}, which cannot be symmetric; use int{kind.bits}")


def _resolved(group_size: Any, activation_dtype: Dtype | None) -> int | None:
    if group_size == "auto":
        return 128 if activation_dtype is None else None
    if group_size in (None, -1):
        return None
    checks.check_group_size(group_size)
    if activation_dtype is not None:
        raise ValueError(f"group_size is {group_size}; with activation_dtype it must be None")
    return group_size


class QuantLinear(QuantState):
    """A linear layer that keeps its weights as integers. A new one's are all zero.

    Args:
        weight_dtype: a packed type or `torch.int8`. An unsigned one has zero points.
        group_size: inputs that share a scale, a multiple of 32. None or -1 gives each output one
            scale. `"auto"` is 128 for weights only, else None.
        activation_dtype: `torch.int8` or a signed packed type, to which every call quantizes each
            input row. None multiplies the weights by floats.
        dtype: of the scales and the bias.

    Example:
        >>> layer = tg.nn.QuantLinear(256, 8, weight_dtype=tg.int4)
        >>> layer.qweight.shape, layer.scale.shape
        (torch.Size([8, 256]), torch.Size([2, 8]))
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        weight_dtype: Dtype = _INT4,
        group_size: GroupSize = "auto",
        activation_dtype: Dtype | None = None,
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
        self.group_size = _resolved(group_size, activation_dtype)
        groups = ceil_div(in_features, self.group_size or in_features)
        scale = torch.zeros(groups, out_features, device=device, dtype=dtype)
        self.register_parameter("bias", torch.nn.Parameter(scale[0].clone()) if bias else None)
        self._hold_signed(
            scale.new_zeros((), dtype=torch.int8).expand(out_features, in_features), scale
        )

    def _hold_signed(self, values: Tensor, scale: Tensor) -> None:
        if (kind := integer_type(self.weight_dtype)).signed:
            self._hold(values, scale, None, None)
        else:
            middle = 2 ** (kind.bits - 1)
            self._hold(
                values + middle, scale, torch.full_like(scale, middle, dtype=torch.uint8), None
            )

    @classmethod
    def from_linear(
        cls,
        linear: torch.nn.Linear,
        weight_dtype: Dtype = _INT4,
        *,
        group_size: GroupSize = "auto",
        activation_dtype: Dtype | None = None,
    ) -> Self:
        """Rounds each weight to the nearest value, and keeps any hooks. `linear` is left as it is.

        Example:
            >>> linear, x = torch.nn.Linear(64, 8, device="cuda"), torch.ones(64, device="cuda")
            >>> layer = tg.nn.QuantLinear.from_linear(linear, torch.int8)
            >>> torch.allclose(layer(x), linear(x), atol=0.02)
            True
        """
        check_linear(linear)
        weight = linear.weight.detach()
        if weight.is_complex() or not (weight.is_meta or weight.isfinite().all()):
            raise conversion.NotConvertible(
                "it has weights that are complex, infinite or NaN, which no integer holds"
            )
        types: dict[str, Any] = {"weight_dtype": weight_dtype, "activation_dtype": activation_dtype}
        n, k = weight.shape
        layer = cls(k, n, False, **types, group_size=group_size, device="meta")
        bits = integer_type(weight_dtype).bits
        layer._hold_signed(*quantize_weights(weight, bits, layer.group_size))
        if linear.bias is not None:
            layer.bias = torch.nn.Parameter(linear.bias.detach().clone(), linear.bias.requires_grad)
        conversion.carry_over(linear, layer)
        return layer

    @classmethod
    def _from_checkpoint(cls, read: CheckpointLayer, bits: int, bias: Tensor | None) -> Self:
        (n, k), dtype = read.codes.shape, PACKED_DTYPES.get(f"uint{bits}", torch.int8)
        layer = cls(k, n, False, weight_dtype=dtype, group_size=read.group_size, device="meta")
        values, zero = read.codes, read.zero
        if dtype is torch.int8:  # both fall by 128
            values, zero = ((x ^ 0x80).view(torch.int8) for x in (values, zero))
        scale = read.scale.detach().clone(memory_format=torch.contiguous_format)
        layer._hold(values, scale, zero, read.perm)
        if bias is not None:
            dense_tensor("bias", bias)
            if bias.shape != (n,):
                raise ValueError(f"bias has shape {list(bias.shape)}; it must be [{n}]")
            layer.bias = torch.nn.Parameter(bias.detach().to(scale, copy=True), requires_grad=False)
        return layer

    @classmethod
    def from_gptq(
        cls,
        qweight: Tensor,
        qzeros: Tensor,
        scales: Tensor,
        g_idx: Tensor | None = None,
        bias: Tensor | None = None,
        *,
        bits: int = 4,
        zero_format: str | None = None,
    ) -> Self:
        """A layer of a GPTQ checkpoint, from its tensors of these names.

        Args:
            bits: 2, 3, 4 or 8.
            zero_format: `"v1"` stores each zero point minus one, modulo 2^bits. `"v1_word"` takes
                those ones from the whole word, borrows included. `"v2"` stores it as it is.
                `"v1_legacy3"` is GPTQModel's 3-bit format from before 7.0. The default is
                `"v1_word"`, and at 3 bits there is none.

        Example:
            >>> qweight = torch.full((1, 8), 0x76543210, dtype=torch.int32)
            >>> qzeros, scales = torch.zeros(1, 1, dtype=torch.int32), torch.ones(1, 8)
            >>> layer = tg.nn.QuantLinear.from_gptq(qweight, qzeros, scales).to("cuda")
            >>> layer(torch.eye(8, device="cuda"))[:, 0].tolist()
            [-1.0, 0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0]
        """
        read = read_gptq(qweight, qzeros, scales, g_idx, bits, zero_format)
        return cls._from_checkpoint(read, bits, bias)

    @classmethod
    def from_awq(
        cls, qweight: Tensor, qzeros: Tensor, scales: Tensor, bias: Tensor | None = None
    ) -> Self:
        """A layer of an AWQ checkpoint in its GEMM layout, from its tensors of these names.

        Example:
            >>> qweight = torch.full((1, 1), 0x76543210, dtype=torch.int32)
            >>> qzeros, scales = torch.zeros(1, 1, dtype=torch.int32), torch.ones(1, 8)
            >>> layer = tg.nn.QuantLinear.from_awq(qweight, qzeros, scales).to("cuda")
            >>> layer(torch.ones(1, device="cuda")).tolist()
            [0.0, 4.0, 1.0, 5.0, 2.0, 6.0, 3.0, 7.0]
        """
        return cls._from_checkpoint(read_awq(qweight, qzeros, scales), 4, bias)

    @property
    def qweight(self) -> Operand:
        """The integers, `[N, K]`: a view of the layer's memory. With `perm`, in that order."""
        return self._integers(transposed=False, is_private=False)

    def _integers(self, transposed: bool, is_private: bool = True) -> Operand:
        """A view that no module will hold can share this layer's `format`."""
        buffers = buffers_of(self)  # as attributes, they would slow every call
        qdata, sums = buffers["qdata"], buffers["sums"]
        if sums is None:
            return qdata.T if transposed else qdata
        dtype, form = integer_type(self.weight_dtype), buffers["format"] if is_private else None
        return from_content(qdata, sums, dtype, self.in_features, transposed, form)

    def dequantize(self) -> Tensor:
        """The weights as floats of the scales' dtype, `[N, K]`.

        Example:
            >>> linear = torch.nn.Linear(2, 1)
            >>> linear.weight.data[0] = torch.tensor([3.5, -1.1])
            >>> tg.nn.QuantLinear.from_linear(linear, tg.int4).dequantize().tolist()
            [[3.5, -1.0]]
        """
        wide, quantization = (
            unfused.widened(self.scale.dtype),
            (self.scale, self.zero, self.group_size),
        )
        weights = unfused.dequantized(plain(self.qweight).T, wide, *quantization).T.to(
            self.scale.dtype
        )
        return (weights if self.perm is None else weights[:, self.perm.argsort()]).contiguous()

    @property
    def weight(self) -> Tensor:
        """For owners that read it: `dequantize()`, read-only, and not computed until it is used."""
        if torch.compiler.is_compiling():  # which drops the work if nothing uses it
            return self.dequantize()
        shape = self.out_features, self.in_features
        return dequantized_weight.DequantizedWeight(self.dequantize, self.scale, shape)

    def forward(self, input: Tensor) -> Tensor:
        if getattr(input, "is_nested", False):
            return nested.over_rows(QuantLinear.forward, self, input)
        x, perm = autocast.cast(input), buffers_of(self)["perm"]
        if perm is None and (y := self._short_call(x)) is not None:
            return y
        dense_tensor("input", x)
        if x.dtype not in FLOAT_DTYPES:
            raise TypeError(f"input is {x.dtype}; it must be a float type")
        if x.ndim == 0 or x.shape[-1] != self.in_features:
            raise ValueError(f"input has shape {list(x.shape)}; it must end in {self.in_features}")
        if perm is not None and (y := self._short_call(x := x.index_select(-1, perm))) is not None:
            return y
        if self.activation_dtype is None:
            b = self._integers(transposed=True)
            return weight_only_linear(x, b, self.scale, self.zero, self.group_size, self.bias)
        rows, weights = x.reshape(-1, self.in_features), self._integers(transposed=False)
        y = multiply_quantized(rows, self.bias, weights, self.scale, self.activation_dtype)
        return y.view(*x.shape[:-1], self.out_features)

    def _short_call(self, x: Tensor) -> Tensor | None:
        buffers, bias = buffers_of(self), self.bias
        sums, zero = buffers["sums"], buffers["zero"]
        form = (
            self.weight_dtype,
            self.in_features,
            self.group_size,
            self.activation_dtype,
            bias is None,
            zero is None,
        )
        tensors = x, buffers["qdata"], sums, buffers["scale"], bias, zero
        return short_call(prepare_layer, form, *[each for each in tensors if each is not None])

    def extra_repr(self) -> str:
        names = ("in_features", "out_features", "weight_dtype", "group_size", "activation_dtype")
        fields = {name: getattr(self, name) for name in names} | {"bias": self.bias is not None}
        return ", ".join(f"{name}={value}" for name, value in fields.items())
