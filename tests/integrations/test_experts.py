"""Models give the same logits and gradients with our experts as with their own."""

import pytest
import torch

import tritongemm as tg
from tests.support import DEVICE, random, run_python

pytestmark = pytest.mark.sweep

SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "moe_intermediate_size": 24,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
}


@pytest.fixture
def transformers():
    found = pytest.importorskip("transformers")
    tg.integrations.transformers.register()
    return found


# gpt_oss has biases, transposed weights and its own gate.
@pytest.mark.parametrize("architecture", ["mixtral", "qwen3_moe", "gpt_oss"])
def test_logits_and_gradients(transformers, architecture, monkeypatch):
    tokens, calls = torch.randint(50, (2, 7), device=DEVICE), []

    def counted(*arguments, **options):
        calls.append(options)
        return tg.moe(*arguments, **options)

    monkeypatch.setattr("tritongemm.integrations.transformers.experts.moe", counted)

    def run(implementation):
        torch.manual_seed(1)
        config = transformers.AutoConfig.for_model(architecture, **SIZES)
        model = transformers.AutoModelForCausalLM.from_config(
            config, experts_implementation=implementation
        )
        for parameter in model.to(DEVICE).parameters():
            torch.nn.init.normal_(parameter, std=0.3)
        result = model(tokens, labels=tokens)
        assert len(calls) == (implementation == "tritongemm")
        calls.clear()
        return result.logits, torch.autograd.grad(result.loss, list(model.parameters()))

    torch.testing.assert_close(run("tritongemm"), run("eager"))


@pytest.mark.parametrize("normed", [False, True])
def test_ungated_experts_with_some_tokens_routed_elsewhere(transformers, normed):
    from transformers.integrations.moe import use_experts_implementation

    @use_experts_implementation(has_gate=False)
    class Experts(torch.nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = 3, torch.cos
            self.up_proj, self.down_proj = random(3, 6, 8), random(3, 8, 6)

        def _apply_post_expert_norm(self, rows, ids):
            return rows.tanh() + ids[:, None]

    experts = Experts(transformers.PretrainedConfig(experts_implementation="tritongemm"))
    experts.has_post_expert_norm = normed  # older releases' decorator does not take it
    x, ids, weights = random(9, 8), torch.randint(4, (9, 2), device=DEVICE), random(9, 2)
    expected = torch.zeros_like(x)
    for expert in range(3):
        rows = (x @ experts.up_proj[expert].T).cos() @ experts.down_proj[expert].T
        share = (weights * (ids == expert)).sum(1, keepdim=True)
        expected += share * (rows.tanh() + expert if normed else rows)
    torch.testing.assert_close(experts(x, ids, weights), expected)


def test_float32_states_with_bfloat16_weights(transformers):
    config = transformers.AutoConfig.for_model("mixtral", **SIZES)
    model = transformers.AutoModel.from_config(config, experts_implementation="tritongemm")
    experts = model.layers[0].mlp.experts.to(DEVICE, torch.bfloat16)
    x, ids, weights = random(5, 32), torch.randint(4, (5, 2), device=DEVICE), random(5, 2)
    got = experts(x, ids, weights)
    assert got.dtype == torch.float32
    assert torch.equal(got.bfloat16(), experts(x.bfloat16(), ids, weights))


def test_a_release_that_cannot_take_our_name(transformers, monkeypatch):
    monkeypatch.setattr("transformers.__version__", "5.6.0")
    with pytest.raises(ImportError, match=r"need transformers 5\.7"):
        tg.integrations.transformers.register()


def test_transformers_is_not_imported_until_then():
    code = "import sys, tritongemm as tg; tg.integrations.transformers.register\n"
    assert run_python("-c", code + "print('transformers' in sys.modules)").stdout == "False\n"
