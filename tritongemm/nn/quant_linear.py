"""`QuantLinear`, a linear layer with quantized weights."""

from typing import Self

import torch

from tritongemm.core.argument_checks import dense_tensor
from tritongemm.core.dtypes import FLOAT_DTYPES
from tritongemm.core.packing import PACKED_DTYPES
from tritongemm.formats.checkpoints.awq import read_awq
from tritongemm.formats.checkpoints.gptq import read_gptq
from tritongemm.formats.checkpoints.layer import CheckpointLayer
from tritongemm.nn import conversion, dequantized_weight, nested
from tritongemm.nn.linear import check_linear
from tritongemm.nn.quant_short_path import prepare_layer
from tritongemm.nn.quant_weights import INT4, GroupSize, QuantWeights
from tritongemm.nn.quantization import multiply_quantized
from tritongemm.ops.common import autocast
from tritongemm.ops.common.short_path import short_call
from tritongemm.ops.common.tensor_info import Dtype
from tritongemm.ops.dense.api import weight_only_linear
from tritongemm.runtime.torch_internals import buffers_of

Tensor = torch.Tensor


class QuantLinear(QuantWeights):
    """A linear layer that keeps its weights quantized. A new one's are all zero.

    Args:
        weight_dtype: a packed type, `torch.int8` or a float8 type. An unsigned one has zero points.
        group_size: inputs that share a scale, a multiple of 16. None or -1 gives each output one
            scale. `"auto"` is 128 for weights only, else None. With float8 activations it is a
            multiple of 32, and as many outputs share that scale too.
        activation_dtype: what every call quantizes its input to: `torch.int8` or a signed packed
            type for integer weights, and float8 for float8. None multiplies the weights by floats.
        scale_dtype: a type that the scales keep when the layer is cast. `torch.float8_e8m0fnu`
            makes them powers of two, as in MXFP4. For square blocks it is float32 by default.
        dtype: of the bias, and by default of the scales.

    Example:
        >>> layer = tg.nn.QuantLinear(256, 8, weight_dtype=tg.int4)
        >>> layer.qweight.shape, layer.scale.shape
        (torch.Size([8, 256]), torch.Size([2, 8]))
    """

    @classmethod
    def from_linear(
        cls,
        linear: torch.nn.Linear,
        weight_dtype: Dtype = INT4,
        *,
        group_size: GroupSize = "auto",
        activation_dtype: Dtype | None = None,
        scale_dtype: torch.dtype | None = None,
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
        n, k = weight.shape
        layer = cls(
            k, n, False, weight_dtype=weight_dtype, group_size=group_size,
            activation_dtype=activation_dtype, scale_dtype=scale_dtype, device="meta",
            dtype=weight.dtype.to_real(),
        )  # fmt: skip
        layer._round([weight])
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
    def weight(self) -> Tensor:
        """For owners that read it: `dequantize()`, read-only, and not computed until it is used."""
        if torch.compiler.is_compiling():  # which drops the work if nothing uses it
            return self.dequantize()
        shape, like = (self.out_features, self.in_features), self.like_input()
        return dequantized_weight.DequantizedWeight(self.dequantize, like, shape)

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
            b = self._values(transposed=True)
            return weight_only_linear(x, b, self.scale, self.zero, self.group_size, self.bias)
        rows, weights = x.reshape(-1, self.in_features), self._values(transposed=False)
        y = multiply_quantized(
            rows, self.bias, weights, self.scale, self.activation_dtype, self.group_size
        )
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
