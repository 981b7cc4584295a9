"""Checks a GEMM with quantized weights, and times it beside 16-bit torch and other libraries."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch

from tritongemm.bench import timing
from tritongemm.bench.cases import TYPES, Case
from tritongemm.bench.measurement import Measurement, count_input_sets, input_sets, judge_rows
from tritongemm.formats.tensor import plain
from tritongemm.nn import QuantLinear
from tritongemm.ops.common import unfused
from tritongemm.ops.common.tensor_info import Operand
from tritongemm.ops.dense.api import gemm
from tritongemm.ops.explain.api import explain
from tritongemm.ops.quantize.api import quantize

Layer = Callable[[torch.Tensor], Any]


def _humming(case: Case, b: Operand, terms: dict[str, Any], dequantized: torch.Tensor) -> Layer:
    from humming.layer import HummingLayer

    form = {
        "dtype": "uint4",
        "group_size": terms["group_size"],
        "has_zero_point": "b_zero" in terms,
    }
    layer = HummingLayer(case.n, case.k, form, torch_dtype=dequantized.dtype).cuda()
    layer.load_from_unquantized(dequantized)
    layer.transform()
    return layer


def _gemlite(case: Case, b: Operand, terms: dict[str, Any], dequantized: torch.Tensor) -> Layer:
    from gemlite.helper import A16W4_HQQ_INT

    scale = terms["b_scale"]
    zero = terms.get("b_zero", torch.full_like(scale, 8))
    codes = (plain(b).T + 8 * ("b_zero" not in terms)).to(torch.uint8)
    maker = A16W4_HQQ_INT(device="cuda", dtype=dequantized.dtype)
    return maker.from_weights(codes, scale.T.reshape(-1, 1), zero.T.reshape(-1, 1))


def _libraries(case: Case) -> dict[str, Callable[..., Layer]]:
    """Those that are installed, for 4-bit integers in whole blocks."""
    suits = getattr(case.dtypes[1], "bits", 8) == 4 and case.n % 256 == case.k % 256 == 0
    suits &= not case.dtypes[1].is_floating_point
    known = {"humming": _humming, "gemlite": _gemlite}
    return {name: make for name, make in known.items() if suits and importlib.util.find_spec(name)}


def _time_layers(
    inputs: list[torch.Tensor], layers: list[dict[str, Layer]], rounds: int
) -> tuple[float, dict[str, float]]:
    calls = {
        name: [functools.partial(each[name], x) for x, each in zip(inputs, layers, strict=True)]
        for name in layers[0]
    }
    with torch.no_grad():
        times = timing.time_in_graphs(calls, rounds)
    return times.pop("ours"), times


def measure_weight_only(case: Case, rounds: int = timing.ROUNDS) -> Measurement:
    inputs, layers = [], []
    for a, b in input_sets(case):
        terms = case.quantization("cuda")
        dequantized = unfused.dequantized(plain(b), a.dtype, **terms).T.contiguous()
        found: dict[str, Layer] = {
            "ours": functools.partial(gemm, b=b, out_dtype=case.out_dtype, **terms),
            "torch": functools.partial(torch.matmul, other=dequantized.T),
        }
        found |= {
            name: make(case, b, terms, dequantized) for name, make in _libraries(case).items()
        }
        inputs.append(a)
        layers.append(found)
    times = _time_layers(inputs, layers, rounds)
    got = found["ours"](a)
    tile = explain(a, b, out_dtype=case.out_dtype, **terms).config
    return Measurement(case, str(tile), judge_rows(got.dtype, a, b, **terms)(got), *times)


def measure_quantizing(case: Case, rounds: int = timing.ROUNDS) -> Measurement:
    """A `QuantLinear` that quantizes its input, beside the 16-bit layer that it was made from."""
    half, _ = TYPES[str(case.out_type)]
    size, inputs, layers = case.quantization("meta").get("group_size"), [], []
    for _ in range(count_input_sets(case.input_bytes)):
        linear = torch.nn.Linear(case.k, case.n, bias=False, device="cuda", dtype=half)
        ours = QuantLinear.from_linear(
            linear, case.dtypes[1], group_size=size, activation_dtype=case.dtype
        )
        inputs.append(torch.randn(case.m, case.k, device="cuda", dtype=half))
        layers.append(dict[str, Layer](ours=ours, torch=linear))
    times = _time_layers(inputs, layers, rounds)

    x, got = inputs[-1], ours(inputs[-1])
    values, row_scale = quantize(x, case.dtype, group_size=size)
    product = values, ours.qweight.T
    terms: dict[str, Any] = {"a_scale": row_scale, "b_scale": ours.scale, "group_size": size}
    error_of = judge_rows(got.dtype, *product, **terms)
    exact = x / row_scale.repeat_interleave(size or case.k, 1)[:, : case.k]
    nearest = exact.to(values.dtype) if case.is_float8 else exact.round()
    is_nearest = torch.equal(nearest.float(), values.float())
    tile = explain(*product, **terms, out_dtype=got.dtype).config
    return Measurement(case, str(tile), error_of(got) if is_nearest else torch.inf, *times)
