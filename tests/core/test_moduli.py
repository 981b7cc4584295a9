"""The facts about the moduli that the bound rests on."""

import itertools
import math
from fractions import Fraction

import pytest
import torch
import triton
import triton.language as tl

from tests.support import DEVICE
from tritongemm.core.moduli import FORMATS, MAX_PANEL_K, MODULI, basis
from tritongemm.device.modular import residues_of

every_count = pytest.mark.parametrize(
    "count", [count for form in FORMATS.values() for count in range(form.fewest, form.most + 1)]
)


def test_they_are_coprime_bytes():
    assert max(MODULI) <= 256
    assert all(math.gcd(x, y) == 1 for x, y in itertools.combinations(MODULI, 2))


@every_count
def test_results_stay_clear_of_half_the_period(count):
    assert 0.49 / 4 < 4 ** basis(count).bits / math.prod(MODULI[:count]) <= 0.49


@every_count
def test_sums_of_heads_are_exact_and_tails_are_small(count):
    parts = (*basis(count).weights, basis(count).period)
    assert all((head * 2**38).is_integer() and abs(tail) <= 2**-39 for head, tail in parts)
    assert 255 * sum(Fraction(head) for head, _ in parts) * 2**38 < 2**53


@pytest.mark.parametrize("form", FORMATS.values())
def test_each_type_reduces_its_integers_exactly(form):
    """The quotient's error must leave the residue within half of an odd modulus."""
    folded = 255 * 2 ** (basis(form.most).bits - form.cut) + 2 ** (form.cut - 1)
    assert folded * 2.0**-form.digits <= 1 / 4


@triton.jit
def reduce_rows(sums, residues, WIDTH: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, WIDTH)
    tl.store(residues + row * WIDTH + columns, residues_of(tl.load(sums + columns), row))


def test_the_epilogue_reduces_any_sum_of_one_panel():
    most = 128 * 128 * MAX_PANEL_K
    sums = torch.randint(-most, most, (4096,), dtype=torch.int32, device=DEVICE)
    near = torch.arange(-256, 256, device=DEVICE)
    sums[:1536] = torch.cat([near, most + near, 256 - most + near])  # the last span's is added
    got = sums.new_empty(len(MODULI), len(sums), dtype=torch.uint8)
    reduce_rows[(len(MODULI),)](sums, got, len(sums))
    assert torch.equal(got.long(), sums % torch.tensor(MODULI, device=DEVICE)[:, None])
