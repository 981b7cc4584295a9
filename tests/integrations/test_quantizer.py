"""Quantizing while loading, saving, and loading again."""

import json
import logging

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tritongemm as tg
from tests.integrations import models
from tests.integrations.models import load, logits, small, transformers
from tests.support import DEVICE, ROOT, run_python
from tritongemm.integrations.transformers import TritonGemmConfig, from_pretrained, quantize_model
from tritongemm.nn import QuantLinear

FP8 = {"weight_dtype": "float8_e4m3fn", "activation_dtype": "float8_e4m3fn", "group_size": 128}
NVFP4 = {"weight_dtype": tg.float4, "group_size": 16, "scale_dtype": torch.float8_e4m3fn}
MXFP4 = {"weight_dtype": "float4", "group_size": 32, "scale_dtype": "float8_e8m0fnu"}


@pytest.fixture
def saved(tmp_path):
    """A quantized model, in a folder."""
    model = quantize_model(small(), TritonGemmConfig())
    model.save_pretrained(tmp_path / "saved")
    return tmp_path / "saved"


def edit(folder, change):
    tensors = {key: x.clone() for key, x in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config["quantization_config"])
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("architecture", "options", "count", "tolerance"),
    [
        ("mixtral", {}, 5, 2**-8),
        ("gpt2", {"weight_dtype": tg.int4}, 4, 2**-8),
        ("llama", {"weight_dtype": "uint3", "group_size": 64}, 7, 2**-8),
        ("llama", {"weight_dtype": "int8", "activation_dtype": "int8"}, 7, 2**-4),
        ("llama", NVFP4, 7, 2**-8),
        ("qwen3_moe", NVFP4, 5, 2**-8),
        ("qwen3_moe", FP8, 5, 2**-3),
        ("gpt_oss", MXFP4, 5, 2**-8),
    ],
    ids=str,
)
def test_quantize_save_and_load(tmp_path, architecture, options, count, tolerance):
    floats = small(architecture, tie_word_embeddings=architecture != "llama")
    floats.save_pretrained(tmp_path / "floats", max_shard_size="100KB")
    config = TritonGemmConfig(**options)
    model = load(tmp_path / "floats", quantization_config=config, device_map=DEVICE)
    assert len(model.quantization_report.converted) == count
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == (
        architecture != "llama"
    )
    models.assert_runs_its_weights(model, floats, tolerance)
    for name, matrix in models.decoded(model, floats).items():
        assert models.error(matrix.float(), floats.get_parameter(name).float()) < 0.25
    models.assert_same_bits(
        model, quantize_model(load(tmp_path / "floats", device_map=DEVICE), config)
    )

    model.save_pretrained(tmp_path / "saved", max_shard_size="20KB")
    again, info = load(tmp_path / "saved", device_map=DEVICE, output_loading_info=True)
    assert not any(info.values())
    models.assert_same_bits(model, again)
    assert torch.equal(logits(again), logits(model))
    assert again.quantization_report.bytes_after == model.get_memory_footprint()


@pytest.mark.sweep
@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize("place", ["disk", pytest.param("cpu", marks=pytest.mark.gpu)])
def test_offloading(tmp_path, place, is_quantized):
    model, config = small("mixtral", num_hidden_layers=2), TritonGemmConfig()
    model.save_pretrained(tmp_path / "floats")
    quantize_model(model, config).save_pretrained(tmp_path / "quantized")
    here = "cpu" if DEVICE == "cpu" else 0
    parts = "embed_tokens", "layers.0", "norm", "rotary_emb"
    places = {f"model.{x}": here for x in parts} | {"lm_head": here, "model.layers.1": place}
    options = {"device_map": places, "offload_folder": tmp_path / "offloaded"}
    if is_quantized:
        offloaded = load(tmp_path / "quantized", **options)
    else:
        offloaded = load(tmp_path / "floats", quantization_config=config, **options)
    got = logits(offloaded)
    assert all(x.is_meta for x in offloaded.model.layers[1].state_dict().values())
    offloaded.save_pretrained(tmp_path / "again")
    assert torch.equal(logits(load(tmp_path / "again", device_map=DEVICE)), got)
    # A GPU's search may end at another of two grids that nearly tie.
    assert models.error(got, logits(model.to(DEVICE))) <= (0 if is_quantized else 2**-4)


