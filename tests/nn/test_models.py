"""Whole language models, converted."""

import copy
import runpy
import sys
from pydoc_data.topics import topics

import pytest
import torch

import tritongemm as tg
from tests.support import DEVICE, ROOT
from tritongemm.integrations.transformers import quantize_model

pytestmark = pytest.mark.sweep

EXAMPLE = str(ROOT / "examples" / "quantize_model.py")
PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def test_the_example_on_a_tiny_model(transformers, tmp_path, monkeypatch, capsys):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=384, num_hidden_layers=1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    options = ["--model", str(tmp_path), "--tokens", "16", "--generate", "1"]
    monkeypatch.setattr(sys, "argv", [EXAMPLE, *options, "--schemes", "w8a8", "w4"])
    runpy.run_path(EXAMPLE, run_name="__main__")
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[-3:]]
    names, scores, sizes = zip(*(row[:3] for row in rows), strict=True)
    assert names == ("given", "w8a8", "w4")
    assert float(scores[1]) == pytest.approx(float(scores[0]), rel=0.01)
    assert sizes == ("0.50", "0.35", "0.27")


@pytest.mark.gpu  # the interpreter takes minutes
@torch.no_grad()
def test_a_pretrained_model(transformers):
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED)
    except OSError:
        pytest.skip(f"cannot download {PRETRAINED}")
    tokens = tokenizer(topics["execmodel"], return_tensors="pt").input_ids[:, :256].to(DEVICE)
    ours = copy.deepcopy(model.to(DEVICE))
    tg.nn.replace_linears(ours, lambda _, linear: tg.nn.Linear.from_linear(linear))
    torch.testing.assert_close(ours(tokens).logits, model(tokens).logits, rtol=0, atol=1e-3)

    example, model = runpy.run_path(EXAMPLE), model.half()
    floats = example["perplexity"](model, tokens)
    for scheme, within in (("w8", 0.01), ("w4", 0.25)):
        ours = quantize_model(copy.deepcopy(model).cpu(), example["SCHEMES"][scheme]).to(DEVICE)
        assert example["perplexity"](ours, tokens) == pytest.approx(floats, rel=within)
