import pytest

from tritongemm.bench.cases import Case
from tritongemm.bench.random_cases import random_suite
from tritongemm.bench.suites import measure_case


def test_a_seed_gives_its_own_shapes_every_time():
    assert random_suite(1) == random_suite(1)
    assert not set(random_suite(1)["prefill"]) & set(random_suite(2)["prefill"])


@pytest.mark.parametrize("seed", range(5))
def test_the_sizes_are_as_documented(seed):
    suite = random_suite(seed)
    assert all(1 <= case.m <= 256 for case in suite["decode"])
    assert all(257 <= case.m <= 8192 for case in suite["prefill"])
    weights = {side for case in suite["decode"] + suite["prefill"] for side in (case.n, case.k)}
    assert weights <= set(range(1024, 16385, 64))
    twice = [case.operations for case in suite["prefill"] for _ in range(2)]
    assert [case.operations for case in suite["backward"]] == twice
    assert all(2 <= case.batch <= 512 for case in suite["batched"])


@pytest.mark.gpu
def test_an_update_in_place_is_checked_and_weighed():
    found = measure_case(Case("complex128", 256, 256, 32, updates=True), rounds=2)
    assert found.error <= 1
    assert found.peak_bytes["ours"] < 256 * 256 * 16
