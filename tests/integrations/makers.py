"""Has a format's own package write a small checkpoint, and decode it again.

Each function takes a folder with a float model in "floats". It writes "quantized", and gives that
package's decoded weights by their keys, and its logits. `python makers.py NAME FOLDER OPTIONS`
saves those, in a process of its own, since some of these packages patch transformers.
"""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.integrations.models import TOKENS, load, transformers

_LINEAR = re.compile(r".*(_proj|\.w[123])\.weight")


def _logits(model):
    with torch.no_grad():
        return model(TOKENS).logits.float()


def write(folder, tensors, scheme):
    """The float model's config with this scheme, beside these tensors."""
    (target := folder / "quantized").mkdir(exist_ok=True)
    config = json.loads((folder / "floats/config.json").read_text())
    (target / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))
    tensors = {key: x.contiguous().clone() for key, x in tensors.items()}
    save_file(tensors, target / "model.safetensors", {"format": "pt"})
    return target


def gptqmodel(folder, **options):
    from tokenizers import Tokenizer, models

    os.cpu_count = lambda: 4  # its pool of threads refuses fewer
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    words = Tokenizer(models.WordLevel({str(i): i for i in range(64)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0")
    tokenizer.save_pretrained(folder / "floats")
    config = QuantizeConfig(**options, device="cpu", offload_to_disk=False)
    model = GPTQModel.load(str(folder / "floats"), config, dtype=torch.float16)
    samples = torch.randint(3, 64, (8, 1, 64))
    model.quantize([{"input_ids": x, "attention_mask": torch.ones_like(x)} for x in samples])
    model.save(str(folder / "quantized"))
    backend = BACKEND.TORCH_AWQ if options.get("quant_method") == "awq" else BACKEND.TORCH
    on_cpu = {"device": "cpu", "backend": backend, "dtype": torch.float16}
    model = GPTQModel.load(str(folder / "quantized"), **on_cpu).model
    weights = {}
    for name, layer in model.named_modules():
        if hasattr(layer, "qweight"):
            layer.bias, bias = None, layer.bias
            weights[f"{name}.weight"] = layer(torch.eye(layer.in_features).half()).T
            layer.bias = bias
    return weights, _logits(model)


def modelopt(folder):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model = load(folder / "floats")
    mtq.quantize(model, mtq.NVFP4_DEFAULT_CFG, _logits)
    export_hf_checkpoint(model, export_dir=folder / "quantized")
    tensors, weights = load_file(folder / "quantized/model.safetensors"), {}
    for key in (key for key in tensors if f"{key}_scale_2" in tensors):
        shape = torch.Size([tensors[key].shape[0], 2 * tensors[key].shape[1]])
        scales = {"scale": tensors[f"{key}_scale"], "double_scale": tensors[f"{key}_scale_2"]}
        packed = NVFP4QTensor(shape, torch.float16, tensors[key])
        weights[key] = packed.dequantize(**scales, block_sizes={-1: 16})
    return weights, None  # its layers run only on a GPU


def _linear_layers(tensors):
    """A tree of layers with the checkpoint's names, so that each expert has layers of its own."""
    root = torch.nn.Module()
    for key in filter(_LINEAR.fullmatch, tensors):
        owner, (*path, name, _) = root, key.split(".")
        for part in path:
            if not hasattr(owner, part):
                owner.add_module(part, torch.nn.Module())
            owner = getattr(owner, part)
        owner.add_module(name, layer := torch.nn.Linear(*tensors[key].T.shape, False))
        layer.weight.data = tensors[key]
    return root


def _calibrate(layer):
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme, weight, second = layer.quantization_scheme, layer.weight.detach(), None
    args, (n, k) = scheme.weights, weight.shape
    if hasattr(layer, "weight_global_scale"):
        second = layer.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    rows, groups = (1, 1, *layer.weight_scale.shape)[-2:]
    blocks = weight.view(rows, n // rows, groups, k // groups)
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, second)
    layer.weight_scale.data = scale.to(layer.weight_scale).view_as(layer.weight_scale)
    if hasattr(layer, "weight_zero_point"):
        layer.weight_zero_point.data = zero.view_as(layer.weight_zero_point)
    if hasattr(layer, "input_scale"):
        limits = torch.tensor([[-40.0], [40.0]]) / (1 if n < k else 5)
        layer.input_scale.data.copy_(calculate_qparams(*limits, scheme.input_activations)[0])
    if hasattr(layer, "input_global_scale"):
        layer.input_global_scale.data.fill_(64)


def compressed_tensors(folder, groups, runs=True):
    """`groups` has the targets of each preset scheme."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    tensors = load_file(folder / "floats/model.safetensors")
    tree = _linear_layers(tensors)
    apply_quantization_config(tree, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for layer in (x for x in tree.modules() if hasattr(x, "quantization_scheme")):
        _calibrate(layer)
    compressor = ModelCompressor.from_pretrained_model(tree)
    compressor.quantization_config.ignore.append("lm_head")
    compressor.compress_model(tree)
    others = {key: x for key, x in tensors.items() if not _LINEAR.fullmatch(key)}
    compressor.update_config(target := write(folder, others | tree.state_dict(), None))
    compressor.decompress_model(tree)
    weights = {key: x for key, x in tree.state_dict().items() if _LINEAR.fullmatch(key)}
    dtype = next(iter(weights.values())).dtype  # it decodes NVFP4 to bfloat16
    return weights, _logits(load(target, dtype=dtype)) if runs else None


def fp8(folder, **options):
    """transformers maintains this format. Its layers run only on a GPU."""
    from types import SimpleNamespace

    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = transformers.FineGrainedFP8Config(**options)
    quantize = Fp8Quantize(SimpleNamespace(quantization_config=config))
    tensors = load_file(folder / "floats/model.safetensors")
    tensors |= quantize.convert({key: x for key, x in tensors.items() if _LINEAR.fullmatch(key)})
    return _dequantized(write(folder, tensors, config.to_dict()), type(config))


def mxfp4(folder):
    """Random codes, which transformers decodes as it does gpt-oss's."""
    tensors = load_file(folder / "floats/model.safetensors")
    for key in [key for key in tensors if key.endswith("_proj")]:
        experts, k, n = tensors.pop(key).shape
        tensors[f"{key}_blocks"] = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
        tensors[f"{key}_scales"] = torch.randint(119, 124, (experts, n, k // 32), dtype=torch.uint8)
    floats = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    target = write(folder, tensors, {"quant_method": "mxfp4", "modules_to_not_convert": floats})
    return _dequantized(target, transformers.Mxfp4Config)


def _dequantized(target, kind):
    model = load(target, quantization_config=kind(dequantize=True), dtype=torch.float16)
    model._weight_conversions = None  # or older releases would quantize it again
    model.to(torch.float16).save_pretrained(target / "decoded")
    weights = load_file(target / "decoded/model.safetensors")
    shutil.rmtree(target / "decoded")
    return weights, None


if __name__ == "__main__":
    torch.manual_seed(0)
    name, folder, options = sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3])
    os.chdir(folder)  # GPTQModel writes its logs where it runs
    torch.save(globals()[name](folder, **options), folder / "expected.pt")
