"""Wrote the `format_1*` files beside it, under the release at commit 6ead86f.

They stand for what users have stored, so they are never written again. A later release could not:
it saves format 2.
"""

import copy
import pickle
from pathlib import Path

import torch

import tritongemm as tg
from tritongemm.nn import QuantLinear

HERE = Path(__file__).parent
K, N = 96, 32


def words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def gptq(bits, reordered):
    g_idx = (torch.randperm(K) if reordered else torch.arange(K)) // 32
    tensors = words(K * bits // 32, N), words(3, N * bits // 32), torch.rand(3, N).half()
    return QuantLinear.from_gptq(*tensors, g_idx, torch.randn(N), bits=bits, zero_format="v2")


def quantized(weight_dtype, dtype=torch.float16, bias=True, **options):
    linear = torch.nn.Linear(75, 3, bias, dtype=dtype)
    return QuantLinear.from_linear(linear, weight_dtype, **options)


def make_layers():
    names = [f"int{bits}" for bits in range(1, 8)] + [f"uint{bits}" for bits in range(2, 8)]
    layers = {name: quantized(getattr(tg, name), group_size=32) for name in names}
    layers |= {
        "int8": quantized(torch.int8, torch.bfloat16, bias=False, group_size=None),
        "w8a8": quantized(torch.int8, torch.float32, activation_dtype=torch.int8),
        "w4a8": quantized(tg.int4, activation_dtype=torch.int8),
        "w2a2": quantized(tg.int2, activation_dtype=tg.int2),
        "gptq3": gptq(3, False),
        "gptq4": gptq(4, True),
        "gptq8": gptq(8, True),
        "awq": QuantLinear.from_awq(words(K, 1), words(3, 1), torch.rand(3, 8).half()),
        "gptq4_in_int4": QuantLinear(K, N, group_size=32, dtype=torch.float16),
    }
    layers["gptq4_in_int4"].load_state_dict(layers["gptq4"].state_dict())
    return torch.nn.ModuleDict(layers)


def describe(layer):
    """The arguments that build a layer like it, and the float64 weights that it stands for."""
    k, packed = layer.in_features, isinstance(layer.qweight, tg.PackedTensor)
    values = (layer.qweight.unpack() if packed else layer.qweight).double()
    group = torch.arange(k) // (layer.group_size or k)
    values = (values - (0 if layer.zero is None else layer.zero[group].T)) * layer.scale[group].T
    return {
        "sizes": (k, layer.out_features, layer.bias is not None),
        "weight_dtype": str(layer.weight_dtype),
        "activation_dtype": layer.activation_dtype and str(layer.activation_dtype),
        "group_size": layer.group_size,
        "dtype": layer.scale.dtype,
        "weight": values if layer.perm is None else values[:, layer.perm.argsort()],
        "bias": None if layer.bias is None else layer.bias.detach().double(),
    }


def main():
    torch.manual_seed(0)
    model = torch.nn.Module()
    model.layers, model.linear = make_layers(), tg.nn.Linear(5, 3)
    values = {
        "matrix": torch.randint(-4, 4, (5, 40), dtype=torch.int8),
        "filters": torch.randint(16, (2, 3, 3, 9), dtype=torch.int8),
        "bits": torch.randint(2, (3, 128), dtype=torch.int8),
    }
    model.matrix = tg.pack(values["matrix"], tg.int3).T
    model.filters = tg.pack(values["filters"], tg.uint4)
    model.bits = tg.pack(values["bits"], tg.uint1)
    described = {name: describe(layer) for name, layer in model.layers.items()}
    stored = {"state": model.state_dict(), "layers": described, "values": values}
    torch.save(stored, HERE / "format_1_state.pt")
    torch.save(model, HERE / "format_1_model.pt")

    small = copy.deepcopy(model)
    small.layers = torch.nn.ModuleDict({x: model.layers[x] for x in ("int4", "w2a2", "gptq4")})
    torch.save(small, HERE / "format_1_unzipped.pt", _use_new_zipfile_serialization=False)
    (HERE / "format_1_model.pickle").write_bytes(pickle.dumps(small))


if __name__ == "__main__":
    main()