def test_an_automatic_device_map_counts_quantized_bytes(tmp_path):
    (floats := small(num_hidden_layers=4)).save_pretrained(tmp_path)
    half = {"cpu": floats.get_memory_footprint() // 2}
    model = load(
        tmp_path, quantization_config=TritonGemmConfig(), device_map="auto", max_memory=half
    )
    assert not any(x.is_meta for x in model.state_dict().values())


class PeakMemory(TorchDispatchMode):
    """The most bytes that the tensors which operators have made or seen take at once."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = torch.utils.weak.WeakIdKeyDictionary(), 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        for x in tree_leaves(result):
            # A file's mapped pages are not allocated.
            if torch.is_tensor(x) and not x.is_meta and x.untyped_storage().resizable():
                self.live[x.untyped_storage()] = x.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self.live.values()))
        return result


@pytest.mark.sweep
def test_loading_holds_the_quantized_model_and_one_layer(tmp_path, monkeypatch):
    monkeypatch.setattr("tritongemm.nn.rounding._AT_ONCE", {"cpu": 2**14, "meta": 2**40})
    floats = small(num_hidden_layers=8, intermediate_size=1024, dtype=torch.float32)
    floats.save_pretrained(tmp_path)
    with PeakMemory() as memory:  # the cast makes each weight a tensor of its own
        model = load(tmp_path, quantization_config=TritonGemmConfig("int8"), dtype=torch.float16)
    layer = sum(x.nbytes for x in floats.model.layers[0].parameters()) // 2
    assert 0 <= memory.peak - model.get_memory_footprint() <= layer


def test_the_report_has_every_matrix(tmp_path, caplog, monkeypatch):
    (floats := small("qwen3_moe")).save_pretrained(tmp_path)
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    with pytest.warns(UserWarning, match="'vision', which matches no module"):
        model = load(
            tmp_path, quantization_config=TritonGemmConfig(skip=["*_head", "k_proj", "vision"])
        )
    report = model.quantization_report
    assert report.left == {
        "model.embed_tokens": "an embedding",
        "model.layers.0.self_attn.k_proj": "in skip",
        "model.layers.0.mlp.gate": "Qwen3MoeTopKRouter",
        "lm_head": "in skip",
    }
    assert report.converted["model.layers.0.mlp.experts"] == "uint4 in groups of 128"
    assert report.bytes_before == floats.get_memory_footprint()
    assert report.bytes_after == model.get_memory_footprint() < report.bytes_before / 2
    assert "1 model.layers.*.self_attn.k_proj: in skip" in caplog.text


def test_another_head_on_a_saved_model(saved):
    body = from_pretrained(saved, transformers.AutoModel)
    models.assert_same_bits(body, load(saved).model)
    kind = transformers.AutoModelForSequenceClassification
    classifier = from_pretrained(saved, kind, num_labels=3, dtype=torch.bfloat16)
    assert classifier.score.weight.shape == (3, 128)
    assert classifier.model.layers[0].mlp.up_proj.weight.dtype == torch.bfloat16


@pytest.mark.parametrize("part", ["", "model.layers.0.mlp"])
def test_replace_linears_saves_a_model_that_loads(tmp_path, part):
    def convert(name, linear):
        options = {"activation_dtype": torch.int8} if "up_proj" in name else {"group_size": 32}
        return QuantLinear.from_linear(linear, **options)

    model = small(tie_word_embeddings=True, mlp_bias=True)
    tg.nn.replace_linears(model.get_submodule(part), convert)
    model.save_pretrained(tmp_path)
    again = load(tmp_path)
    again.tie_weights()
    models.assert_same_bits(model, again)
    assert str(again) == str(model)
    # The file is also still the model's plain state.
    state = load_file(tmp_path / "model.safetensors")
    assert not model.load_state_dict(state, strict=False).unexpected_keys


def test_scales_of_another_type_than_the_model_are_kept(tmp_path):
    model = small(dtype=torch.bfloat16)
    model.set_submodule(UP, QuantLinear.from_linear(small().get_submodule(UP)))
    model.save_pretrained(tmp_path)
    models.assert_same_bits(model, load(tmp_path))


def test_replace_linears_tells_of_the_layers_that_it_cannot_offer():
    with pytest.warns(UserWarning, match="left 1 layers of MixtralExperts"):
        tg.nn.replace_linears(small("mixtral"), lambda _, linear: QuantLinear.from_linear(linear))


@pytest.mark.sweep
def test_a_process_without_us_refuses_the_checkpoint(saved):
    code = f"import transformers; transformers.AutoModelForCausalLM.from_pretrained('{saved}')"
    finished = run_python("-c", code)
    assert "RuntimeError" in finished.stderr
    assert "got tritongemm" in finished.stderr


UP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.pop(f"{UP}.scale"), "(?s)cannot load .*up_proj.*scale"),
        (lambda x: x.pop(f"{UP}.zero"), "(?s)cannot load .*up_proj.*zero"),
        (lambda x: x.pop(f"{UP}.qdata"), "up_proj quantized, and the files do not"),
        (lambda x: x.update({f"{UP}.qdata": x[f"{UP}.qdata"][1:]}), "qdata has shape"),
    ],
)
def test_damaged_files_are_refused(saved, change, message):
    edit(saved, change)
    with pytest.raises(ValueError, match=message):
        load(saved)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.update(version=2), "upgrade tritongemm"),
        (lambda x: x["layers"][0]["names"].remove(UP), "the config lacks that layer"),
        (lambda x: x["layers"][0].update(group_size=64), "format says"),
        (lambda x: x.pop("layers"), "the config lacks that layer"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(saved, change, message):
    edit_config(saved, change)
    with pytest.raises(ValueError, match=message):
        load(saved)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"weight_dtype": "nf4"}, ValueError, "weight_dtype is 'nf4'"),
        ({"weight_dtype": torch.float16}, TypeError, "weight_dtype"),
        ({"group_size": 100}, ValueError, "group_size"),
        ({"skip": "lm_head"}, TypeError, "a list of names"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        TritonGemmConfig(**options)


def test_a_refused_model_is_unchanged():
    model = small()
    model.get_parameter(f"{UP}.weight").data[0, 0] = torch.nan
    with pytest.raises(ValueError, match=f"cannot convert {UP}"):
        quantize_model(model, TritonGemmConfig())
    assert not any(isinstance(module, QuantLinear) for module in model.modules())


@pytest.mark.sweep
def test_generate_with_a_static_cache(saved):
    model, prompt = load(saved, device_map=DEVICE), models.TOKENS.to(DEVICE)
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    eager = model.generate(prompt, **options)
    assert torch.equal(model.generate(prompt, **options, cache_implementation="static"), eager)
    assert DEVICE == "cpu" or hasattr(model, "_compiled_call")


@pytest.mark.gpu
@pytest.mark.parametrize("source", ["floats", "saved"])
def test_peak_memory_on_a_gpu(tmp_path, source):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 8}
    with torch.device("cuda"):
        model = small(**sizes)
    layer = sum(x.nbytes for x in model.model.layers[0].parameters())
    options = {"quantization_config": TritonGemmConfig()} if source == "floats" else {}
    (model if options else quantize_model(model, TritonGemmConfig())).save_pretrained(tmp_path)
    torch.cuda.reset_peak_memory_stats()
    loaded = load(tmp_path, device_map="cuda", **options)
    scratch = 0.3e9 if options else 0
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= layer + scratch
    assert len(loaded.quantization_report.converted) == 8 * 7


def test_a_model_that_format_1_saved():
    folder = ROOT / "tests/formats/stored/model_1"
    expected = load_file(folder / "logits.safetensors")["logits"]
    assert models.error(logits(load(folder, device_map=DEVICE)), expected) < 2**-8
