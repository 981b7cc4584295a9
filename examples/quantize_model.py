"""Quantizes a pretrained language model, and shows what that costs and saves.

Given a model that is quantized already, such as Qwen/Qwen3-8B-AWQ, it runs that as it is.
"""

import argparse
import os
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoTokenizer, logging

from tritongemm.integrations.transformers import TritonGemmConfig, from_pretrained

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WINDOW = 1024
SCHEMES = {
    "w8": TritonGemmConfig("int8"),
    "w4": TritonGemmConfig("uint4"),
    "w4sym": TritonGemmConfig("int4"),
    "w8a8": TritonGemmConfig("int8", activation_dtype="int8"),
    "w4a8": TritonGemmConfig("int4", activation_dtype="int8"),
}


def perplexity(model: torch.nn.Module, tokens: torch.Tensor) -> float:
    windows = [each for each in tokens.split(WINDOW, 1) if each.shape[1] > 1]
    losses = [model(each, labels=each).loss * (each.shape[1] - 1) for each in windows]
    return (sum(losses) / sum(each.shape[1] - 1 for each in windows)).exp().item()


def generate(model: torch.nn.Module, prompt: torch.Tensor, count: int) -> tuple[list[int], float]:
    """The new tokens, and how many came in a second."""
    options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
    for _ in range(2):  # the first compiles and tunes
        start = time.perf_counter()
        tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), **options).tolist()
    return tokens[0][-count:], count / (time.perf_counter() - start)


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
    logging.disable_progress_bar()

    text = arguments.text.read_text() if arguments.text else topics["execmodel"]
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer(text, return_tensors="pt").input_ids[:, : arguments.tokens].to(DEVICE)

    def show(name: str, config: TritonGemmConfig | None = None) -> bool:
        """Gives whether the model is quantized."""
        options = {"device_map": DEVICE, "dtype": torch.float16, "quantization_config": config}
        model = from_pretrained(arguments.model, **options)
        score, size = perplexity(model, tokens), model.get_memory_footprint() / 2**20
        new, speed = generate(model, tokens[:, :8], arguments.generate)
        print(f"{name:8} {score:10.3f} {size:13.2f} {speed:9.1f}  {tokenizer.decode(new)!r:.60}")
        return hasattr(model, "quantization_report")

    print(f"{'':8} {'perplexity':>10} {'weights, MiB':>13} {'tokens/s':>9}  generated")
    if not show("given"):
        for name in arguments.schemes:
            show(name, SCHEMES[name])


if __name__ == "__main__":
    main()
