"""LoRA on quantized models."""

import copy

import pytest
import torch

from tests.integrations import models
from tests.integrations.models import error, load, logits, small
from tests.support import DEVICE
from tritongemm.integrations.transformers import TritonGemmConfig, quantize_model
from tritongemm.nn import QuantLinear

peft = pytest.importorskip("peft", minversion="0.22")
pytestmark = [pytest.mark.sweep, pytest.mark.filterwarnings("ignore:fan_in_fan_out")]
every_architecture = pytest.mark.parametrize("architecture", ["llama", "gpt2", "mixtral"])


def adapted(model, targets="all-linear", **options):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, target_modules=targets, task_type="CAUSAL_LM", **options)
    model = peft.get_peft_model(model, config)
    for name, parameter in sorted(model.named_parameters()):
        if "lora_A" in name or "lora_B" in name:
            parameter.data.copy_(torch.randn(parameter.shape) / 20)
    return model


def quantized(architecture):
    return quantize_model(small(architecture), TritonGemmConfig()).to(DEVICE)


def gradients(model, device):
    for module in model.train().modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    tokens = models.TOKENS.to(device)
    model(tokens, labels=tokens).loss.backward()
    return {name: x.grad.cpu() for name, x in model.named_parameters() if x.requires_grad}


@every_architecture
def test_gradients_with_checkpointing(architecture):
    model, floats = quantized(architecture), small(architecture)
    floats.load_state_dict(models.decoded(model, floats), strict=False)
    floats.float().set_experts_implementation("eager")
    names = [name for name, x in model.named_modules() if isinstance(x, QuantLinear)]
    names += ["gate"] * (architecture == "mixtral")  # peft counts the router as linear
    model.gradient_checkpointing_enable()
    got, expected = gradients(adapted(model), DEVICE), gradients(adapted(floats, names), "cpu")
    assert got.keys() == expected.keys()
    assert max(error(got[name], expected[name]) for name in got) < 2**-6


@pytest.mark.parametrize(
    ("architecture", "options"),
    [("gpt2", {}), ("llama", {"targets": ["q_proj", "up_proj"]}), ("llama", {"use_dora": True})],
    ids=str,
)
def test_saving_and_merging(tmp_path, architecture, options):
    (model := quantized(architecture)).save_pretrained(tmp_path / "base")
    base, untouched = logits(model), copy.deepcopy(model)
    tuned = logits(model := adapted(model, **options).eval())
    assert error(base, tuned) > 2**-4
    model.save_pretrained(tmp_path / "adapter")
    again = load(tmp_path / "base", device_map=DEVICE)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(again, tmp_path / "adapter")), tuned)

    model.merge_adapter()
    assert error(logits(model), tuned) < 2**-7
    model.unmerge_adapter()
    models.assert_same_bits(copy.deepcopy(model).unload(), untouched)

    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert error(logits(load(tmp_path / "merged", device_map=DEVICE)), tuned) < 2**-7


def test_merging_keeps_hooks():
    model, seen = quantized("gpt2"), []
    model.transformer.h[0].mlp.c_fc.register_forward_hook(lambda module, *_: seen.append(module))
    logits(merged := adapted(model).merge_and_unload())
    assert seen == [merged.transformer.h[0].mlp.c_fc]


def test_quantized_experts_are_not_left_out_in_silence():
    with pytest.warns(RuntimeWarning, match="down_proj.*no parameter was matched"):
        adapted(quantized("mixtral"), ["q_proj", "w2"])
