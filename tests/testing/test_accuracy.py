"""The judge of all other results must itself be able to fail."""

import pytest
import torch

from tritongemm.testing import accuracy, reference


@pytest.mark.parametrize(
    ("dtype", "slip"), [(torch.float16, 2e-2), (torch.float32, 1e-4), (torch.float64, 1e-12)]
)
def test_one_slightly_wrong_element_fails(dtype, slip):
    a, b = torch.randn(9, 20).to(dtype), torch.randn(20, 7).to(dtype)
    got = (a.double() @ b.double()).to(dtype)
    assert accuracy.error_ratio(got, a, b) <= 1
    for wrong in (got[3, 4] + slip, torch.nan, torch.inf):
        got[3, 4] = wrong
        assert accuracy.error_ratio(got, a, b) > 1


def test_integers_must_be_exact():
    a = torch.full((2, 1000), 127, dtype=torch.int8)
    got = torch.full((2, 2), 16_129_000, dtype=torch.int32)
    assert accuracy.error_ratio(got, a, a.T) == 0
    assert accuracy.error_ratio(got + 1, a, a.T) > 1


def test_tf32_does_not_pass_as_float32():
    a = torch.randn(8, 32)
    truncated = (a.view(torch.int32) & -8192).view(torch.float32)
    got = truncated @ truncated.T
    assert accuracy.error_ratio(got, a, a.T, precision="tf32") <= 1
    assert accuracy.error_ratio(got, a, a.T) > 1


def test_epilogue_by_hand():
    a, b = torch.tensor([[1.0, 2.0], [3.0, -4.0]]), torch.tensor([[1.0, 0.0], [1.0, 2.0]])
    vectors = {"a_scale": [1.0, 2.0], "b_scale": [3.0, 1.0], "bias": [1.0, -1.0]}
    terms = {name: torch.tensor(values) for name, values in vectors.items()}
    got = reference.gemm(a, b, torch.ones(2, 2), alpha=2, beta=12, activation="relu", **terms)
    assert got.tolist() == [[31, 19], [1, 0]]


def test_bound_ratios_are_exact():
    a, b = torch.tensor([[1.0, -1.0]]).double(), torch.ones(2, 3).double()
    got = torch.tensor([[0, 2.0**-51, -(2.0**-53)]], dtype=torch.float64)
    assert accuracy.bound_ratios(got, a, b).tolist() == [[0, 1, 0.25]]
    assert accuracy.bound_ratios(got * 0 + 2.0**-1074, a * 0, b).tolist() == [[0.5] * 3]
