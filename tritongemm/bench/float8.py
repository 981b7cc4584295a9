"""The `fp8` suite: float8 GEMMs beside torch's, and quantized layers beside 16-bit ones."""

import functools
import gc
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from tritongemm.bench import timing
from tritongemm.bench.cases import GROUP_SIZE, Case, random
from tritongemm.bench.measurement import Measurement, input_sets, judge_rows
from tritongemm.bench.moe import MoeCase
from tritongemm.bench.moe import input_sets as layer_inputs
from tritongemm.core.packing import FLOAT4, PACKED_DTYPES
from tritongemm.core.rounding import round_up
from tritongemm.nn import QuantExperts
from tritongemm.ops.dense.api import gemm
from tritongemm.ops.explain.api import explain
from tritongemm.ops.gather_scatter.api import gather_scatter_gemm
from tritongemm.ops.moe.api import moe
from tritongemm.ops.quantize.api import quantize
from tritongemm.runtime.torch_internals import scaled_grouped_mm, scaled_mm
from tritongemm.testing import accuracy, reference

Tensor = torch.Tensor

_E4M3 = torch.float8_e4m3fn
_EXPERT_FORMATS: dict[str, dict[str, Any]] = {
    "fp8": {"weight_dtype": _E4M3, "group_size": GROUP_SIZE, "activation_dtype": _E4M3},
    "MXFP4": {"weight_dtype": FLOAT4, "group_size": 32, "scale_dtype": torch.float8_e8m0fnu},
    "int4": {"weight_dtype": PACKED_DTYPES["int4"]},
}


def _torch_gemm(case: Case, terms: dict[str, Any]) -> Callable[[Tensor, Tensor], Tensor] | None:
    """`torch._scaled_mm`, with scales as it wants them. None where it refuses the case."""
    multiple = 4 * GROUP_SIZE if "group_size" in terms else 16
    if case.layout != "nt" or case.batch > 1 or case.n % 16 or case.k % multiple:
        return None
    one = torch.ones((), device="cuda")
    a_scale, b_scale = terms.get("a_scale", one), terms.get("b_scale", one)
    rows = case.m
    if "group_size" in terms:  # it takes whole vectors of scales, so it gets spare rows for free
        rows = round_up(case.m, 4)
        a_scale = F.pad(a_scale.T, (0, rows - case.m)).contiguous().T
        b_scale = b_scale.T.contiguous().T

    def multiply(a: Tensor, b: Tensor) -> Tensor:
        a, b = a.as_strided((rows, case.k), (case.k, 1)), b.view(_E4M3)  # it lacks e5m2 by e5m2
        is_fast = case.precision == "fast"
        return scaled_mm(a, b, a_scale, b_scale, out_dtype=case.out_dtype, use_fast_accum=is_fast)

    return multiply


def _deep_gemm(case: Case, terms: dict[str, Any]) -> Callable[[Tensor, Tensor], Tensor] | None:
    """DeepGEMM, if it is installed and takes the case. It gets a's scales in its own layout."""
    suits = "group_size" in terms and case.batch == 1 and case.n % 16 == case.k % GROUP_SIZE == 0
    if not (suits and case.out_dtype == torch.bfloat16 and importlib.util.find_spec("deep_gemm")):
        return None
    import deep_gemm

    a_scale = deep_gemm.get_mn_major_tma_aligned_tensor(terms["a_scale"])
    b_scale = terms["b_scale"].T.contiguous()

    def multiply(a: Tensor, b: Tensor) -> Tensor:
        out = a.new_empty(case.m, case.n, dtype=torch.bfloat16)
        deep_gemm.fp8_gemm_nt((a, a_scale), (b.T, b_scale), out)
        return out

    return multiply


def measure_float8(case: Case, rounds: int = timing.ROUNDS) -> Measurement:
    spare = -case.m % 4 if case.layout == "nt" and case.batch == 1 else 0
    inputs = [(a[..., : case.m, :], b) for a, b in input_sets(case._replace(m=case.m + spare))]
    options = {"precision": case.precision, **case.quantization("cuda")}
    forms: dict[str, Any] = {"ours": functools.partial(gemm, out_dtype=case.out_dtype, **options)}
    peers = {"torch._scaled_mm": _torch_gemm(case, options), "DeepGEMM": _deep_gemm(case, options)}
    forms |= {name: peer for name, peer in peers.items() if peer}
    calls = {name: [functools.partial(form, *x) for x in inputs] for name, form in forms.items()}
    times, got = timing.time_in_graphs(calls, rounds), calls["ours"][-1]()
    error = judge_rows(got.dtype, *inputs[-1], **options)(got)
    tile = explain(*inputs[-1], out_dtype=case.out_dtype, **options).config
    return Measurement(case, str(tile), error, times.pop("ours"), times)


class GroupedCase(NamedTuple):
    """Groups of M rows each, with scales by row. Each token is gathered into two groups."""

    groups: int
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.groups} groups of {self.m}x{self.n}x{self.k}"

    @property
    def operations(self) -> int:
        return 2 * self.groups * self.m * self.n * self.k


