"""Small models of transformers, and comparisons of quantized ones with float ones."""

import copy

import pytest
import torch

import tritongemm as tg
from tests.support import DEVICE

transformers = pytest.importorskip("transformers", "5.17")

SIZES = {
    "vocab_size": 64,
    "hidden_size": 128,
    "intermediate_size": 256,
    "moe_intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 32,
    "num_local_experts": 2,
    "num_experts_per_tok": 2,  # all of them, so that rounding cannot change the routing
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
TOKENS = torch.arange(3, 9)[None]


def small(architecture="llama", dtype=torch.float16, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **SIZES | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    return model.eval()


def load(folder, **options):
    """With transformers' own function."""
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def logits(model, device=DEVICE):
    with torch.no_grad():
        return model(TOKENS.to(device)).logits.float().cpu()


def float_logits(model):
    model = copy.deepcopy(model).to("cpu", torch.float32)
    model.set_experts_implementation("eager")
    return logits(model, "cpu")


def error(got, expected):
    return ((got - expected).norm() / expected.norm()).item()


def decoded(model, floats):
    """Each quantized matrix, under the name and in the layout that the float model has."""
    found = {}
    for name, layer in model.named_modules():
        if isinstance(layer, tg.nn.QuantLinear):
            is_transposed = not isinstance(floats.get_submodule(name), torch.nn.Linear)
            matrices = {"weight": layer.dequantize()}
        elif isinstance(layer, tg.nn.QuantExperts):
            is_transposed = floats.get_submodule(name).is_transposed
            matrices = dict(zip(("gate_up_proj", "down_proj"), layer.dequantize(), strict=True))
        else:
            continue
        found |= {
            f"{name}.{own}": x.cpu().mT if is_transposed else x.cpu() for own, x in matrices.items()
        }
    return found


def assert_runs_its_weights(model, floats, tolerance=2**-8):
    floats = copy.deepcopy(floats)
    floats.load_state_dict(decoded(model, floats), strict=False)
    assert error(logits(model), float_logits(floats)) < tolerance


def assert_same_bits(model, other):
    state, others = model.state_dict(), other.state_dict()
    assert {name: x.dtype for name, x in state.items()} == {
        name: x.dtype for name, x in others.items()
    }
    for name, tensor in state.items():
        assert tensor.shape == others[name].shape, name
        as_bytes = (x.cpu().flatten().view(torch.uint8) for x in (tensor, others[name]))
        assert torch.equal(*as_bytes), name
