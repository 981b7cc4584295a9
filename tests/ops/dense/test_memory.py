"""What a call allocates beside its result."""

import pytest
import torch

import tritongemm as tg
from tests.support import bytes_beside_result, random

pytestmark = pytest.mark.gpu
HALF = torch.float16


def extra_bytes(a, b, **options):
    return bytes_beside_result(lambda: tg.matmul(a, b, **options))


@pytest.mark.parametrize("dtype", [HALF, torch.float64, torch.int8], ids=str)
def test_an_aligned_product_allocates_only_its_result(dtype):
    assert extra_bytes(random(2048, 512, dtype=dtype), random(2048, 512, dtype=dtype).T) == 0


def test_split_k_stays_within_64_mib():
    a = random(256, 16384, dtype=HALF)
    assert extra_bytes(a, a.T, config=tg.TileConfig(64, 64, 64, split_k=256)) == 64 * 2**20
    with pytest.raises(ValueError, match="may have 67,108,864"):
        tg.matmul(
            random(257, 16384, dtype=HALF), a.T, config=tg.TileConfig(64, 64, 64, split_k=256)
        )


def test_a_repacked_operand_is_one_copy_and_stays_broadcast():
    a, b = random(8, 2048, 1024, dtype=HALF), random(1024, 2047, dtype=HALF)
    assert b.nbytes <= extra_bytes(a[:, :2000], b.expand(8, -1, -1)) <= 1.01 * b.nbytes


def test_a_broadcast_operand_is_never_expanded():
    a, b = random(3, 1, 1024, 256, dtype=HALF), random(4, 256, 1024, dtype=HALF)
    assert extra_bytes(a, b) == 0
    assert extra_bytes(a[0, 0, :1].expand(2048, 256), b) == 0
