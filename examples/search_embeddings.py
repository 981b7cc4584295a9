"""Searches sentence embeddings by their signs, rescores the best few in float, and prints recall.

The sentences are from Python's language reference. Without a GPU, run it with TRITON_INTERPRET=1.
"""

import argparse
import random
import re
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoTokenizer

import tritongemm as tg

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def sentences_of(text: str) -> list[str]:
    """Distinct ones of prose length, shuffled."""
    pieces = (" ".join(piece.split()) for piece in re.split(r"(?<=[.?!])\s|\n\s*\n", text))
    sentences = sorted({piece for piece in pieces if 6 <= piece.count(" ") <= 60})
    return random.Random(0).sample(sentences, len(sentences))


def embed(name: str, sentences: list[str]) -> torch.Tensor:
    """The mean of each sentence's tokens, at length 1."""
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)
    model, sums = model.to(DEVICE), []
    for start in range(0, len(sentences), 64):
        batch = sentences[start : start + 64]
        tokens = tokenizer(batch, padding=True, truncation=True, return_tensors="pt").to(DEVICE)
        sums.append((model(**tokens).last_hidden_state * tokens.attention_mask[..., None]).sum(1))
    return F.normalize(torch.cat(sums).float())


def recall(found: torch.Tensor, wanted: torch.Tensor) -> float:
    return (found[:, :, None] == wanted[:, None, :]).any(1).float().mean().item()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a hub name or a folder")
    add("--text", type=Path, help="to take the sentences from")
    add("--queries", type=int, default=32, help="sentences to hold out and search for")
    add("-k", type=int, default=10, help="results for each")
    add("--shortlists", nargs="+", type=int, default=[10, 40, 100], help="rows to rescore")
    arguments = parser.parse_args()

    text = arguments.text.read_text() if arguments.text else "\n\n".join(topics.values())
    sentences, k = sentences_of(text), arguments.k
    if len(sentences) < arguments.queries + k or min(arguments.shortlists) < k:
        parser.error(f"-k must fit each shortlist, and with --queries {len(sentences)} sentences")
    embeddings = embed(arguments.model, sentences)
    queries, database = embeddings[: arguments.queries], embeddings[arguments.queries :]
    wanted = (queries @ database.T).topk(k).indices

    query_bits, database_bits = tg.pack(queries > 0, tg.uint1), tg.pack(database > 0, tg.uint1)
    print(f"{len(database)} rows of {database.shape[1]} bits; recall of float search's top {k}:")
    for length in arguments.shortlists:
        _, rows = tg.binary_topk(query_bits, database_bits, length)
        # Only these rows are read in float, so the floats could lie on disk.
        best = (database[rows] * queries[:, None]).sum(2).topk(k).indices
        print(f"  rescoring {length:4}: {recall(rows.gather(1, best), wanted):.3f}")


if __name__ == "__main__":
    main()
