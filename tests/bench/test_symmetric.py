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
