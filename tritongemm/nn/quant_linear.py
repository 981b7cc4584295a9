"""`QuantLinear`."""

from typing import Any, Literal, Self

import torch

from tritongemm.arguments import dense_tensor
from tritongemm.formats import checkpoints
from tritongemm.nn import quant_state
from tritongemm.nn.linear import check_linear
from tritongemm.nn.quantization import integer_type, multiply_quantized, quantize_weights, stored_as
from tritongemm.ops import autocast, checks, type_rules
from tritongemm.ops.dense import gemm
from tritongemm.ops.tensor_info import Dtype, Operand
from tritongemm.packing import PACKED_DTYPES, PackedDtype
from tritongemm.rounding import ceil_div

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


class QuantLinear(torch.nn.Module):
    """A linear layer that keeps its weights as integers. A new one's are all zero.

    Args:
        weight_dtype: a packed type or `torch.int8`. An unsigned one has zero points.
        group_size: inputs that share a scale, a multiple of 32. None or -1 gives each output one
            scale. `"auto"` is 128 for weights only, else None.
        activation_dtype: `torch.int8` or a signed packed type, to which every call quantizes each
            input row. None multiplies the weights by floats.
        dtype: of the scales and the bias.

    Example:
        >>> state = tg.nn.QuantLinear(256, 8, weight_dtype=tg.int4).state_dict()
        >>> state["qweight"].shape, state["scale"].shape
        (torch.Size([8, 128]), torch.Size([2, 8]))
    """

    qweight: Any  # [N, K]: a PackedTensor, or int8
    scale: Tensor  # [groups, N]
    zero: Tensor | None
    perm: Tensor | None
    bias: torch.nn.Parameter | None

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
        if dtype not in (None, *type_rules.FLOAT_DTYPES):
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
        quant_state.register_hooks(self)

    def _hold(
        self, values: Tensor, scale: Tensor, zero: Tensor | None, perm: Tensor | None
    ) -> None:
        weights: Operand = stored_as(values, self.weight_dtype)
        self.qweight = torch.nn.Buffer(weights) if isinstance(weights, Tensor) else weights
        for name, tensor in {"scale": scale, "zero": zero, "perm": perm}.items():
            self.register_buffer(name, tensor)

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
        """Rounds each weight to the nearest value. `linear` is left as it is.

        Example:
            >>> linear, x = torch.nn.Linear(64, 8, device="cuda"), torch.ones(64, device="cuda")
            >>> layer = tg.nn.QuantLinear.from_linear(linear, torch.int8)
            >>> torch.allclose(layer(x), linear(x), atol=0.02)
            True
        """
        check_linear(linear)
        weight = linear.weight.detach()
        if not weight.is_meta and not weight.isfinite().all():
            raise ValueError("linear has weights that are infinite or NaN, which no integer holds")
        types: dict[str, Any] = {"weight_dtype": weight_dtype, "activation_dtype": activation_dtype}
        n, k = weight.shape
        layer = cls(k, n, False, **types, group_size=group_size, device="meta")
        bits = integer_type(weight_dtype).bits
        layer._hold_signed(*quantize_weights(weight, bits, layer.group_size))
        if linear.bias is not None:
            layer.bias = torch.nn.Parameter(linear.bias.detach().clone(), linear.bias.requires_grad)
        return layer.train(linear.training)

    @classmethod
    def _from_checkpoint(cls, read: checkpoints.Layer, bits: int, bias: Tensor | None) -> Self:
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
        zero_format: str = "v1",
    ) -> Self:
        """A layer of a GPTQ checkpoint, from its tensors of these names.

        Args:
            bits: 2, 3, 4 or 8.
            zero_format: `"v1"` stores each zero point minus one, modulo 2^bits. `"v1_word"` takes
                those ones from the whole word, borrows included. `"v2"` stores it as it is.

        Example:
            >>> qweight = torch.full((1, 8), 0x76543210, dtype=torch.int32)
            >>> qzeros, scales = torch.zeros(1, 1, dtype=torch.int32), torch.ones(1, 8)
            >>> layer = tg.nn.QuantLinear.from_gptq(qweight, qzeros, scales).to("cuda")
            >>> layer(torch.eye(8, device="cuda"))[:, 0].tolist()
            [-1.0, 0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0]
        """
        read = checkpoints.read_gptq(qweight, qzeros, scales, g_idx, bits, zero_format)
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
        return cls._from_checkpoint(checkpoints.read_awq(qweight, qzeros, scales), 4, bias)

    def forward(self, input: Tensor) -> Tensor:
        x, _ = autocast.operands(input, None)
        dense_tensor("input", x)
        if x.dtype not in type_rules.FLOAT_DTYPES:
            raise TypeError(f"input is {x.dtype}; it must be a float type")
        if x.ndim == 0 or x.shape[-1] != self.in_features:
            raise ValueError(f"input has shape {list(x.shape)}; it must end in {self.in_features}")
        if self.perm is not None:
            x = x.index_select(-1, self.perm)
        if self.activation_dtype is not None:
            rows = x.reshape(-1, self.in_features)
            y = multiply_quantized(rows, self.bias, self.qweight, self.scale, self.activation_dtype)
            return y.view(*x.shape[:-1], self.out_features)
        return gemm(
            x if x.dtype in type_rules.HALF_DTYPES else x.bfloat16(),  # which has float32's range
            self.qweight.T,
            b_scale=self.scale,
            b_zero=self.zero,
            group_size=self.group_size,
            bias=self.bias,
            out_dtype=x.dtype,
        )

    def extra_repr(self) -> str:
        names = ("in_features", "out_features", "weight_dtype", "group_size", "activation_dtype")
        fields = {name: getattr(self, name) for name in names} | {"bias": self.bias is not None}
        return ", ".join(f"{name}={value}" for name, value in fields.items())
