import pytest

from tritongemm.bench.cases import Case
from tritongemm.bench.quantized import measure_quantizing, measure_weight_only


@pytest.mark.gpu
def test_bench_checks_quantized_layers():
    weights_only = measure_weight_only(Case("uint4-bf16", 5, 1024, 4000, "nt"), rounds=2)
    quantizing = Case("int8", 300, 1024, 2048, "nt", out_type="fp16", quantizes=True)
    for found in (weights_only, measure_quantizing(quantizing, rounds=2)):
        assert list(found.peers) == ["torch"]
        assert 0 < found.error <= 1
