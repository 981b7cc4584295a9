"""What reaches the driver, byte for byte. The kernels are compiled for an H100, and none runs."""

import pytest

from tests.runtime import on_fake_driver
from tritongemm import TileConfig
from tritongemm.bench.cases import Case

pytestmark = pytest.mark.offline


@pytest.mark.each_triton
@pytest.mark.parametrize(
    ("layout", "config", "cluster"),
    [
        ("nt", TileConfig(64, 64, 64, loop="wgmma", cluster=2), 2),
        ("tn", TileConfig(64, 64, 32, loop="pointer"), None),
    ],
)
def test_a_shared_plan_launches_what_a_plan_of_its_own_would(compiler, layout, config, cluster):
    sizes = [(2064, 1040, 528), (2096, 1072, 560), (2080, 1056, 544), (2096, 1040, 528)]
    cases = [Case("bf16", *each, layout) for each in sizes]
    run = compiler.submit(on_fake_driver.replayed_and_direct, cases, config)
    replayed, direct, traces = run.result()
    assert replayed == direct
    assert traces == 1
    assert len({b"".join(each.parameters) for each in replayed}) == len(cases)
    assert {each.attributes.get(4) for each in replayed} == {cluster}


def test_the_python_calls_of_a_new_token_count(compiler):
    _, new, again = compiler.submit(on_fake_driver.python_calls, [16, 13, 13]).result()
    assert new <= 120
    assert again <= 20


@pytest.mark.parametrize("layer", [(1024, 4096, False), (4096, 14336, False), (4096, 4096, True)])
def test_warm_up_leaves_no_kernel_out(compiler, layer):
    run = compiler.submit(on_fake_driver.kernels_beyond_warm_up, *layer, 2048, range(2, 2048, 13))
    assert run.result() == 0


def test_a_first_call_compiles_one_narrow_kernel_and_the_best_follows(compiler):
    run = compiler.submit(on_fake_driver.tiles_while_compiling, Case("bf16", 1024, 2048, 512, "nt"))
    compiles, first, later, best, launches = run.result()
    assert (compiles, launches) == (1, 2)
    assert first.mma_n == 64
    assert later == best != first
