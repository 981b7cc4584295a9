import pytest
import torch

from tests.support import DEVICE
from tritongemm.bench.symmetric import _gram_error


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("place", [(5, 5), (17, 3)])
def test_the_check_sees_an_error_on_the_diagonal_or_off_it(dtype, place):
    a = torch.randn(40, 3000, dtype=dtype, device=DEVICE)
    gram = (a.double() @ a.double().T).to(dtype)
    assert _gram_error(gram, a) <= 1
    gram[place] *= 1.05
    assert _gram_error(gram, a) > 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("k", [256, 8192])
def test_the_diagonal_may_err_as_a_sum_in_order_does_and_little_more(dtype, k):
    a = torch.randn(512, k, dtype=dtype)
    gram = a @ a.T
    gram.diagonal().copy_(sum(a.square().T))
    assert _gram_error(gram, a) <= 1
    gram[5, 5] *= 1 + 2 * k**0.5 * torch.finfo(dtype).eps
    assert _gram_error(gram, a) > 1
