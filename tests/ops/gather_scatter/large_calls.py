"""One call of each kind, aligned for the fast loops and with more tiles than a GPU has SMs."""

import tritongemm as tg
from tests.ops.gather_scatter.calls import draw_index, index
from tests.support import random

scatter = tg.gather_scatter_gemm


def experts(dtype, rng):
    """Groups that end anywhere in a tile."""
    sizes = [0, 1, 63, 64, 65, 129, 0, 200, 700, *(rng.randrange(500) for _ in range(20))]
    m = sum(sizes) + 77
    return {
        "a": random(999, 400, dtype=dtype),
        "b": random(len(sizes), 1040, 400, dtype=dtype).mT,
        "a_rows": index(draw_index(rng, m, 999)),
        "offsets": index(sizes).cumsum(0),
    }


def gathering(dtype, rng):
    return scatter, experts(dtype, rng)


def adding(dtype, rng):
    call = experts(dtype, rng)
    rows = call.pop("a_rows")
    call |= {"a": random(len(rows), 400, dtype=dtype), "out_rows": rows, "out_shape": (999, 1040)}
    return scatter, call | {"row_weights": random(len(rows)), "bias": random(29, 1040)}


def along_k(dtype, rng):
    call = experts(dtype, rng)
    a, rows = call["a"], call["a_rows"]
    b = random(len(rows), 520, dtype=dtype)
    return tg.gather_k_gemm, {"a": a.T, "b": b, "a_cols": rows, "offsets": call["offsets"]}


def joining(dtype, rng):
    table = index(draw_index(rng, 20_000 * 5, 999)).view(-1, 5)
    a, b = random(999, 96, dtype=dtype), random(480, 136, dtype=dtype)
    return scatter, {"a": a, "b": b, "a_rows": table}


def by_columns(dtype, rng):
    a, b = random(2100, 208, dtype=dtype), random(999, 208, dtype=dtype).T
    call = {"a": a, "b": b, "c": random(2100, 3000), "b_cols": index(draw_index(rng, 2100, 999))}
    return scatter, call | {"out_cols": index(rng.sample(range(3000), 2100)), "unique": True}


KINDS = [gathering, adding, along_k, joining, by_columns]
