import pytest
import torch

import tritongemm as tg
from tests.support import DEVICE, GPU, forget_plans, ones, random
from tritongemm.bench.cases import Case
from tritongemm.kernels.dispatch import whole_gemm


def explained(arch, *case, **options):
    return tg.explain(*Case(*case).operands("meta"), arch=arch, **options)


@pytest.mark.parametrize(
    ("arch", "kind", "kernel", "instruction"),
    [
        ("sm_80", "fp64", "pointer", "mma.sync.m8n8k4"),
        ("8.9", "fp64", "pointer", "fma"),
        ("sm_90a", "fp64", "mma_sync", "mma.sync.m16n8k8"),
        ("SM120", "bf16", "tma", "mma.sync.m16n8k16"),
    ],
)
def test_other_architectures(arch, kind, kernel, instruction):
    plan = explained(arch, kind, 5000, 7168, 1024, "nt")
    assert (plan.kernel, plan.instruction, plan.source) == (kernel, instruction, "model")
    assert plan.copies == ()
    assert all(str(part) in str(plan) for part in (plan.config, instruction, "model"))


def test_the_hopper_kernel_names_its_width():
    plan = explained("sm_90", "int8", 5000, 7168, 1024, "nt")
    assert plan.instruction == f"wgmma.m64n{min(256, plan.config.mma_n)}k32"


def test_copies_are_named():
    assert explained("sm_90", "int8", 4096, 4096, 4096).copies == (
        "b (int8:n128), into aligned columns: 16,777,216 bytes",
    )
    copies = explained("sm_90", "fp16", 4095, 4097, 4099).copies
    assert [copy[0] for copy in copies] == ["a", "b"]


@pytest.mark.parametrize(
    "arguments",
    [
        lambda: {"a": ones(40, 64), "b": ones(64, 24), "bias": ones(24), "activation": "relu"},
        lambda: {"a": ones(2, 9, 64).bfloat16(), "b": ones(64).bfloat16()},
        lambda: {"a": ones(40, 64)._neg_view(), "b": ones(64, 24), "precision": "tf32"},
        lambda: {"a": ones(4, 8), "b": ones(8, 4), "config": tg.TileConfig(64, 32, 32)},
    ],
)
def test_it_names_the_tile_that_runs(arguments, timings, monkeypatch):
    tg.gemm(**arguments())
    ran, prepare = [], whole_gemm.prepare
    forget_plans()
    monkeypatch.setattr(whole_gemm, "prepare", lambda p, t: ran.append(t) or prepare(p, t))
    plan = tg.explain(**arguments())
    assert not ran
    tg.gemm(**arguments())
    assert ran == [plan.config]


def test_an_empty_result_runs_nothing():
    a, b = ones(0, 4), ones(4, 4)
    assert (tg.explain(a, b).kernel, tg.tile_configs(a, b)) == ("none", [])


def test_tile_configs_is_for_the_operands_device():
    a = random(256, 256, dtype=torch.float16)
    loops = {tile.loop for tile in tg.tile_configs(a, a)}
    assert "pointer" in loops
    assert (loops == {"pointer"}) == (DEVICE == "cpu" or not GPU.tma)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"arch": "sm_75"}, ValueError, "arch is 'sm_75'; arch can be sm_80, sm_86"),
        ({"arch": 90}, TypeError, "arch must be a string"),
        ({"tile": 64}, TypeError, "unexpected argument 'tile'"),
        ({"bias": ones(3)}, ValueError, "bias has shape"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        tg.explain(ones(4, 4), ones(4, 4), **options)
