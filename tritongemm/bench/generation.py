"""transformers' `generate`, on random weights of an 8B model's sizes, in 4 and in 16 bits."""

import copy
import functools
import gc
from typing import Any

import torch

from tritongemm.bench import decoder
from tritongemm.bench.programs import Program
from tritongemm.integrations import transformers as ours
from tritongemm.nn import QuantLinear

LAYERS, VOCABULARY, PROMPT = 32, 128_256, 32


def _models(weight_dtype: str) -> tuple[Any, Any]:
    """The quantized one and the bfloat16 one. They compute the same function."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        vocab_size=VOCABULARY, hidden_size=decoder.HIDDEN, intermediate_size=decoder.WIDE,
        num_hidden_layers=LAYERS, num_attention_heads=decoder.HIDDEN // decoder.HEAD,
        num_key_value_heads=decoder.KEY_HEADS, eos_token_id=None, pad_token_id=0,
    )  # fmt: skip
    with torch.device("cuda"):
        floats = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    quantized = ours.quantize_model(copy.deepcopy(floats), ours.TritonGemmConfig(weight_dtype))
    for name, layer in quantized.named_modules():
        if isinstance(layer, QuantLinear):
            floats.get_parameter(f"{name}.weight").data.copy_(layer.dequantize())
    return quantized, floats


def generating(weight_dtype: str, tokens: int, compiled: bool) -> Program:
    """With a static cache, `generate` compiles the model's steps into CUDA graphs."""
    prompt = torch.randint(1, VOCABULARY, (1, PROMPT), device="cuda")
    cache = {"cache_implementation": "static"} if compiled else {}

    def generate(model: Any, **options: Any) -> Any:
        return model.generate(prompt, max_new_tokens=tokens, do_sample=False, **cache, **options)

    def last_logits(model: Any) -> torch.Tensor:
        """With random weights the likeliest tokens nearly tie, so both sides are given theirs."""
        given = {"sequence_bias": [[[1], 1e4]], "return_dict_in_generate": True}
        return generate(model, **given, output_logits=True).logits[-1]

    # An earlier case's graphs hold its models, and a compiled model refers to itself.
    torch.compiler.reset()
    gc.collect()
    quantized, floats = _models(weight_dtype)
    return Program(
        functools.partial(generate, quantized), functools.partial(generate, floats), tokens, 2**-4,
        most_rounds=8 if compiled else 1000,  # only the host's time varies much
        checked=(lambda: last_logits(quantized), lambda: last_logits(floats)),
    )  # fmt: skip
