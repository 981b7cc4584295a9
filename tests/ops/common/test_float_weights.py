"""The kernel that backward dequantizes with gives what torch's arithmetic does."""

import pytest
import torch

import tritongemm as tg
from tests.integers import values_of
from tests.support import DEVICE, random
from tritongemm.formats.tensor import plain
from tritongemm.ops.common import float_weights, unfused

K, N = 200, 70


def weights(dtype, *batch):
    if dtype == torch.float8_e4m3fn:
        return random(*batch, K, N).to(dtype)
    levels = torch.tensor([0.5, -6, 3] if dtype == tg.float4 else values_of(dtype), device=DEVICE)
    values = levels[torch.randint(len(levels), (*batch, N, K))]
    return values.char().mT if dtype == torch.int8 else tg.pack(values, dtype).T


@pytest.mark.parametrize(
    ("values", "batch", "scales", "group_size", "has_zero"),
    [
        (tg.uint4, (), (2, N), 128, True),
        (tg.int3, (), (7, N), 32, False),
        (tg.float4, (), (13, N), 16, False),
        (tg.int4, (3,), (3, 1, N), None, True),
        (torch.int8, (2,), (N,), None, False),
        (torch.int8, (), (), None, True),
        (torch.float8_e4m3fn, (), (4, 2), 64, False),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_the_kernel_rounds_once(values, batch, scales, group_size, has_zero, dtype, monkeypatch):
    b, scale = weights(values, *batch), random(*scales, dtype=dtype)
    zero = torch.randint(8, scales, dtype=torch.uint8, device=DEVICE) if has_zero else None
    exact = unfused.dequantized(plain(b), torch.float64, scale, zero, group_size)
    monkeypatch.delattr(unfused, "dequantized")
    got, factor = float_weights.for_backward(b, dtype, scale, zero, group_size)
    assert factor is None
    assert torch.equal(got, exact.mT.to(dtype))


@pytest.mark.parametrize("size", [2.0**-40, 2.0**20])
def test_float16_keeps_the_range_of_wider_scales(size):
    b, scale = weights(tg.uint4), (1 + torch.rand(2, N, device=DEVICE)) * size
    zero = torch.full((2, N), 3, dtype=torch.uint8, device=DEVICE)
    got, factor = float_weights.for_backward(b, torch.float16, scale, zero, 128)
    exact = unfused.dequantized(plain(b), torch.float64, scale, zero, 128).T
    torch.testing.assert_close(got.double() * factor, exact, rtol=2**-10, atol=0)