def measure_grouped(case: GroupedCase, rounds: int = timing.ROUNDS) -> Measurement:
    groups, m, n, k = case
    a: Any = random(_E4M3, groups * m // 2, k, device="cuda")
    weights: Any = random(_E4M3, groups, n, k, device="cuda")
    rows, b = torch.randperm(groups * m, device="cuda") // 2, weights.mT
    offsets = m * torch.arange(1, groups + 1, dtype=torch.int32, device="cuda")
    a_scale, b_scale = (0.5 + torch.rand(x, device="cuda") for x in ((len(a),), (groups, n)))
    terms: dict[str, Any] = {
        "a_rows": rows,
        "offsets": offsets,
        "a_scale": a_scale,
        "b_scale": b_scale,
    }

    def theirs() -> Tensor:
        gathered = a.view(torch.int64)[rows].view(_E4M3)  # bytes would index far more slowly
        scales = a_scale[rows], b_scale
        return scaled_grouped_mm(gathered, b, *scales, offsets, out_dtype=torch.bfloat16)

    ours = functools.partial(gather_scatter_gemm, a, b, **terms, check_indices=False)
    times = timing.time_in_graphs({"ours": [ours], "_scaled_grouped_mm": [theirs]}, rounds)
    last = rows[-m:]
    judge = judge_rows(torch.bfloat16, a[last], b[-1], a_scale=a_scale[last], b_scale=b_scale[-1])
    tile = explain(a, b, **terms).config
    return Measurement(case, str(tile), judge(ours()[-m:]), times.pop("ours"), times)


class ExpertsCase(NamedTuple):
    format: str
    layer: MoeCase

    def __str__(self) -> str:
        return f"{self.format}, {self.layer}"

    @property
    def operations(self) -> int:
        return self.layer.operations


def _error(layer: QuantExperts, x: Tensor, ids: Tensor, weights: Tensor) -> float:
    """Against the dequantized weights. Rounded hidden values can be checked only in norm."""
    got, (gate_up, down) = layer(x, ids, weights), layer.dequantize()
    if layer.activation_dtype is None:
        exact = reference.moe(x, gate_up, down, ids, weights)
        return accuracy.layer_error_ratio(got, exact, x.dtype)
    values, scale = quantize(x, layer.activation_dtype, group_size=layer.group_size)
    rounded = values.float() * scale.repeat_interleave(GROUP_SIZE, 1)
    exact = reference.moe(rounded, gate_up, down, ids, weights)
    return ((got - exact).norm() / exact.norm()).item() / (torch.finfo(_E4M3).eps / 4)


def measure_experts(case: ExpertsCase, rounds: int = timing.ROUNDS) -> Measurement:
    gc.collect()
    torch.cuda.empty_cache()  # which no capture can do
    sets = layer_inputs(case.layer)
    layer = QuantExperts.from_weights(sets[0][1], sets[0][2], **_EXPERT_FORMATS[case.format])
    routed = [(x, ids, weights) for x, _, _, ids, weights in sets]
    calls: dict[str, timing.Calls] = {
        "ours": [functools.partial(layer, *each) for each in routed],
        "bfloat16 moe": [functools.partial(moe, *each) for each in sets],
    }
    times = timing.time_in_graphs(calls, rounds)
    return Measurement(case, "", _error(layer, *routed[0]), times.pop("ours"), times)


_LARGE = ((4096, 4096, 4096), (8192, 8192, 8192), (4096, 7168, 2048), (4096, 4096, 7168))
_FEW_ROWS = [(m, 7168, 7168) for m in (1, 16, 64, 128)]


def _experts(tokens: int, *formats: str) -> list[ExpertsCase]:
    return [ExpertsCase(name, MoeCase(tokens, 8, 128, 2048, 768)) for name in formats]


FLOAT8_SUITE: dict[str, list[Any]] = {
    "fp8 by rows": [Case("fp8-rows", *shape, "nt") for shape in _LARGE],
    "fp8 by rows, fast": [Case("fp8-fast", *shape, "nt") for shape in _LARGE],
    "fp8 by blocks": [Case("fp8-blocks", *shape, "nt") for shape in _LARGE],
    "fp8 by blocks, with scales along K": [
        Case("fp8-blocks", *shape, "nt", scales_along_k=True) for shape in _LARGE
    ],
    "fp8, few rows": [
        Case(x, *shape, "nt") for x in ("fp8-rows", "fp8-blocks") for shape in _FEW_ROWS
    ],
    "fp8 groups": [GroupedCase(8, 4096, 4096, 7168)],
    "fp8 QuantLinear": [
        Case("fp8-blocks", 4096, n, k, "nt", out_type="bf16", quantizes=True)
        for n, k in ((4096, 4096), (7168, 2048), (4096, 7168), (28672, 8192))
    ],
    "4-bit experts, 16 tokens": _experts(16, "MXFP4", "int4"),
    "4-bit experts, 8192 tokens": _experts(8192, "MXFP4", "int4"),
    "fp8 experts": _experts(16, "fp8") + _experts(8192, "fp8"),
}
