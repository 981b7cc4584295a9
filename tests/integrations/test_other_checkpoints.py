"""Checkpoints made here from the formats' descriptions, and those that must be refused."""

import json

import pytest
import torch
from safetensors.torch import load_file

import tritongemm as tg
from tests.integrations import makers
from tests.integrations.models import small, transformers
from tritongemm.integrations.transformers import TritonGemmConfig, from_pretrained

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}
UP, LAYER = "model.layers.0.mlp.up_proj", "model.layers.0"


def words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def gptq(n, k, bits=4):
    shapes = {"qweight": (k * bits // 32, n), "qzeros": (k // 32, n * bits // 32)}
    return {x: words(*shape) for x, shape in shapes.items()} | {
        "scales": torch.rand(k // 32, n).half()
    }


def awq(n, k):
    return gptq(n, k) | {"qweight": words(k, n // 8)}


def nvfp4(n, k):
    return {
        "weight": torch.full((n, k // 2), 0x9F, dtype=torch.uint8),  # -6, and then -0.5
        "weight_scale": torch.full((n, k // 16), 2.0).to(torch.float8_e4m3fn),
        "weight_scale_2": torch.tensor(0.25),
        "input_scale": torch.tensor(3.0),
    }


def checkpoint(folder, scheme, layers, architecture="llama"):
    """`layers` has the tensors that take the place of each one's weight."""
    small(architecture).save_pretrained(folder / "floats")
    tensors = load_file(folder / "floats/model.safetensors")
    for name, own in layers.items():
        tensors.pop(f"{name}.weight", None)
        tensors |= {f"{name}.{field}": x for field, x in own.items()}
    return makers.write(folder, tensors, scheme)


@pytest.mark.parametrize(
    ("changes", "zero_format"),
    [
        ({}, "v1_word"),
        ({"checkpoint_format": "gptq_v2"}, "v2"),
        ({"bits": 3}, "v1"),
        ({"bits": 3, "meta": {"quantizer": ["gptqmodel:7.0.1"]}}, "v1"),
        ({"bits": 3, "meta": {"quantizer": ["optimum:1.24.0", "gptqmodel:4.2.5"]}}, "v1_legacy3"),
    ],
)
def test_the_config_decides_the_zero_format(tmp_path, changes, zero_format):
    own = gptq(256, 128, bits := (GPTQ | changes)["bits"])
    layer = from_pretrained(checkpoint(tmp_path, GPTQ | changes, {UP: own})).get_submodule(UP)
    expected = tg.nn.QuantLinear.from_gptq(**own, bits=bits, zero_format=zero_format)
    assert torch.equal(layer.dequantize(), expected.dequantize())


def test_gptq_in_the_place_of_conv1d(tmp_path):
    own, name = gptq(384, 128), "transformer.h.0.attn.c_attn"
    layer = from_pretrained(checkpoint(tmp_path, GPTQ, {name: own}, "gpt2")).get_submodule(name)
    assert torch.equal(layer.dequantize(), tg.nn.QuantLinear.from_gptq(**own).dequantize())
    assert torch.equal(layer.bias, small("gpt2").get_submodule(name).bias)


def experts(make, count=2):
    shapes = {"w1": (256, 128), "w3": (256, 128), "w2": (128, 256)}
    prefix = f"{LAYER}.block_sparse_moe.experts"
    return {f"{prefix}.{i}.{x}": make(*shape) for i in range(count) for x, shape in shapes.items()}


def test_awq_experts_keep_their_order(tmp_path):
    layers = experts(awq)
    model = from_pretrained(checkpoint(tmp_path, AWQ, layers, "mixtral"))
    each = [tg.nn.QuantLinear.from_awq(**own).dequantize() for own in layers.values()]
    gate_up, down = model.get_submodule(f"{LAYER}.mlp.experts").dequantize()
    assert torch.equal(gate_up, torch.stack([torch.cat(each[:2]), torch.cat(each[3:5])]))
    assert torch.equal(down, torch.stack(each[2::3]))


def test_modelopt_with_its_config_in_a_file_of_its_own(tmp_path):
    folder = checkpoint(tmp_path, None, {UP: nvfp4(256, 128)})
    scheme = {"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}}
    (folder / "hf_quant_config.json").write_text(json.dumps(scheme))
    model = from_pretrained(folder)
    assert model.get_submodule(UP).dequantize()[5, :2].tolist() == [-3, -0.25]
    assert (
        model.quantization_report.left[f"{LAYER}.mlp.down_proj"]
        == "not quantized in the checkpoint"
    )


def test_layers_that_the_model_lacks_are_passed_over(tmp_path):
    extra = {UP: gptq(256, 128), "model.layers.1.mlp.up_proj": gptq(256, 128)}
    assert [*from_pretrained(checkpoint(tmp_path, GPTQ, extra)).quantization_report.converted] == [
        UP
    ]


def compressed(layout="pack-quantized", inputs=None, **weights):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128} | weights
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"0": group}}


@pytest.mark.parametrize(
    ("scheme", "name"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        (GPTQ | {"checkpoint_format": "gptq_p"}, "gptq_p"),
        (GPTQ | {"is_marlin_format": True}, "marlin"),
        (GPTQ | {"dynamic": {".*": {"bits": 5}}}, "bits=5"),
        (GPTQ | {"group_size": 8}, "group_size=8"),
        (AWQ | {"version": "gemv"}, "gemv"),
        ({"quant_method": "fp8", "weight_block_size": [1, 32]}, "weight_block_size"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        (compressed("marlin-24"), "marlin-24"),
        (compressed(inputs={"num_bits": 8, "type": "int"}), "W4 int, A8 int"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_scheme_that_we_lack_is_refused_with_no_weights_there(tmp_path, scheme, name):
    transformers.LlamaConfig(quantization_config=scheme).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"{name}.*does not run"):
        from_pretrained(tmp_path)


def test_a_config_that_lacks_a_field(tmp_path):
    scheme = {name: x for name, x in compressed().items() if name != "format"}
    transformers.LlamaConfig(quantization_config=scheme).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="config has no 'format'"):
        from_pretrained(tmp_path)


FLOAT8_ALONE = {"weight": torch.ones(128, 256).to(torch.float8_e4m3fn)}


@pytest.mark.parametrize(
    ("scheme", "layers", "message"),
    [
        (GPTQ, {}, "no layer has such tensors"),
        (GPTQ, {UP: gptq(128, 128)}, r"holds \[128, 128\] weights"),
        (GPTQ, {UP: gptq(256, 128) | {"smoothing": torch.ones(1)}}, "smoothing is for"),
        (GPTQ | {"desc_act": True}, {UP: gptq(256, 128)}, "has no g_idx"),
        (GPTQ, {"model.embed_tokens": gptq(64, 128)}, "an embedding"),
        (GPTQ, {UP: gptq(256, 128), f"{LAYER}.mlp.down_proj": FLOAT8_ALONE}, "has no scales"),
        (AWQ, {f"{LAYER}.mlp.act_fn": {"scales": torch.ones(256)}}, "not one linear layer"),
        (GPTQ | {"desc_act": True}, experts(gptq), "act-order"),
        (GPTQ, experts(gptq, 1), "expert 1"),
        (GPTQ, {f"{LAYER}.mlp.experts.0.linear_v": gptq(256, 128)}, "linear_v is quantized"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_tensors_that_we_cannot_place_are_refused(tmp_path, scheme, layers, message):
    architecture = "mixtral" if "experts" in str([*layers]) else "llama"
    with pytest.raises(ValueError, match=message):
        from_pretrained(checkpoint(tmp_path, scheme, layers, architecture))


def test_other_quantizers_stay_as_they_were(tmp_path):
    from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

    folder = checkpoint(tmp_path, GPTQ, {UP: gptq(256, 128)})
    config = transformers.AutoConfig.from_pretrained(folder)
    from_pretrained(folder, config=config)
    assert config.quantization_config == GPTQ
    ours = [name for name, x in AUTO_QUANTIZER_MAPPING.items() if "tritongemm" in x.__module__]
    assert ours == ["tritongemm"]
    with pytest.raises(ValueError, match="quantized already"):
        from_pretrained(folder, quantization_config=TritonGemmConfig())
