"""Quantizes a pretrained language model, and shows what that costs and saves."""

import argparse
import copy
import os
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tritongemm as tg

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WINDOW = 1024
SCHEMES = {
    "w8": {"weight_dtype": torch.int8},
    "w4": {"weight_dtype": tg.int4},
    "w8a8": {"weight_dtype": torch.int8, "activation_dtype": torch.int8},
    "w4a8": {"weight_dtype": tg.int4, "activation_dtype": torch.int8},
}


def quantized(model: torch.nn.Module, scheme: str) -> torch.nn.Module:
    def convert(name: str, linear: torch.nn.Linear) -> torch.nn.Module | None:
        if name == "lm_head":  # it is sensitive, and often shares the embedding's weights
            return None
        return tg.nn.QuantLinear.from_linear(linear, **SCHEMES[scheme])

    return tg.nn.replace_linears(copy.deepcopy(model), convert)


def perplexity(model: torch.nn.Module, tokens: torch.Tensor) -> float:
    windows = [each for each in tokens.split(WINDOW, 1) if each.shape[1] > 1]
    losses = [model(each, labels=each).loss * (each.shape[1] - 1) for each in windows]
    return (sum(losses) / sum(each.shape[1] - 1 for each in windows)).exp().item()


def weight_bytes(model: torch.nn.Module) -> int:
    return sum(each.nbytes for each in (*model.parameters(), *model.buffers()))


def tokens_per_second(model: torch.nn.Module, prompt: torch.Tensor, count: int) -> float:
    def seconds() -> float:
        start = time.perf_counter()
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        model.generate(prompt, attention_mask=torch.ones_like(prompt), **lengths).cpu()
        return time.perf_counter() - start

    seconds()  # compiles and tunes
    return count / seconds()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--schemes", nargs="+", choices=SCHEMES, default=list(SCHEMES))
    add("--text", type=Path, help="to score; by default a chapter of Python's reference")
    add("--tokens", type=int, default=4096, help="of the text, at most")
    add("--generate", type=int, default=64, help="tokens to time")
    arguments = parser.parse_args()
    os.environ["TRITONGEMM_BACKGROUND_COMPILE"] = "0"  # so that the best kernels are timed

    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float16).to(DEVICE)
    text = arguments.text.read_text() if arguments.text else topics["execmodel"]
    tokens = AutoTokenizer.from_pretrained(arguments.model)(text, return_tensors="pt").input_ids
    tokens = tokens[:, : arguments.tokens].to(DEVICE)

    print(f"{'':8} {'perplexity':>10} {'weights, MiB':>13} {'tokens/s':>9}")
    for scheme in ["float16", *arguments.schemes]:
        each = quantized(model, scheme) if scheme in SCHEMES else model
        score, size = perplexity(each, tokens), weight_bytes(each) / 2**20
        speed = tokens_per_second(each, tokens[:, :8], arguments.generate)
        print(f"{scheme:8} {score:10.3f} {size:13.2f} {speed:9.1f}", flush=True)


if __name__ == "__main__":
    main()
