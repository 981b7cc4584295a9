"""`QuantLinear`, a linear layer with quantized weights."""

from typing import Any, Self

import torch

from tritongemm.core.argument_checks import dense_tensor
from tritongemm.formats.checkpoints.awq import read_awq
from tritongemm.formats.checkpoints.gptq import read_gptq
from tritongemm.formats.quantized import QuantizedMatrix
from tritongemm.nn import conversion, dequantized_weight, nested, rounding
from tritongemm.nn.linear import check_linear
from tritongemm.nn.quant_forward import multiply
from tritongemm.nn.quant_weights import INT4, GroupSize, QuantWeights, options_of
from tritongemm.ops.common import autocast
from tritongemm.ops.common.tensor_info import Dtype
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
            makes them powers of two, as in MXFP4. `torch.float8_e4m3fn` comes with one float32
            `global_scale`, as in NVFP4. For square blocks it is float32 by default.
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
        """Quantizes the weights of `linear`, which is left as it is, and keeps any hooks.

        Example:
            >>> linear, x = torch.nn.Linear(64, 8, device="cuda"), torch.ones(64, device="cuda")
            >>> layer = tg.nn.QuantLinear.from_linear(linear, torch.int8)
            >>> torch.allclose(layer(x), linear(x), atol=0.02)
            True
        """
        check_linear(linear)
        layer = cls._from_weight(
            linear.weight, weight_dtype=weight_dtype, group_size=group_size,
            activation_dtype=activation_dtype, scale_dtype=scale_dtype,
        )  # fmt: skip
        if linear.bias is not None:
            layer.bias = torch.nn.Parameter(linear.bias.detach().clone(), linear.bias.requires_grad)
        conversion.carry_over(linear, layer)
        return layer

    @classmethod
    def _from_weight(cls, weight: Tensor, **options: Any) -> Self:
        """A layer with no bias, from floats `[N, K]`."""
        n, k = weight.shape
        layer = cls(k, n, False, **options, device="meta", dtype=weight.dtype.to_real())
        layer._hold(rounding.round_for(layer, weight.detach()))
        return layer

    @classmethod
    def _from_matrix(cls, matrix: QuantizedMatrix, dtype: torch.dtype) -> Self:
        """A layer with no bias, for the readers of checkpoints."""
        n, k = matrix.values.shape
        layer = cls(k, n, False, **options_of(matrix, dtype), device="meta", dtype=dtype)
        layer._take(matrix)
        return layer

    @classmethod
    def _from_checkpoint(cls, matrix: QuantizedMatrix, bias: Tensor | None) -> Self:
        layer = cls._from_matrix(matrix, matrix.scale.dtype)
        n, scale = layer.out_features, layer.scale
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
        matrix = read_gptq(qweight, qzeros, scales, g_idx, bits, zero_format)
        return cls._from_checkpoint(matrix, bias)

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
        return cls._from_checkpoint(read_awq(qweight, qzeros, scales), bias)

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
        form = self.weight_dtype, self.in_features, self.group_size, self.activation_dtype
        return multiply(form, autocast.cast(input), buffers_of(self), self.bias)
