import runpy
import sys

import pytest
import torch

from tests.support import ROOT
from tritongemm.core.hardware import INTERPRETED

pytestmark = pytest.mark.sweep


@pytest.fixture(scope="module")
def networks():
    return runpy.run_path(str(ROOT / "examples" / "low_bit_networks.py"))


@pytest.mark.parametrize(("name", "size"), [("alexnet", 63), ("vgg16", 32), ("resnet18", 64)])
@torch.no_grad()
def test_each_network_gives_plain_torchs_logits(networks, name, size):
    images, layer = networks["random_images"](8, size), networks["Layer"]
    network = networks["Network"](name, images, narrow=16)
    expected = network.run(layer.plain, images)
    assert not torch.equal(expected[0], expected[1])  # the signal reaches the end
    if INTERPRETED:
        assert torch.equal(network.run(layer.packed, images[:1]), expected[:1])
    else:
        given = torch.zeros_like(images)
        graph, logits = networks["capture"](network, layer.packed, given)
        given.copy_(images)
        graph.replay()
        assert torch.equal(logits, expected)


@torch.no_grad()
def test_the_folded_layer_is_its_batch_norm(networks):
    images = networks["random_images"](4, 8)
    layer = networks["Layer"](images, 5, 3, last=True)
    normed = networks["channels_first"](layer.norm, layer.product(images))
    # A scale near 2^-15 keeps five bits.
    torch.testing.assert_close(layer.plain(images, None), normed, rtol=0, atol=4 * 2**-5)
    torch.testing.assert_close(layer.half(images.half(), None).double(), normed, rtol=0, atol=0.14)


def test_rescoring_every_row_has_full_recall(tmp_path, monkeypatch, capsys):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=384, num_hidden_layers=1, **sizes)
    transformers.BertModel(config).save_pretrained(tmp_path)
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    text = tmp_path / "text"
    text.write_text(" ".join(f"The square of {i} is just {i * i}." for i in range(63)))
    example = str(ROOT / "examples" / "search_embeddings.py")
    options = ["--model", str(tmp_path), "--text", str(text), "--queries", "3", "-k", "5"]
    monkeypatch.setattr(sys, "argv", [example, *options, "--shortlists", "5", "60"])
    runpy.run_path(example, run_name="__main__")
    heading, few, every = capsys.readouterr().out.splitlines()[-3:]
    assert heading.startswith("60 rows of 64 bits")
    assert 5 / 60 < float(few.split()[-1]) < float(every.split()[-1]) == 1
