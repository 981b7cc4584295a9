"""The `random` suite: shapes drawn from a seed, so that no tile can have been chosen for them."""

import math
import random

from tritongemm.bench.cases import Case
from tritongemm.core.rounding import round_up

_OF_A_KIND = 24


def random_suite(seed: int) -> dict[str, list[Case]]:
    """Every size is log-uniform."""
    rng = random.Random(seed)

    def size(least: int, most: int, multiple: int = 1) -> int:
        drawn = math.exp(rng.uniform(math.log(least), math.log(most + 1)))
        return min(most, round_up(int(drawn), multiple))

    def layers(least: int, most: int) -> list[Case]:
        return [
            Case("bf16", size(least, most), size(1024, 16384, 64), size(1024, 16384, 64), "nt")
            for _ in range(_OF_A_KIND)
        ]

    def batched(multiple: int) -> Case:
        m, n, k = (size(16, 2048, multiple) for _ in range(3))
        return Case("bf16", m, n, k, rng.choice(("nn", "nt")), size(2, 512), eager_peer=True)

    decode, prefill = layers(1, 256), layers(257, 8192)
    return {
        "decode": decode,
        "prefill": prefill,
        "backward": [
            gradient
            for _, m, n, k, *_ in prefill
            for gradient in (Case("bf16", m, k, n, "nn"), Case("bf16", n, k, m, "tn"))
        ],
        # Half have aligned rows, as in most models. On the others cuBLAS is much slower.
        "batched": [batched(8 if i % 2 else 1) for i in range(_OF_A_KIND)],
        "float64": [
            Case("fp64", size(1, 8192), size(1, 8192), size(1, 8192), rng.choice(("nn", "nt")))
            for _ in range(_OF_A_KIND)
        ],
        "decode, batch-invariant": [case._replace(invariant=True) for case in decode],
        "prefill, batch-invariant": [case._replace(invariant=True) for case in prefill],
    }
