"""The page on whole models and its example run, on small models in the place of the hub's."""

import runpy

import pytest

from tests.docs.test_manual import run_page
from tests.integrations import models
from tests.integrations.test_other_checkpoints import AWQ, UP, awq, checkpoint
from tests.support import ROOT

tokenizers = pytest.importorskip("tokenizers")
pytestmark = pytest.mark.sweep


@pytest.fixture
def folder(tmp_path):
    """It has a model under "floats", and one under "quantized"."""
    own = awq(256, 128)
    checkpoint(tmp_path, AWQ, {UP: own | {"scales": own["scales"] / 64}})
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel(
            {word: i for i, word in enumerate(["?", "the", "a", "of"])}, "?"
        )
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    for name in ("floats", "quantized"):
        models.transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(
            tmp_path / name
        )
    return tmp_path


def test_the_page(folder):
    pytest.importorskip("peft", minversion="0.22")
    names = {"Qwen/Qwen3-8B-AWQ": "quantized", "Qwen/Qwen3-8B": "floats", "qwen3-uint4": "saved"}
    made = run_page("docs/models.md", [(old, folder / new) for old, new in names.items()])
    assert [*made["published"].quantization_report.converted] == [UP]
    assert sum(x.requires_grad for x in made["tuned"].parameters()) == 2 * 7
    models.assert_same_bits(made["tuned"].unload(), made["again"])


def test_the_example_runs_a_published_checkpoint_as_it_is(folder, capsys, monkeypatch):
    options = f"--model {folder / 'quantized'} --tokens 12 --generate 2"
    monkeypatch.setattr("sys.argv", ["", *options.split()])
    runpy.run_path(str(ROOT / "examples/quantize_model.py"), run_name="__main__")
    _, row = capsys.readouterr().out.splitlines()
    name, perplexity, *_ = row.split()
    assert name == "given"
    assert 1 < float(perplexity) < 1000
