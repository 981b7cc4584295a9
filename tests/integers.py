"""Integer operands of every type, and products of them held to exact arithmetic."""

import torch

import tritongemm as tg
from tests.support import DEVICE, assert_surroundings_intact, poisoned
from tritongemm.core.packing import PACKED_DTYPES
from tritongemm.formats.tensor import plain
from tritongemm.testing import accuracy, reference

PACKED = list(PACKED_DTYPES.values())
INTEGERS = [*PACKED, torch.int8, torch.uint8]


def values_of(dtype):
    """Written out, so that the tests do not take a type's range from the code under test."""
    name = str(dtype).rpartition(".")[2]
    count = 2 ** int(name[-1])
    if name == "int1":
        return [-1, 1]
    return list(range(count) if name[0] == "u" else range(-count // 2, count // 2))


def draw(dtype, *shape, device=DEVICE):
    """Plain values from the whole range."""
    table = torch.tensor(
        values_of(dtype), dtype=torch.uint8 if dtype == torch.uint8 else torch.int8
    )
    return table[torch.randint(len(table), shape)].to(device)


def as_a(x, dtype):
    return x if isinstance(dtype, torch.dtype) else tg.pack(x, dtype)


def as_b(w, dtype):
    """`w` is [..., N, K]."""
    if isinstance(dtype, torch.dtype):
        return w.mT if w.ndim > 1 else w
    return tg.pack(w, dtype).T


def check_product(a_type, b_type, m, n, k, *, a_batch=(), b_batch=(), **options):
    x, w = draw(a_type, *a_batch, m, k), draw(b_type, *b_batch, n, k)
    exact = reference.gemm(x, w.mT)
    out = poisoned(exact.shape, torch.int32, pitch_multiple=4)
    tg.matmul(as_a(x, a_type), as_b(w, b_type), out=out, **options)
    assert torch.equal(out.double(), exact), f"{a_type} by {b_type}, {m}x{n}x{k}"
    assert_surroundings_intact(out)


def check_epilogue(x, a_type, w, b_type, *, config=None, out_dtype=None, **terms):
    a, b = as_a(x, a_type), as_b(w, b_type)
    got = tg.gemm(a, b, config=config, out_dtype=out_dtype, **terms)
    assert accuracy.judge(got.dtype, x, plain(b), **terms)(plain(got)) <= 1
    return got
