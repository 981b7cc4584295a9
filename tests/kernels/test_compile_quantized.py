"""Weights-only products and the activations' quantizer build for each GPU."""

import pytest
import torch

import tritongemm as tg
from tests.kernels import offline

pytestmark = pytest.mark.offline


@pytest.mark.parametrize(
    ("capability", "a", "b", "group_size"),
    [
        (90, torch.float16, tg.uint4, 128),
        (80, torch.bfloat16, torch.int8, 96),
        (120, torch.float16, tg.int3, None),
    ],
    ids=str,
)
def test_each_loop_compiles_with_weights_decoded_in_registers(build, capability, a, b, group_size):
    main, *rest = build(capability, 16, a, b, group_size, using=offline.weights_only_binaries)
    assert [binary.name for binary in rest] in ([], ["sum_spans"])
    assert "HMMA" in main.sass


def test_many_rows_get_decoded_weights_and_the_fastest_loop(build):
    copy, main = build(90, 4096, torch.float16, tg.int4, 128, using=offline.weights_only_binaries)
    assert (copy.name, main.name) == ("decode_weights", "wgmma_gemm")
    assert "STG.E.128" in copy.sass


@pytest.mark.parametrize("bits", [1, 8])
def test_the_quantizer_loads_whole_vectors(build, bits):
    (binary,) = build(90, bits, using=offline.quantizing_binaries)
    assert "LDG.E.128" in binary.sass
