"""A decoder in plain torch with the layer sizes of an 8B model, for the `programs` suite."""

import copy
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tritongemm.nn import Linear, QuantLinear, replace_linears

Tensor = torch.Tensor

HIDDEN, WIDE, HEAD, KEY_HEADS, LAYERS, CONTEXT = 4096, 14336, 128, 8, 4, 4096


def _linear(inputs: int, outputs: int) -> torch.nn.Linear:
    return torch.nn.Linear(inputs, outputs, bias=False)


def _heads(x: Tensor) -> Tensor:
    return x.unflatten(-1, (-1, HEAD)).transpose(1, 2)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return torch.addcmul(x * cos, x.roll(HEAD // 2, -1), sin)


class _Layer(torch.nn.Module):
    cache: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = torch.nn.RMSNorm(HIDDEN), torch.nn.RMSNorm(HIDDEN)
        self.query, self.output = _linear(HIDDEN, HIDDEN), _linear(HIDDEN, HIDDEN)
        self.key, self.value = (_linear(HIDDEN, KEY_HEADS * HEAD) for _ in range(2))
        self.gate, self.up = _linear(HIDDEN, WIDE), _linear(HIDDEN, WIDE)
        self.down = _linear(WIDE, HIDDEN)
        self.register_buffer("cache", torch.zeros(2, 1, KEY_HEADS, CONTEXT, HEAD))

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, start: int) -> Tensor:
        h, end = self.attention_norm(x), start + x.shape[1]
        query, key = (_rotated(_heads(each(h)), cos, sin) for each in (self.query, self.key))
        value = _heads(self.value(h))
        if not torch.is_grad_enabled():
            self.cache[0, :, :, start:end], self.cache[1, :, :, start:end] = key, value
            key, value = self.cache[..., :end, :]
        attended = F.scaled_dot_product_attention(
            query, key, value, is_causal=start == 0, enable_gqa=True
        )
        x = x + self.output(attended.transpose(1, 2).flatten(2))
        h = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class Decoder(torch.nn.Module):
    """It takes `[1, tokens, HIDDEN]`: a prompt, or one more token at position `start`."""

    cos: Tensor
    sin: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(_Layer() for _ in range(LAYERS))
        angles = torch.arange(CONTEXT)[:, None] * 10_000 ** (-torch.arange(0, HEAD, 2) / HEAD)
        self.register_buffer("cos", torch.cat([angles.cos(), angles.cos()], 1))
        self.register_buffer("sin", torch.cat([-angles.sin(), angles.sin()], 1))

    def forward(self, x: Tensor, start: int = 0) -> Tensor:
        cos, sin = (each[start : start + x.shape[1]] for each in (self.cos, self.sin))
        # cuDNN's attention builds a plan for each new length, which would swamp all else.
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            for layer in self.layers:
                x = layer(x, cos, sin, start)
        return x


def _converted(model: Decoder, convert: Callable[[torch.nn.Linear], torch.nn.Module]) -> Decoder:
    copied = copy.deepcopy(model)
    replace_linears(copied, lambda _, linear: convert(linear))
    return copied


def decoders(int4: bool = False) -> tuple[Decoder, Decoder]:
    """Ours and torch's, in bfloat16. They compute the same function."""
    with torch.device("cuda"):
        theirs = Decoder().bfloat16()
    if not int4:
        return _converted(theirs, Linear.from_linear), theirs
    ours = _converted(theirs, QuantLinear.from_linear)
    for name, layer in ours.named_modules():
        if isinstance(layer, QuantLinear):
            theirs.get_parameter(f"{name}.weight").data.copy_(layer.dequantize())
    return ours, theirs
